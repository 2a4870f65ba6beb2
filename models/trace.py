"""One traced run, as a table or as a timeline."""

from dataclasses import asdict, dataclass
from typing import Any

from convserve.engine.backend import Step
from convserve.engine.reports.tables import table


@dataclass(frozen=True)
class Trace:
    steps: list[Step]

    def chrome(self) -> dict[str, Any]:
        """The steps in the Trace Event Format, which Perfetto opens. Its times are microseconds."""
        events = [
            {
                "name": " + ".join(step.layers) or step.kernel,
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
        total = sum(step.ms for step in self.steps)
        rows = [
            {
                "ms": f"{step.ms:.3f}",
                "Share": f"{step.ms / (total or 1):.1%}",
                "MACs": f"{step.macs:,}",
                "Bytes": f"{step.bytes:,}",
                "Output": " ".join(str(list(shape)) for shape in step.output_shapes),
                "Type": step.compute_type or "",
                "Kernel": " ".join(
                    [step.kernel or "", *(f"{k}={v}" for k, v in (step.config or {}).items())]
                ),
                "Layers": " + ".join(step.layers),
            }
            for step in self.steps
        ]
        lines = [
            table(rows, numbers=("ms", "Share", "MACs", "Bytes")),
            f"{total:.3f} ms in {len(rows)} steps",
        ]
        return "\n".join([*lines, *(str(step.cut) for step in self.steps if step.cut)])
