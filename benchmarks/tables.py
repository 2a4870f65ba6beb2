"""Shows a benchmark's records as Markdown tables, with a column for each key.

Three keys are special. `note` makes a record a remark and not a row. `table` names the table that it belongs in.
`timing` holds further columns: every figure that comes from a clock, so that an emulated run can leave them out.
"""

import math
import re
from collections.abc import Iterable, Sequence

from benchmarks.processes import Record

_WORDS = {"ms": "ms", "us": "µs", "gpu": "GPU", "cpu": "CPU", "ok": "right", "mb": "MB"}


def latest(records: Iterable[Record]) -> list[Record]:
    """The records, of which each that has an `id` gives way to a later one with the same."""
    by_id = {record.get("id", index): record for index, record in enumerate(records)}
    return [{key: value for key, value in record.items() if key != "id"} for record in by_id.values()]


def markdown(records: Sequence[Record]) -> list[str]:
    """Paragraphs: the tables, and then the notes."""
    tables: dict[str, list[Record]] = {}
    for record in records:
        if "note" not in record:
            row = {key: value for key, value in record.items() if key not in ("table", "timing")}
            tables.setdefault(record.get("table", ""), []).append(row | record.get("timing", {}))
    paragraphs = []
    for title, rows in tables.items():
        paragraphs += [f"### {escape(title)}"] * bool(title) + [_table(rows)]
    if notes := dict.fromkeys(record["note"] for record in records if "note" in record):
        paragraphs.append("\n".join(f"- {escape(note)}" for note in notes))
    return paragraphs


def escape(text: str) -> str:
    """One line that Markdown shows as it is. An underscore inside a word needs no escape."""
    return re.sub(r"[\\`*\[\]<>|&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _table(rows: Sequence[Record]) -> str:
    keys = list(dict.fromkeys(key for row in rows for key in row))
    numeric = {key for row in rows for key, value in row.items() if type(value) in (int, float)}
    lines = [
        [_heading(key) for key in keys],
        ["--:" if key in numeric else "---" for key in keys],
        *([_cell(key, row.get(key)) for key in keys] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _heading(key: str) -> str:
    text = " ".join(_WORDS.get(word, word) for word in key.split("_"))
    return text[0].upper() + text[1:]


def _cell(key: str, value: object) -> str:
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "**NO**" if key == "ok" else "no"
        case float() if key.endswith("error") or not math.isfinite(value):
            return f"{value:.1e}"
        case float() if abs(value) < 100:
            return f"{value:.3f}" if key.endswith("ms") else f"{value:.2f}"
        case int() | float():
            return f"{value:,.0f}"
    return escape(str(value))
