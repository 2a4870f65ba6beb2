"""Reads a model's labels, and the function that turns its logits into scores."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

from convserve.engine.errors import ModelError, require
from convserve.models.checkpoint import encodable
from convserve.models.formats.label_files import read_names
from convserve.models.formats.label_lines import WORDNET_ID
from convserve.models.sources.config import Config

_FORMS = 'a list, {"0": "cat"}, {"cat": 0}, or the name of a text or JSON file beside the model'


class NamedClass(NamedTuple):
    id: str
    """What its data set calls it, such as WordNet's n01440764. Empty if the labels give none."""
    label: str


def imagenet_classes() -> list[NamedClass]:
    lines = Path(__file__).with_name("imagenet_labels.txt").read_text("utf-8").splitlines()
    return [NamedClass(*line.split(" ", 1)) for line in lines if not line.startswith("#")]


def imagenet_labels() -> tuple[str, ...]:
    return tuple(each.label for each in imagenet_classes())


def read_labels(config: Config, key: str, classes: int, folder: Path | None = None) -> tuple[str, ...] | None:
    """The labels under `key`, or in the file of `folder` that it names. A class left out is called by its index."""
    return tuple(each.label for each in read_classes(config, key, classes, folder)) or None


def read_classes(config: Config, key: str, classes: int, folder: Path | None = None) -> list[NamedClass]:
    """Like `read_labels`, with each class's id if the labels give one. Empty if `key` is absent."""
    if key not in config:
        return []
    if file := labels_file(config, key, folder):
        return _classes_in_file(file, classes)
    return _in_order(config.values[key], classes) or config.refuse(
        key, f"names for the model's {classes} classes: give {_FORMS}"
    )


def read_labels_file(path: Path, classes: int) -> tuple[str, ...]:
    """The labels in a file of JSON, YAML, a Python literal or lines of text."""
    return tuple(each.label for each in _classes_in_file(path, classes))


def count_labels(config: Config, key: str, folder: Path | None = None) -> int:
    """How many labels `read_labels` would find, for a model whose output does not show its classes."""
    names = read_names(file) if (file := labels_file(config, key, folder)) else config.values.get(key)
    return len(names) if isinstance(names, list | dict) else 0


def labels_file(config: Config, key: str, folder: Path | None) -> Path | None:
    """The file in `folder` that `key` names, or None if it holds the labels themselves."""
    if not (folder and isinstance(name := config.values.get(key), str)):
        return None
    require(Path(name).name == name, f"{key} in {config.where} must name a file beside it, not {name!r}")
    return folder / name


def _classes_in_file(path: Path, classes: int) -> list[NamedClass]:
    names = read_names(path, classes)
    if names and (found := _in_order(names, classes)):
        return found
    if isinstance(names, list | dict) and len(names) != classes:
        listed = list(names)
        extent = f": they run from {listed[0]!r:.80} to {listed[-1]!r:.80}" if listed else ""
        raise ModelError(f"{path.name} has {len(names)} labels, and the model has {classes} classes{extent}")
    raise ModelError(f"{path.name} does not name the classes 0 to {classes - 1}: {_fault(names, classes)}")


def _fault(names: Any, classes: int) -> str:
    """The advice for labels that are enough in number, but leave some class without a name."""
    indices = _indices(classes)
    for entry in names.items() if isinstance(names, dict) else ():
        if any(str(part).isdecimal() and str(part) not in indices for part in entry):
            # Numbers from 1 are often folder names, which training sorts as text (1, 10, 11, 2), so we can't just shift
            # them.
            return (
                f"{entry[0]!r:.80}: {entry[1]!r:.80} has no such index. "
                "Number them from 0, in the order of the model's outputs"
            )
    return f"give {_FORMS}"


def _indices(classes: int) -> dict[str, int]:
    return {str(index): index for index in range(classes)}


def _in_order(names: Any, classes: int) -> list[NamedClass] | None:
    """The classes in index order, or None if `names` is in no form that we know."""
    indices = _indices(classes)
    if isinstance(names, list) and len(names) == classes:
        if all(isinstance(entry, dict) and "id" in entry for entry in names):
            names = {str(entry["id"]): entry.get("name") for entry in names}
            if len(names) < classes:
                return None
        elif all(_is_pair(entry) and int in map(type, entry) for entry in names):
            names = _by_index(names, indices) or names
    if isinstance(names, dict):
        names = _listed({str(key): value for key, value in names.items()}, indices)
    if not (isinstance(names, list) and len(names) == classes):
        return None
    # A pair is WordNet's id and the name, as in Keras' index of ImageNet.
    pairs = [entry if _is_pair(entry) else ("", entry) for entry in names]
    if not all(_is_name(name) for _, name in pairs):
        return None
    return [NamedClass(str(id), encodable(str(name))) for id, name in pairs]


def _listed(names: dict[str, Any], indices: dict[str, int]) -> list[Any] | None:
    """The entries of a mapping in class order. It may go from indices to names, names to indices, or ids to names."""
    is_class_to_idx = list(names.values()) == list(
        indices.values()
    )  # ImageFolder's, whose names may be numbers
    if is_class_to_idx:
        return list(names)
    if names.keys() <= indices.keys():
        return [names.get(index, index) for index in indices]
    pairs = [[key, value] for key, value in names.items()]
    has_sorted_ids = all(map(WORDNET_ID.fullmatch, names)) and list(names) == sorted(names)
    return _by_index(pairs, indices) or (pairs if has_sorted_ids else None)


def _by_index(pairs: list[list[Any]], indices: dict[str, int]) -> list[Any] | None:
    """The names in class order, if each pair is a name and an index, either way round, and every index is there."""
    for place in (0, 1):
        names = {str(pair[place]): pair[1 - place] for pair in pairs}
        if len(pairs) == len(indices) and names.keys() == indices.keys():
            return [names[index] for index in indices]
    return None


def _is_pair(entry: object) -> bool:
    return isinstance(entry, list) and len(entry) == 2


def _is_name(value: object) -> bool:
    """Whether a value can be a label: text or a number, but not the boolean that YAML makes of `yes`."""
    return type(value) in (str, int, float)


def read_task(config: Config) -> Literal["classification", "regression"]:
    return "regression" if config.text("problem_type") == "regression" else "classification"


def read_scores(config: Config, classes: int) -> Literal["softmax", "sigmoid", "none"]:
    """How logits become scores: by sigmoid for multi-label models and for one logit, whose softmax is 1."""
    if read_task(config) == "regression":
        return "none"
    independent = classes == 1 or config.text("problem_type") == "multi_label_classification"
    return "sigmoid" if independent else "softmax"
