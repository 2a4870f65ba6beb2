"""`predict --csv`: a row for each class, box or segment of an image, or one for its embedding."""

import csv
import sys

from convserve.models.tasks.task import Table
from convserve.service.shared.text import printable


class Spreadsheet:
    """Writes CSV to stdout. An image in which nothing was found gets a row with only its file."""

    def __init__(self) -> None:
        self._started = False
        self._writer = csv.writer(sys.stdout, lineterminator="\n")

    def add(self, file: str, table: Table) -> None:
        columns, rows = table
        if not self._started:
            self._started = True
            self._writer.writerow(["file", *columns])
        self._writer.writerows(map(_cell, [file, *row]) for row in rows or [[""] * len(columns)])


def _cell(value: object) -> object:
    """Escapes text with a leading apostrophe if a spreadsheet would otherwise run it as a formula."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)
