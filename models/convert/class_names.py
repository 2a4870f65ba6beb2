"""Checks the labels that a checkpoint or a caller gives as Python objects, and puts them in class order.

Unlike the labels in a file (`formats/labels.py`), these have typed keys, which tell an index from a numeric name.
"""

from typing import Any

from convserve.engine.errors import ModelError, require


def class_names(labels: list[Any] | dict[Any, Any], classes: int, what: str) -> list[str]:
    """The names in class order, from a list, {name: index} or {index: name}. `what` names them in error messages."""
    require(
        (len(labels), classes) != (2, 1),
        f"{what} has 2 names, and the model gives one score, so name only the class whose target was 1",
    )
    require(len(labels) == classes, f"{what} has {len(labels)} names, and the model has {classes} classes")
    if isinstance(labels, dict):
        indices = set(range(classes))
        if all(type(index) is int for index in labels.values()) and set(labels) != indices:
            labels = {index: name for name, index in labels.items()}
        by_index = {str(index): name for index, name in labels.items()}
        require(
            set(by_index) == set(map(str, indices)), f"{what} does not number the classes 0 to {classes - 1}"
        )
        labels = [by_index[str(index)] for index in range(classes)]
    for name in labels:
        if not isinstance(name, str | int | float):
            raise ModelError(f"{what} holds something other than text or numbers")
    return list(map(str, labels))
