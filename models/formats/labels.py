"""What a classifier's outputs mean: their names, and how they become scores."""

import json
import re
from pathlib import Path
from typing import Any, Literal

from convserve.engine.errors import ModelError, require
from convserve.models.checkpoint import encodable
from convserve.models.sources.config import Config

_FORMS = 'a list, {"0": "cat"}, {"cat": 0}, or the name of a text or JSON file beside the model'
_WRAPPERS = (
    "id2label",
    "labels",
    "names",
    "classes",
    "class_names",
    "categories",
    "label2id",
    "class_to_idx",
)
"""The keys under which a JSON file may keep its labels."""


def imagenet_labels() -> tuple[str, ...]:
    lines = Path(__file__).with_name("imagenet_labels.txt").read_text("utf-8").splitlines()
    return tuple(line for line in lines if not line.startswith("#"))


def _is_name(value: object) -> bool:
    """Whether a value can be a label: text or a number, but not the boolean that YAML makes of `yes`."""
    return type(value) in (str, int, float)


def read_labels(config: Config, key: str, classes: int, folder: Path | None = None) -> tuple[str, ...] | None:
    """The labels under `key`, or in the file of `folder` that it names. A class left out is called by its index."""
    if key not in config:
        return None
    if file := _file(config, key, folder):
        return read_labels_file(file, classes)
    return _in_order(config.values[key], classes) or config.refuse(
        key, f"names for the model's {classes} classes: give {_FORMS}"
    )


def count_labels(config: Config, key: str, folder: Path | None = None) -> int:
    """How many labels `read_labels` would find, for a model whose output does not show its classes."""
    names = _names_in(file) if (file := _file(config, key, folder)) else config.values.get(key)
    return len(names) if isinstance(names, list | dict) else 0


def _file(config: Config, key: str, folder: Path | None) -> Path | None:
    if not (folder and isinstance(name := config.values.get(key), str)):
        return None
    require(Path(name).name == name, f"{key} in {config.where} must name a file beside it, not {name!r}")
    return folder / name


def _names_in(path: Path) -> Any:
    try:
        text = path.read_text("utf-8-sig")
        names = json.loads(text) if path.suffix.lower() == ".json" else _lines(text)
    except OSError as error:
        raise ModelError(f"the labels file {path.name} cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise ModelError(f"the labels file {path.name} is not UTF-8: save it in that encoding") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path.name} is cut off or is not JSON ({error})") from None
    if isinstance(names, dict):
        names = next((names[key] for key in _WRAPPERS if isinstance(names.get(key), list | dict)), names)
    return names


def read_labels_file(path: Path, classes: int) -> tuple[str, ...]:
    """The labels in a .json file, or in any other with one on each line."""
    names = _names_in(path)
    if names and (labels := _in_order(names, classes)):
        return labels
    if isinstance(names, list | dict) and len(names) != classes:
        raise ModelError(f"{path.name} has {len(names)} labels, and the model has {classes} classes")
    raise ModelError(f"{path.name} does not name the classes 0 to {classes - 1}: give {_FORMS}")


def _lines(text: str) -> list[str] | dict[str, str]:
    """The names in a text file, by their own numbers if every line has one, and without WordNet's ids."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    numbered = {match[1]: match[2] for line in lines if (match := re.fullmatch(r"(\d+)[\s:,;]+(.+)", line))}
    if set(numbered) == set(map(str, range(len(lines)))):
        return numbered
    return [re.sub(r"^n\d{8}\s+", "", line) for line in lines]


def _in_order(names: Any, classes: int) -> tuple[str, ...] | None:
    """A label for each class, or None if `names` has no form that gives one."""
    indices = [str(index) for index in range(classes)]
    if isinstance(names, list) and all(isinstance(entry, dict) and "id" in entry for entry in names):
        names = {str(entry["id"]): entry.get("name") for entry in names} if len(names) == classes else None
    if isinstance(names, dict) and not set(names) <= set(indices):  # from names to indices, one each
        inverse = {str(index): name for name, index in names.items()}
        names = inverse if len(inverse) == len(names) == classes else None
    if isinstance(names, dict) and set(names) <= set(indices):
        names = [names.get(index, index) for index in indices]
    if not (isinstance(names, list) and len(names) == classes):
        return None
    # A pair is WordNet's id and the name, as in Keras' index of ImageNet.
    names = [name[1] if isinstance(name, list) and len(name) == 2 else name for name in names]
    if not all(map(_is_name, names)):
        return None
    return tuple(encodable(str(name)) for name in names)


def read_task(config: Config) -> Literal["classification", "regression"]:
    return "regression" if config.text("problem_type") == "regression" else "classification"


def read_scores(config: Config, classes: int) -> Literal["softmax", "sigmoid", "none"]:
    """How logits become scores: by sigmoid for multi-label models and for one logit, whose softmax is 1."""
    if read_task(config) == "regression":
        return "none"
    independent = classes == 1 or config.text("problem_type") == "multi_label_classification"
    return "sigmoid" if independent else "softmax"
