"""What a classifier's outputs mean: their names, and how they become scores."""

from importlib import resources
from typing import Literal

from convserve.models.config import Config


def imagenet_labels() -> tuple[str, ...]:
    lines = (
        resources.files("convserve.models").joinpath("imagenet_labels.txt").read_text("utf-8").splitlines()
    )
    return tuple(line for line in lines if not line.startswith("#"))


def _is_name(value: object) -> bool:
    """Text or a number. Not a truth value, which is what YAML makes of a bare `yes` or `no`."""
    return type(value) in (str, int, float)


def read_labels(config: Config, key: str, classes: int) -> tuple[str, ...] | None:
    """A list of names, or names by index, in which a class that is left out is called by its index."""
    if key not in config:
        return None
    names = config.values[key]
    indices = [str(index) for index in range(classes)]
    if isinstance(names, dict) and set(names) <= set(indices):
        names = [names.get(index, index) for index in indices]
    if not (isinstance(names, list) and len(names) == classes and all(map(_is_name, names))):
        config.refuse(key, f"names for the model's {classes} classes")
    return tuple(map(str, names))


def read_scores(config: Config, classes: int) -> Literal["softmax", "sigmoid"]:
    """The softmax of a single logit would always be 1."""
    independent = classes == 1 or config.text("problem_type") == "multi_label_classification"
    return "sigmoid" if independent else "softmax"
