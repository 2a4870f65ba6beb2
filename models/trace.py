"""One traced run, as a table or as a timeline."""

from dataclasses import asdict, dataclass
from typing import Any

from convserve.engine.backend import Step


@dataclass(frozen=True)
class Trace:
    steps: list[Step]

    def chrome(self) -> dict[str, Any]:
        """In the Trace Event Format, which Perfetto and chrome://tracing open. Its times are microseconds."""
        events = [
            {
                "name": _title(step),
                "cat": step.kernel or "layer",
                "ph": "X",
                "ts": step.start_ms * 1000,
                "dur": step.ms * 1000,
                "pid": 1,
                "tid": 1,
                "args": asdict(step),
            }
            for step in self.steps
        ]
        return {"traceEvents": events, "displayTimeUnit": "ms"}

    def __str__(self) -> str:
        return "\n".join(map(_title, self.steps))


def _title(step: Step) -> str:
    return " + ".join(step.layers) or step.kernel or ""
