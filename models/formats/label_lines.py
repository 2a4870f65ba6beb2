"""Reads labels as people type them: a name on each line, perhaps with an index, WordNet's id, quotes or a comma.

A number may also belong to its name, as in `20 km/h` or `grade 0`, so numbers are judged over the whole file.
"""

import csv
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, NoReturn

from convserve.engine.errors import ModelError
from convserve.models.formats.label_table import Row, read_table

WORDNET_ID = re.compile(r"n\d{8}")

_INDEX = r"""["'(\[]? (?P<index>\d{1,7}) ["')\]]?"""
_SEPARATOR = r"(?P<separator> \s*(?:[:,;=|\t]|[-=]>)\s* | \s+[-–—]\s+ | \s+ )"
_NUMBERED = (
    re.compile(rf"{_INDEX} {_SEPARATOR} (?P<name>.+)", re.VERBOSE),
    re.compile(r"(?P<index>\d{1,7}) (?P<separator> \.\s+ | \)\s* ) (?P<name>.+)", re.VERBOSE),
    re.compile(rf"(?P<name>.+?) {_SEPARATOR} {_INDEX}", re.VERBOSE),
)
"""The forms of a numbered line: `0 cat` or `0: cat`, `1. cat`, and `cat 0`."""
_WITH_ID = re.compile(rf"""["']? (?P<id>{WORDNET_ID.pattern}) ["']? [\s:,;-]+ (?P<name>.+)""", re.VERBOSE)
_COMMENT = re.compile(r"(#|//) ")
_NAMES_A_COMMA = re.compile(r"(\d+[\s:,]+)?[,;]")
"""Matches a line whose label is itself a comma or a semicolon, as in a character recogniser's classes."""
_EMPTY_CSV_ROW = re.compile(r"[,;][,;\s]+")
_BULLET = re.compile(r"[-*•]\s+")
_HEADING = re.compile(r"((class|label|category)[ _]?)?(class(es)?|labels?|names?|categor(y|ies))|.+:", re.I)
_QUOTES = {'"': '"', "'": "'", "“": "”", "‘": "’"}
_BETWEEN_QUOTED = re.compile(r"""["']\s*[:,;=\t]\s*["']""")


class _Line(NamedTuple):
    number: int
    text: str


class _Numbered(NamedTuple):
    """A line, split into a number and the rest."""

    line: _Line
    value: int
    name: str
    is_punctuated: bool
    """Whether more than a space sets the number apart, as in `1. cat` but not `1 star`."""


def read_lines(text: str, file: str, classes: int | None) -> list[str | list[str]]:
    """Each class's name, or its id and name, in class order. Raises ModelError if the numbers leave that in doubt."""
    if rows := read_table(text, classes):
        return _from_table(rows, file)
    lines = _lines_of(text)
    if len(lines) == 1 and classes != 1:
        lines = _split(lines[0])
    if lines and len(lines) != classes and _is_heading(lines[0], lines[1:]):
        lines = lines[1:]
    if all(_is_quoted(line.text) for line in lines):  # quotes keep numbers in the names
        return [_entry(line.text) for line in lines]
    lines = [_Line(line.number, _unquoted(line.text)) for line in lines]
    return list(map(_entry, _by_number(lines, file) or [line.text for line in lines]))


def _from_table(rows: Sequence[Row], file: str) -> list[str | list[str]]:
    found = [_Numbered(_Line(number, name), index, name, True) for number, index, name in rows]
    if not (_are_indices(found) or _are_ascending(found)):
        line, fault = _first_fault(found, [each.line for each in found])
        raise ModelError(f"{_describe_line(line, file)} {fault}. Number the rows from 0 to {len(rows) - 1}")
    return [_entry(each.name) for each in sorted(found, key=lambda each: each.value)]


def _lines_of(text: str) -> list[_Line]:
    """The file's lines, without blank lines, comments, bullets and trailing commas."""
    stripped = (_Line(number, line.strip()) for number, line in enumerate(text.splitlines(), 1))
    lines = [line for line in stripped if line.text and not _COMMENT.match(line.text)]
    lines = [line for line in lines if not _EMPTY_CSV_ROW.fullmatch(line.text)]
    if all(_BULLET.match(line.text) for line in lines):
        lines = [_Line(line.number, line.text[1:].lstrip()) for line in lines]
    return [
        line if _NAMES_A_COMMA.fullmatch(line.text) else _Line(line.number, line.text.rstrip(",; \t"))
        for line in lines
    ]


def _split(line: _Line) -> list[_Line]:
    """The names on a file's only line."""
    delimiter = next((each for each in "\t;" if each in line.text), ",")
    quote = "'" if line.text.startswith("'") else '"'
    try:
        names = next(csv.reader([line.text], delimiter=delimiter, quotechar=quote, skipinitialspace=True))
    except csv.Error:
        return [line]
    return [_Line(line.number, name.strip()) for name in names]


def _is_heading(first: _Line, others: Sequence[_Line]) -> bool:
    """Whether the first line is one such as `labels:`, or has no number above lines that all have an index."""
    if others and _HEADING.fullmatch(_unquoted(first.text)):
        return True
    return any(
        not form.fullmatch(first.text) and len(found) == len(others) and _are_indices(found)
        for form in _NUMBERED
        if (found := _split_numbers(others, form))
    )


def _by_number(lines: Sequence[_Line], file: str) -> list[str] | None:
    """The names without their indices, in the indices' order. None if the lines have no indices."""
    candidates = [found for form in _NUMBERED if (found := _split_numbers(lines, form))]
    for found in candidates:
        if len(found) == len(lines) and _are_indices(found):
            return [each.name for each in sorted(found, key=lambda each: each.value)]
    for found in candidates:
        if not _look_like_indices(found, len(lines)):
            continue
        if len(found) == len(lines) and _are_ascending(found):
            return [each.name for each in found]
        if any(later.value < earlier.value for earlier, later in pairwise(found)):
            _refuse(found, lines, file)  # the numbers contradict the lines' order
    return None


def _split_numbers(lines: Sequence[_Line], form: re.Pattern[str]) -> list[_Numbered]:
    """Splits the lines that match `form`. Returns none if the numbers belong to the names, as in `grade 0`."""
    found = [
        _Numbered(line, int(match["index"]), match["name"], bool(match["separator"].strip(" ")))
        for line in lines
        if (match := form.fullmatch(line.text))
    ]
    distinct = len({each.name.removesuffix("s") for each in found})
    if len(found) == 1:  # `0 cat` has an index, and `Model 1` none
        return found if found[0].line.text.startswith("0") or found[0].is_punctuated else []
    # A few names may repeat even with real indices: ImageNet has "crane" twice.
    often_repeats = distinct <= 0.75 * len(found) and not all(each.is_punctuated for each in found)
    return [] if distinct == 1 or often_repeats else found


def _are_indices(found: Sequence[_Numbered]) -> bool:
    return sorted(each.value for each in found) == list(range(len(found)))


def _are_ascending(found: Sequence[_Numbered]) -> bool:
    """Whether the numbers rise from line to line, as in a list numbered from 1, or in COCO's ids with their gaps."""
    return all(earlier.value < later.value for earlier, later in pairwise(found))


def _look_like_indices(found: Sequence[_Numbered], lines: int) -> bool:
    """Whether most lines have a number, from 0 or 1 up to about the line count. Names such as `4:3` don't count."""
    numbers = [each.value for each in found if not each.name[0].isdigit()]
    return len(numbers) > lines / 2 and min(numbers) <= 1 and max(numbers) <= 2 * lines


def _refuse(found: Sequence[_Numbered], lines: Sequence[_Line], file: str) -> NoReturn:
    line, fault = _first_fault(found, lines)
    raise ModelError(
        f"{_describe_line(line, file)} {fault}. Number the lines from 0 to {len(lines) - 1}, "
        "or put every line in quotes if the numbers belong to the names"
    )


def _describe_line(line: _Line, file: str) -> str:
    return f"line {line.number} of {file}, {line.text!r:.80},"


def _first_fault(found: Sequence[_Numbered], lines: Sequence[_Line]) -> tuple[_Line, str]:
    numbered = {each.line for each in found}
    if bare := [line for line in lines if line not in numbered]:
        return bare[0], "has no index, and most lines have one"
    seen: dict[int, _Line] = {}
    for each in found:
        if each.value in seen:
            return each.line, f"repeats the index of line {seen[each.value].number}"
        seen[each.value] = each.line
    if 0 not in seen:
        return seen[min(seen)], "has the lowest number, and classes count from 0"
    missing = next(index for index in range(len(lines)) if index not in seen)
    return seen[min(index for index in seen if index > missing)], f"skips the index {missing}"


def _entry(text: str) -> str | list[str]:
    name = _unquoted(text)
    match = _WITH_ID.fullmatch(name)
    return [match["id"], _unquoted(match["name"])] if match else name


def _is_quoted(text: str) -> bool:
    """Whether the whole text is one quoted string. `"0","cat"` is not."""
    return len(text) > 2 and _QUOTES.get(text[0]) == text[-1] and not _BETWEEN_QUOTED.search(text, 1)


def _unquoted(text: str) -> str:
    """Removes the outer quotes, and unescapes inner ones, which a spreadsheet doubles and Python backslashes."""
    if not _is_quoted(text):
        return text
    quote = text[-1]
    return text[1:-1].replace(2 * quote, quote).replace(f"\\{quote}", quote)
