"""Finds a model's class by the name that a folder gives it."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property

from convserve.models.formats.label_lines import WORDNET_ID
from convserve.models.formats.labels import imagenet_classes

_PREFIXED = re.compile(rf"(?P<prefix>{WORDNET_ID.pattern}|\d+)[\W_]+(?P<name>\D.*)")
"""As in Stanford Dogs' `n02085620-Chihuahua` and CUB's `001.Black_footed_Albatross`."""


class ClassNames:
    """Looks classes up by name. `labels` is None for a model without any, and `ids` are such as WordNet's."""

    def __init__(self, count: int, labels: Sequence[str] | None, ids: Sequence[str]) -> None:
        self.count = count
        self.labels = labels or tuple(map(str, range(count)))
        self.are_given = any(label != f"LABEL_{index}" for index, label in enumerate(labels or ()))
        """Whether the labels are real names, and not transformers' placeholders LABEL_0, LABEL_1 and so on."""
        whole = [*enumerate(labels or ()), *((index, id) for index, id in enumerate(ids) if id)]
        synonyms = [(index, part) for index, label in enumerate(labels or ()) for part in label.split(",")]
        self._tables: list[tuple[Callable[[str], str], dict[str, set[int]]]] = []
        """A normalising function with its table of names, from the strictest to the loosest."""
        for spelling, names in ((str, whole), (_plain, whole + synonyms), (_unpunctuated, whole + synonyms)):
            table = defaultdict(set)
            for index, name in names:
                table[spelling(name)].add(index)
            table.pop("", None)
            self._tables.append((spelling, table))

    def find(self, name: str) -> set[int]:
        """The classes that a name may mean: by a label, one of its synonyms, or an id."""
        if found := self._find_spelled(name):
            return found
        if WORDNET_ID.fullmatch(name):
            return self._find_in_imagenet(name)
        if match := _PREFIXED.fullmatch(name):
            by_id = set() if match["prefix"].isdecimal() else self.find(match["prefix"])
            return by_id or self._find_spelled(match["name"])
        return set()

    def _find_spelled(self, name: str) -> set[int]:
        return next(
            (table[spelling(name)] for spelling, table in self._tables if spelling(name) in table), set()
        )

    def _find_in_imagenet(self, id: str) -> set[int]:
        """Finds a WordNet id among labels that have none: by ImageNet's order if the model has it, or else by name."""
        if id not in self._imagenet:
            return set()
        index, label = self._imagenet[id]
        return {index + self.count - 1000} if self._has_imagenets_order else self._find_synonyms(label)

    def _find_synonyms(self, label: str) -> set[int]:
        return next(filter(None, map(self._find_spelled, [label, *label.split(",")])), set())

    @cached_property
    def _imagenet(self) -> dict[str, tuple[int, str]]:
        return {each.id: (index, each.label) for index, each in enumerate(imagenet_classes())}

    @cached_property
    def _has_imagenets_order(self) -> bool:
        """Whether the classes are ImageNet-1k's, perhaps after a background class. Half must match, as lists vary."""
        if not self.are_given or self.count not in (1000, 1001):
            return self.count == 1000
        first = self.count - 1000
        return (
            sum(first + index in self._find_synonyms(label) for index, label in self._imagenet.values()) > 500
        )


def _plain(name: str) -> str:
    """Normalises a name's case, underscores, leading zeros and Unicode form."""
    plain = " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())
    return (plain.lstrip("0") or "0") if plain.isdecimal() else plain


def _unpunctuated(name: str) -> str:
    """Like `_plain`, and drops spaces and punctuation unless they matter, as in 1.5 and 15, -1 and 1, or A- and A#."""
    plain = _plain(name)

    def matters(at: int, character: str) -> bool:
        before, after = plain[max(at - 1, 0) : at], plain[at + 1 : at + 2]
        is_sign = character == "-" and (not after or (not before and after.isdigit()))
        return is_sign or character == "#" or (before.isdigit() and after.isdigit())

    kept = []
    for at, character in enumerate(plain):
        if not (unicodedata.category(character)[0] in "PZ" or character in "<>|"):
            kept.append(character)
        elif matters(at, character):
            kept.append("#" if character == "#" else "-")
    return "".join(kept)
