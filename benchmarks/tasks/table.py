"""The timings as Markdown: a line for each model and interface, with the photos side by side."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks import tables
from benchmarks.tasks.timing import Timing


@dataclass(frozen=True)
class Row:
    model: str
    interface: str
    timings: dict[str, Timing]
    """The timing for each photo."""


def markdown(rows: Sequence[Row]) -> str:
    """The table, and below it every ratio under 1.0."""
    records, slower = [], {}
    for row in rows:
        record = {"task_and_model": row.model, "interface": row.interface}
        for photo, timing in row.timings.items():
            record[f"{photo}:_ms"] = f"{_ms(timing.our_ms)} / {_ms(timing.their_ms)}"
            record[f"{photo}:_ratio"] = _ratio(timing)
        records.append(record)
        if ratios := [_ratio(timing) for timing in row.timings.values() if _is_slower(timing)]:
            slower.setdefault(row.model, []).append(f"{row.interface} ({', '.join(ratios)})")
    notes = [f"- {model}: {', '.join(interfaces)}" for model, interfaces in slower.items()]
    verdict = "\n".join(["Under 1.0×:", "", *notes]) if notes else "No row is under 1.0×."
    return "\n\n".join([*tables.markdown(records), verdict])


def _ms(ms: float) -> str:
    return f"{ms:.1f}" if ms < 100 else f"{ms:,.0f}"


def _ratio(timing: Timing) -> str:
    return f"{timing.speedup:.2f}×"


def _is_slower(timing: Timing) -> bool:
    return round(timing.speedup, 2) < 1
