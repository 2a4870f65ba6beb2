"""Which class each subfolder of a labelled data set stands for."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from convserve.engine.errors import InputError
from convserve.service.cli.evaluation.class_names import ClassNames

SPLIT = re.compile(r"(.*[_ -])?(train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval)[_ -]?(set|data|\d*)", re.I)
_LISTED = 200
"""The most names that a message spells out."""


@dataclass(frozen=True)
class ClassMapping:
    """One possible assignment of a class index to each subfolder."""

    classes: Mapping[str, int]
    how: str = ""
    """What was assumed, for a notice. Empty if the subfolders name their classes."""
    is_guess: bool = False
    """Whether it ignores the model's labels, so that only the model's predictions can confirm it."""


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith("."))


def candidate_mappings(folders: Sequence[Path], names: ClassNames) -> list[ClassMapping]:
    """One mapping, or two if numeric and alphabetical order differ. Raises InputError if none is possible."""
    _refuse_data_sets(folders, names)
    matches = {folder.name: names.find(folder.name) for folder in folders}
    if not any(matches.values()) and (mappings := _by_order(list(matches), names)):
        return mappings
    # If one number is the label of a class with another index, the other numbers are no indices either.
    allows_indices = all(found <= {int(folder)} for folder, found in matches.items() if folder.isdecimal())
    for folder, found in matches.items():
        if not found and allows_indices and folder.isdecimal() and int(folder) < names.count:
            matches[folder] = {int(folder)}
        elif len(found) != 1:
            fault = f"could be any of the classes {sorted(found)}" if found else "is not a class of the model"
            raise InputError(
                f"the subfolder {folder!r} {fault}: name it by a label, such as {names.labels[0]!r}, or by an index"
            )
    return [ClassMapping({folder: index for folder, (index,) in matches.items()})]


def choose_mapping(mappings: Sequence[ClassMapping], top_classes: Mapping[str, Counter[int]]) -> ClassMapping:
    """The mapping that the predictions confirm. `top_classes` counts the top class of each subfolder's images."""
    first, last = mappings[0], mappings[-1]
    if first is last and not first.is_guess:
        return first
    commonest = {folder: counts.most_common(1)[0][0] for folder, counts in top_classes.items()}
    disputed = [folder for folder in commonest if first.classes[folder] != last.classes[folder]]
    for mapping in mappings:
        fits = {folder for folder, index in commonest.items() if mapping.classes[folder] == index}
        if mapping.is_guess:
            if len(fits) == len(commonest):
                return mapping
        elif not disputed or 2 * len(fits.intersection(disputed)) > len(disputed):
            return mapping
    if all(mapping.is_guess for mapping in mappings):
        raise InputError(
            "no subfolder is named for a label, and the model's predictions do not confirm their sorted order: "
            "name each by its label or its index"
        )
    raise InputError(
        f"the subfolders' order is ambiguous, even given the model's predictions: {disputed[0]!r} is class "
        f"{first.classes[disputed[0]]} by its number, and {last.classes[disputed[0]]} if sorted as text, as by "
        "ImageFolder. For the first, pad the numbers with zeros to one length. For the second, name the subfolders "
        f"by label, or give the model {_labels_line(last)}"
    )


def _labels_line(mapping: ClassMapping) -> str:
    in_order = sorted(mapping.classes, key=mapping.classes.__getitem__)
    if len(in_order) <= _LISTED and mapping.classes[in_order[-1]] == len(in_order) - 1:
        return f'"labels": {json.dumps(in_order, ensure_ascii=False)} in its settings'
    return '"labels" in its settings that list the names of its training folders in that order'


def _refuse_data_sets(folders: Sequence[Path], names: ClassNames) -> None:
    """Raises InputError if a subfolder, such as `val`, is itself a set of classes. `train` may be a class, too."""
    splits = [folder for folder in folders if SPLIT.fullmatch(folder.name)]
    data_sets = []
    for folder in folders:
        is_class, inner = bool(names.find(folder.name)), subfolders(folder)
        holds_classes = sum(bool(names.find(each.name)) for each in inner) > 1
        if folder in splits:
            is_data_set = holds_classes or (not is_class and (bool(inner) or len(splits) == len(folders)))
        else:
            is_data_set = holds_classes and not is_class
        if is_data_set:
            data_sets.append(folder)
    if data_sets:
        held_out = min(data_sets, key=lambda folder: ("val" not in folder.name.lower(), folder.name))
        listed = ", ".join(repr(folder.name) for folder in data_sets[:5])
        raise InputError(
            f"{held_out.parent} holds parts of a data set ({listed}), not classes: "
            f"name one that has a subfolder for each class, such as {held_out}"
        )


def _by_order(folders: Sequence[str], names: ClassNames) -> list[ClassMapping]:
    """The mappings for subfolders that match no label: in numeric order, then in text order if that differs."""
    indices = {folder: int(folder) for folder in folders if folder.isdecimal() and int(folder) < names.count}
    are_indices, is_complete = len(indices) == len(folders), len(folders) == names.count
    if not (are_indices or is_complete):
        return []
    is_guess = names.are_given and not are_indices
    # If these are only some of the indices, assume that training had them all. Zero-padded ones sort as numbers do.
    in_training = folders if is_complete else list(map(str, range(names.count)))
    as_text = {folder: index for index, folder in enumerate(sorted(in_training))}
    as_numbers = indices if are_indices else _ranks_by_number(folders)
    is_padded = any(folder not in as_text for folder in folders)
    by_text = as_numbers if is_padded else {folder: as_text[folder] for folder in folders}
    text_order = ClassMapping(by_text, "in sorted order, as ImageFolder does", is_guess)
    if by_text == as_numbers:
        return [ClassMapping(indices) if are_indices else text_order]
    return [ClassMapping(as_numbers, "in the order of their numbers", is_guess), text_order]


def _ranks_by_number(folders: Sequence[str]) -> dict[str, int]:
    """Each folder's place if `class2` comes before `class10`."""

    def parts(folder: str) -> list[str | int]:
        return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", folder)]

    return {folder: index for index, folder in enumerate(sorted(folders, key=parts))}
