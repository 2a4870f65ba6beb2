"""`predict --csv`: a row for each class, box or segment of an image, or one for its embedding."""

import csv
import sys
from dataclasses import asdict
from typing import Any

from convserve.models.checkpoint import TaskName
from convserve.service.shared.text import printable

_SCORED = ["index", "label", "score"]
_LISTS = {
    "classification": ("predictions", _SCORED),
    "regression": ("predictions", _SCORED),
    "detection": ("detections", [*_SCORED, "left", "top", "right", "bottom"]),
    "segmentation": ("segments", ["index", "label", "fraction"]),
}
"""For each task, the field of its result that becomes rows, and their columns."""


class Spreadsheet:
    """Writes CSV to stdout. An image in which nothing was found gets a row with only its file."""

    def __init__(self, task: TaskName) -> None:
        self._task, self._started = task, False
        self._writer = csv.writer(sys.stdout, lineterminator="\n")

    def add(self, file: str, result: Any) -> None:
        if self._task == "embedding":
            columns, rows = list(map(str, range(len(result.embedding)))), [list(result.embedding)]
        else:
            field, columns = _LISTS[self._task]
            entries = map(asdict, getattr(result, field))
            rows = [
                [*(entry[key] for key in columns if key in entry), *entry.get("box", ())] for entry in entries
            ]
        if not self._started:
            self._started = True
            self._writer.writerow(["file", *columns])
        self._writer.writerows(map(_cell, [file, *row]) for row in rows or [[""] * len(columns)])


def _cell(value: object) -> object:
    """Text stays text: a spreadsheet would run one that starts like a formula."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)
