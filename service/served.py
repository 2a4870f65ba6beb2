"""A loaded model with its queue, and a request's way through it: admission, deadline, departure."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Any, NoReturn, Self

from starlette.requests import ClientDisconnect, Request

from convserve.engine.cores import available_cores
from convserve.engine.errors import ModelError
from convserve.models.model import Model
from convserve.service.batcher import Batcher
from convserve.service.body import declared_size, read_body
from convserve.service.errors import Overloaded, Refusal
from convserve.service.job import Job
from convserve.service.limits import ByteBudget
from convserve.service.metrics import Metrics, ModelMetrics
from convserve.service.settings import Settings
from convserve.service.statistics import Statistics


class Served:
    """Use it in a `with` block: a reload or unload closes the model only after the last such block."""

    def __init__(
        self,
        model: Model,
        settings: Settings,
        metrics: Metrics,
        bodies: ByteBudget,
        on_fault: Callable[[str], None],
    ) -> None:
        self.model = model
        self.statistics = Statistics()
        self.unused = asyncio.Event()
        self.unused.set()
        self._users = 0
        self._settings = settings
        self._metrics = ModelMetrics(metrics, model.name)
        self._bodies = bodies
        self._timers: dict[Job[Any], asyncio.TimerHandle] = {}
        """The deadline of every job that is admitted and unanswered."""
        self._fault: str | None = None
        threads = settings.decode_threads or available_cores()
        self.batcher = Batcher(model.backend, threads, self._count_batch, self._bring_forward, on_fault)

    def __enter__(self) -> Self:
        self._users += 1
        self.unused.clear()
        return self

    def __exit__(self, *exception: object) -> None:
        self._users -= 1
        if not self._users:
            self.unused.set()

    async def complete(self, job: Job[Any], request: Request) -> None:
        """Reads the body and waits until the job has its results, or raises the reason why it won't."""
        name, limit, arrived, held = self.model.name, self._settings.max_body_bytes, monotonic(), 0

        def hold(size: int) -> None:
            """Bytes count as they arrive, so a client that only promises a large body takes no room."""
            nonlocal held
            self._check_bytes(size)
            self._bodies.held[name] += size
            held += size

        try:
            self._check_bytes(declared_size(request, limit))
            self._check_queue()  # now, to spare the upload, and again when the request would join it
            try:
                async with asyncio.timeout(self._settings.timeout):
                    body = await read_body(request, limit, hold)
            except TimeoutError:
                raise Refusal(408, f"the body did not arrive within {self._settings.timeout:g} s") from None
            self._check_queue()
            await self._run(job, body, request, arrived)
        except Exception:
            self.statistics.requests.fail.add(monotonic() - arrived)
            raise
        finally:
            self._bodies.held[name] -= held
        self._count_success(job, monotonic() - arrived)

    def fail_all(self, reason: str) -> None:
        self._fault = reason
        for job in self._timers:
            job.settle(Refusal(503, reason))

    def close(self) -> None:
        """Blocks, so it is for a thread."""
        self.batcher.close()
        self.model.close()

    def _check_queue(self) -> None:
        if self._fault:
            raise Refusal(503, self._fault)
        if self.batcher.depth >= self._settings.max_queue:
            self._shed("queue", f"its queue of {self._settings.max_queue} requests is full")
        # A slow model's queue would otherwise stay so long that every request expired just as its turn came.
        if self.batcher.longest_wait_seconds() > self._settings.timeout / 2:
            self._shed("queue", "requests in its queue have waited for half the deadline")

    def _check_bytes(self, size: int) -> None:
        if not self._bodies.has_room(self.model.name, size):
            self._shed("bytes", "its share of the bytes in flight is used up")

    def _shed(self, reason: str, why: str) -> NoReturn:
        self._metrics.shed[reason].inc()
        raise Overloaded(f"{self.model.name} is overloaded: {why}")

    async def _run(self, job: Job[Any], body: bytes, request: Request, arrived: float) -> None:
        job.timeout = self._settings.timeout
        self._set_timer(job, arrived + job.timeout - monotonic())
        departure = asyncio.create_task(self._watch_client(job, request))
        self.batcher.submit(job, body)
        try:
            await job.settled.wait()
            if job.error:
                self.batcher.withdraw(job)
                # A model that has loaded and then cannot run is no fault of the client's.
                raise Refusal(500, str(job.error)) if isinstance(job.error, ModelError) else job.error
        finally:
            self._timers.pop(job).cancel()
            departure.cancel()
            job.error = None  # its traceback leads back here: a cycle that would keep the body in memory

    async def _watch_client(self, job: Job[Any], request: Request) -> None:
        await request.receive()  # after the body, the only message left is that the client has gone
        self._drop(job, "disconnect", ClientDisconnect())

    def _set_timer(self, job: Job[Any], seconds: float) -> None:
        self._timers[job] = asyncio.get_running_loop().call_later(seconds, self._expire, job)

    def _bring_forward(self, job: Job[Any]) -> None:
        """The body has asked for a shorter timeout."""
        if timer := self._timers.get(job):
            timer.cancel()
            left = timer.when() - asyncio.get_running_loop().time()
            self._set_timer(job, left - (self._settings.timeout - job.timeout))

    def _expire(self, job: Job[Any]) -> None:
        self._drop(job, "deadline", Refusal(504, f"the request's deadline of {job.timeout:g} s has passed"))

    def _drop(self, job: Job[Any], reason: str, error: Exception) -> None:
        if not job.settled.is_set():
            self._metrics.cancelled[reason].inc()
            job.settle(error)

    def _count_batch(self, rows: int, seconds: float) -> None:
        self._metrics.batch_size.observe(rows)
        self.statistics.batches[rows].add(seconds)

    def _count_success(self, job: Job[Any], seconds: float) -> None:
        self._metrics.request_seconds.observe(seconds)
        self._metrics.decode_seconds.observe(job.decode_seconds)
        self._metrics.queue_seconds.observe(job.queue_seconds)
        self._metrics.inference_seconds.observe(job.inference_seconds)
        self.statistics.add_success(job, seconds)
