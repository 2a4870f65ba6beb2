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
        rows = [("ms", "Share", "MACs", "Bytes", "Output", "Kernel", "Layers")] + [
            (
                f"{step.ms:.3f}",
                f"{step.ms / (total or 1):.1%}",
                f"{step.macs:,}",
                f"{step.bytes:,}",
                " ".join(str(list(shape)) for shape in step.output_shapes),
                " ".join(
                    [step.kernel or "", *(f"{key}={size}" for key, size in (step.config or {}).items())]
                ),
                " + ".join(step.layers),
            )
            for step in self.steps
        ]
        columns = [
            [f"{cell:{align}{max(map(len, column))}}" for cell in column]
            for column, align in zip(zip(*rows, strict=True), ">>>><<<", strict=True)
            if any(column[1:])  # the CPU has no kernels
        ]
        lines = ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
        return "\n".join([*lines, f"{total:.3f} ms in {len(self.steps)} steps"])
