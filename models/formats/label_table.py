"""Reads labels from a spreadsheet's table, whose header says which columns hold the names and the indices."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import product

_NAME_HEADINGS = (
    re.compile(r"[a-z]*[ _]?names?", re.I),
    re.compile(r"class|label|category|description", re.I),
)
"""Headings of the names' column, best first. A column called `class` or `label` often holds the indices instead."""
_INDEX_HEADING = re.compile(r"((class|label|category)[ _]?)?(id|idx|index|number)?", re.I)
"""The heading of the indices' column. pandas leaves it empty."""
_WHOLE_NUMBER = re.compile(r"\d{1,7}(\.0*)?")
_MOST_TITLE_ROWS = 5

Row = tuple[int, int, str]
"""A line's number, its index and its name."""


def read_table(text: str, classes: int | None) -> list[Row] | None:
    """The table's rows, or None unless the text is a header and a full row for each class, perhaps after a title."""
    for delimiter in ",;\t|":
        rows = list(_rows(text, delimiter))
        titles = len(rows) - 1 - classes if classes else 0
        if len(rows) < 2 or not 0 <= titles <= _MOST_TITLE_ROWS:
            continue
        rows = rows[titles:]
        numbers, cells = zip(*rows, strict=True)
        if len(cells[0]) < 2 or any(len(row) != len(cells[0]) for row in cells):
            continue
        columns = [(heading, values) for heading, *values in zip(*cells, strict=True)]
        if (names := _names(columns)) and (indices := _indices(columns)):
            return list(zip(numbers[1:], indices, names, strict=True))
    return None


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yields each row with its line number, skipping empty rows and horizontal rules."""
    reader = csv.reader(text.splitlines(keepends=True), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if "".join(row).strip(" -=_:"):
                yield reader.line_num, [cell.strip() for cell in row]
    except csv.Error:  # an open quote has swallowed the rest, so this is no table
        return


def _names(columns: Sequence[tuple[str, list[str]]]) -> list[str] | None:
    for pattern, (heading, values) in product(_NAME_HEADINGS, columns):
        if pattern.fullmatch(heading) and all(values) and not all(map(_WHOLE_NUMBER.fullmatch, values)):
            return values
    return None


def _indices(columns: Sequence[tuple[str, list[str]]]) -> list[int] | None:
    """The column of indices. One with a heading is preferred to the unnamed row numbers that pandas adds."""
    for heading, values in sorted(columns, key=lambda column: not column[0]):
        if _INDEX_HEADING.fullmatch(heading) and all(map(_WHOLE_NUMBER.fullmatch, values)):
            return [int(value.partition(".")[0]) for value in values]
    return None
