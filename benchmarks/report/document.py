"""Writes what the parts have found so far as report.json and report.md."""

import json
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import tables
from benchmarks.report.parts import Part

BAD = ("failed", "stopped")
_WORST_FIRST = ("failed", "stopped", "running", "not run", "done", "skipped")


def contents(parts: Sequence[Part], quick: bool, emulated: bool, finished: bool) -> dict[str, Any]:
    """The report as data. An emulated one has no timing."""
    sections = {part.name: _section(part, emulated) for part in parts}
    bad = any(sections[part.name]["status"] in (*BAD, "not run") for part in parts if not part.optional)
    return {
        "emulated": emulated,
        "quick": quick,
        "finished": finished,
        "ok": finished and not bad,
        "parts": sections,
    }


def write(report: dict[str, Any], folder: Path) -> None:
    # JSON has no NaN, so such an error is written as a string.
    strict = json.loads(json.dumps(report), parse_constant=str)
    for name, text in {"report.json": json.dumps(strict, indent=1), "report.md": markdown(report)}.items():
        draft = folder / f"{name}.draft"  # a run that is killed leaves whole files
        draft.write_text(text + "\n", "utf-8", "backslashreplace")
        draft.replace(folder / name)


def markdown(report: dict[str, Any]) -> str:
    paragraphs = ["# convserve on an emulated GPU" if report["emulated"] else "# convserve on a GPU"]
    if report["emulated"]:
        paragraphs.append(
            "**Emulated: nothing was timed or tuned.** The kernels ran on the emulator, and PyTorch on the CPU "
            "without torch.compile. This shows that the answers are right and that the command works."
        )
    if report["quick"]:
        paragraphs.append("**A quick run:** tiny networks at 32×32, and a few tests of the suite.")
    if not report["finished"]:
        paragraphs.append("**The run has not finished.**")
    paragraphs.append(summary(report))
    for section in report["parts"].values():
        paragraphs += [f"## {section['title']}", section["method"], *tables.markdown(section["records"])]
        for task in section["tasks"]:
            if task["reason"]:
                line = tables.escape(f"{task['name']}: {task['reason']}")
                paragraphs += [
                    f"**{task['status'].capitalize()}**, {line}",
                    textwrap.indent(task["output"], "    "),
                ]
    return "\n\n".join(filter(None, paragraphs))


def summary(report: dict[str, Any]) -> str:
    rows = [
        {"part": section["title"], "status": section["status"], "why": "; ".join(section["why"])[:300]}
        for section in report["parts"].values()
    ]
    return tables.markdown(rows)[0]


def _section(part: Part, emulated: bool) -> dict[str, Any]:
    records = [
        {key: value for key, value in record.items() if not (emulated and key == "timing")}
        for task in part.tasks
        for record in tables.latest(task.records)
    ]
    why = list(dict.fromkeys(task.reason for task in part.tasks if task.reason))
    status = min((task.status for task in part.tasks), key=_WORST_FIRST.index)
    if wrong := sum(record.get("ok") is False for record in records):
        status, why = "failed", [f"wrong in {wrong} of its rows", *why]
    return {
        "title": part.title,
        "status": "passed" if status == "done" else status,
        "why": why,
        "method": part.method,
        "tasks": [
            {"name": task.name, "status": task.status, "reason": task.reason, "output": task.output}
            for task in part.tasks
        ],
        "records": records,
    }
