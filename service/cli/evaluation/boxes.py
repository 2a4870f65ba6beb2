"""A data set of labelled boxes, in one form for every file format, and how its classes map to a model's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from convserve.engine.errors import InputError
from convserve.service.cli.evaluation.class_names import ClassNames
from convserve.service.cli.terminal import notice


class TrueBox(NamedTuple):
    category: int
    box: tuple[float, ...]
    """Left, top, width and height."""
    area: float | None = None
    """The object's own area in pixels, which COCO uses to tell small from large. If None, the box's."""
    is_crowd: bool = False


@dataclass(frozen=True)
class LabelledPhoto:
    boxes: list[TrueBox] = field(default_factory=list)
    size: tuple[int, int] | None = None
    """The width and height for which the boxes were drawn, if the data set says."""


@dataclass(frozen=True)
class BoxDataSet:
    photos: Mapping[str, LabelledPhoto]
    categories: Mapping[int, str]
    """Each category's name by its id. A name is empty if the data set gives none."""
    in_fractions: bool = False
    """Whether boxes are fractions of the photo's sides, and not pixels."""


def model_classes(data: BoxDataSet, names: ClassNames) -> dict[int, int]:
    """The model's class for each category that has a box: by name, or else by a numbering that the names confirm."""
    used = sorted({box.category for photo in data.photos.values() for box in photo.boxes})
    if not used:
        raise InputError("the data set has no boxes")
    found = {each: names.find(data.categories[each]) if names.are_given else set() for each in used}
    by_name = {category: min(classes) for category, classes in found.items() if len(classes) == 1}
    if len(by_name) == len(used):
        return by_name
    has_names = names.are_given and any(data.categories.values())
    fitting = [
        numbering
        for numbering in _numberings(sorted(data.categories), used, names.count)
        if not has_names or (by_name.items() <= numbering.items() and 2 * len(by_name) > len(used))
    ]
    unmatched = next(category for category in used if category not in by_name)
    name = data.categories[unmatched] or unmatched
    if not fitting or any(numbering != fitting[0] for numbering in fitting):
        raise InputError(
            f"it is not clear which class of the model is the data set's {name!r}: "
            'give the model "labels" in its settings that have the data set\'s names'
        )
    if has_names:
        notice(f"{name!r} is no label of the model, and is taken for {names.labels[fitting[0][unmatched]]!r}")
    return fitting[0]


def _numberings(ids: Sequence[int], used: Sequence[int], classes: int) -> list[dict[int, int]]:
    """The usual ways to number categories for training: by their ids, or from 0 in the order of those."""
    numberings = [{each: each for each in used}] if used[0] >= 0 and used[-1] < classes else []
    for listed in (ids, used):
        if len(listed) == classes:
            numberings.append({each: index for index, each in enumerate(listed) if each in used})
    return numberings
