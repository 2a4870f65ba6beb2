"""What a protocol tells of a request for its trace, and whether there is one. It needs no OpenTelemetry.

Spans are made after the request has ended, from the times that its job keeps anyway. So no context crosses a thread
or a process, and with tracing off there is nothing to skip but that one call.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

Attributes = Mapping[str, str | int]


class Timed(Protocol):
    """A job's times, by `time.monotonic`."""

    arrived: float
    submitted: float
    piece_seconds: list[float]
    decoding: list[tuple[float, float]]
    runs: list[tuple[float, float, int]]


class Traced(NamedTuple):
    """A request, in its protocol's terms."""

    name: str
    attributes: Attributes
    headers: Iterable[Sequence[str | bytes]]
    """Pairs of a name in lower case and a value: ASGI's headers, or gRPC's metadata."""
    job: Timed | None


class Stage(NamedTuple):
    name: str
    start: float
    end: float
    attributes: Attributes | None = None


def exporters(environment: Mapping[str, str]) -> list[str]:
    """The exporters that the standard variables ask for, by their entry points' names. With none, tracing is off."""

    def first(*names: str) -> str:
        return next(filter(None, (environment.get(f"OTEL_{name}", "").strip().lower() for name in names)), "")

    if first("SDK_DISABLED") == "true":
        return []
    has_endpoint = first("EXPORTER_OTLP_TRACES_ENDPOINT", "EXPORTER_OTLP_ENDPOINT")
    names = (first("TRACES_EXPORTER") or ("otlp" if has_endpoint else "")).replace(",", " ").split()
    protocol = first("EXPORTER_OTLP_TRACES_PROTOCOL", "EXPORTER_OTLP_PROTOCOL") or "http/protobuf"
    otlp = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}.get(
        protocol, f"otlp over {protocol}"
    )
    return [otlp if name == "otlp" else name for name in names if name != "none"]


def stages(job: Timed, dropped_at: float | None) -> Iterator[Stage]:
    """A job's decoding, its batches, and as `queue` every gap around them, up to when it was dropped if it was."""
    if job.submitted == job.arrived:  # it never reached the queue
        return
    work = [
        Stage("inference", start, start + seconds, {"convserve.batch_size": rows})
        for start, seconds, rows in job.runs
    ]
    if decoding := list(job.decoding):  # a decoder may still be adding to it
        work.append(Stage("decode", min(start for start, _ in decoding), max(end for _, end in decoding)))
    elif seconds := job.piece_seconds[0]:  # prepared at once, on the event loop
        work.append(Stage("decode", job.submitted, job.submitted + seconds))
    idle_since = job.submitted
    for stage in sorted(work, key=lambda stage: stage.start):
        if stage.start > idle_since:
            yield Stage("queue", idle_since, stage.start)
        yield stage
        idle_since = max(idle_since, stage.end)
    if dropped_at and dropped_at > idle_since:
        yield Stage("queue", idle_since, dropped_at)
