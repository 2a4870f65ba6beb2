"""What Prometheus scrapes. Labels come from our own routes, statuses and model names, never from a client."""

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_SIZES = tuple(2**power for power in range(9))


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.collectors = CollectorRegistry()
        ProcessCollector(registry=self.collectors)

        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(name, help, labels, "convserve", registry=self.collectors)

        def gauge(name: str, help: str, *labels: str) -> Gauge:
            return Gauge(name, help, labels, "convserve", registry=self.collectors)

        def histogram(name: str, help: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
            return Histogram(name, help, ["model"], "convserve", registry=self.collectors, buckets=buckets)

        self.requests = counter("requests", "HTTP requests", "route", "model", "status")
        self.shed = counter("shed", "Requests refused with 503 for lack of room", "model", "reason")
        self.cancelled = counter("cancelled", "Admitted requests that were dropped", "model", "reason")
        self.loads = counter("loads", "Loads and reloads", "model", "result")

        self.request_seconds = histogram("request_seconds", "An answered request, from upload to result")
        self.decode_seconds = histogram("decode_seconds", "A request's parsing, decoding and resizing")
        self.queue_seconds = histogram("queue_seconds", "A request's wait for a decoder and the device")
        self.inference_seconds = histogram("inference_seconds", "The batches that a request took part in")
        self.batch_size = histogram("batch_size", "Images or rows in each run", _SIZES)

        self.live = gauge("live", "1 until the GPU faults or a worker dies or hangs")
        self.model_ready = gauge("model_ready", "1 while the model is serving", "model")
        self.queue_depth = gauge("queue_depth", "Requests admitted and not yet running", "model")
        self.inflight_bytes = gauge("inflight_bytes", "Bytes of the request bodies held", "model")
        self.gpu_memory_bytes = gauge("gpu_memory_bytes", "GPU memory that the model holds", "model")


class ModelMetrics:
    """One model's series, looked up once. They exist from its load on, so that a rate starts from zero."""

    def __init__(self, metrics: Metrics, model: str) -> None:
        self.shed = {reason: metrics.shed.labels(model, reason) for reason in ("queue", "bytes")}
        self.cancelled = {
            reason: metrics.cancelled.labels(model, reason) for reason in ("disconnect", "deadline")
        }
        self.request_seconds = metrics.request_seconds.labels(model)
        self.decode_seconds = metrics.decode_seconds.labels(model)
        self.queue_seconds = metrics.queue_seconds.labels(model)
        self.inference_seconds = metrics.inference_seconds.labels(model)
        self.batch_size = metrics.batch_size.labels(model)
