"""Sends spans with OpenTelemetry's SDK, which reads the rest of the `OTEL_*` variables. It needs the `otel` extra."""

import logging
import threading
from collections import defaultdict
from collections.abc import Iterable
from importlib.metadata import entry_points
from time import monotonic, time_ns

from opentelemetry import propagate
from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, format_trace_id, set_span_in_context

from convserve.service.front_end.telemetry.tracing import Attributes, Traced, stages
from convserve.version import VERSION

_FLUSH_SECONDS = 1
"""A collector that is down must not hold up a shutdown."""
_HEADER_PARSERS = ("opentelemetry.baggage", "opentelemetry.trace", "opentelemetry.util")


class SpanWriter:
    """It starts a thread for each exporter, so make it after the fork."""

    def __init__(self, exporters: Iterable[str]) -> None:
        # The provider is not made the global one, or FastAPI would trace every request a second time.
        self._provider = TracerProvider(resource=_resource(), shutdown_on_exit=False)
        for exporter in list(map(_exporter, exporters)):
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("convserve", VERSION)
        for name in _HEADER_PARSERS:  # they would copy each malformed header of any client's into the log
            logging.getLogger(name).setLevel(logging.ERROR)

    def add(
        self, traced: Traced, began: float, attributes: Attributes, error: str | None, dropped: bool
    ) -> str | None:
        """Queues the spans of a request that has just ended. Returns the trace's id, if it is sampled."""
        now, now_ns = monotonic(), time_ns()

        def clock(moment: float) -> int:
            return now_ns - round((now - moment) * 1e9)

        headers = defaultdict(list)
        for name, value in traced.headers:
            headers[_text(name)].append(_text(value))
        span = self._tracer.start_span(
            traced.name,
            propagate.extract(headers),
            SpanKind.SERVER,
            {**traced.attributes, **attributes},
            start_time=clock(began),
        )
        if not span.is_recording():
            return None
        within = set_span_in_context(span)
        for stage in stages(traced.request, now if dropped else None) if traced.request else ():
            child = self._tracer.start_span(
                stage.name, within, attributes=stage.attributes, start_time=clock(stage.start)
            )
            child.end(clock(stage.end))
        if error:
            span.set_status(StatusCode.ERROR, error)
        span.end(now_ns)
        return format_trace_id(span.get_span_context().trace_id)

    def close(self) -> None:
        """Sends the spans that are still queued. It blocks, briefly."""
        closing = threading.Thread(target=self._provider.shutdown, name="flush spans", daemon=True)
        closing.start()
        closing.join(_FLUSH_SECONDS)


def _exporter(name: str) -> SpanExporter:
    for entry in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = entry.load()()
        return exporter
    raise ValueError(f"no exporter is installed for {name}")


def _resource() -> Resource:
    resource = Resource({SERVICE_VERSION: VERSION}).merge(Resource.create())
    unnamed = str(resource.attributes[SERVICE_NAME]).startswith("unknown_service")
    return resource.merge(Resource({SERVICE_NAME: "convserve"})) if unnamed else resource


def _text(value: str | bytes) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else value
