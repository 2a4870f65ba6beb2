"""The server's state: which models are serving, how they come and go, and whether all is well."""

import asyncio
import logging
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from time import monotonic

from starlette.requests import Request

from convserve.engine.devices import Options
from convserve.engine.errors import DeviceError, ModelError
from convserve.models.images import open_image
from convserve.models.model import Model
from convserve.models.sources import InputSize, read_checkpoint
from convserve.service.catalog import Catalog
from convserve.service.errors import Refusal
from convserve.service.limits import ByteBudget, PixelBudget
from convserve.service.memory import release_memory
from convserve.service.metrics import Metrics
from convserve.service.served import Served
from convserve.service.settings import MEGABYTE, Settings

log = logging.getLogger(__name__)

_WARM_UP_IMAGE = b"GIF89a\1\0\1\0\0\0\0,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"  # one pixel


class Registry:
    """Lives on the event loop."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.catalog = Catalog(settings)
        self.metrics = Metrics()
        self.serving: dict[str, Served] = {}
        self.loading = set(self.catalog.at_start)
        self.known = set(self.catalog.at_start)
        """Every name that has had a load: the ones that may be a metric's label."""
        self.started = False
        self.draining = False
        self.fault: str | None = None
        """Why only a restart will help."""

        self.pixels = PixelBudget(settings.max_inflight_pixels)
        self._bodies = ByteBudget(
            int(settings.max_inflight_mb * MEGABYTE), settings.max_body_bytes, self.serving
        )
        self._open: set[Served] = set()  # those serving, and replaced ones that are finishing their requests
        self._change = asyncio.Lock()
        self._loader = ThreadPoolExecutor(1, "load")

    @property
    def unready(self) -> str | None:
        """Why no traffic should be sent here."""
        if self.fault:
            return self.fault
        if self.draining:
            return "the server is shutting down"
        return None if self.started else "the models are still loading"

    def get(self, name: str) -> Served:
        if self.fault:
            raise Refusal(503, self.fault)
        if served := self.serving.get(name):
            return served
        if name in self.loading:
            raise Refusal(503, f"{name} is still loading")
        names = ", ".join(self.serving or sorted(self.loading)) or "none"
        raise Refusal(404, f"no model named {name!r} is loaded; this server has: {names}")

    async def start(self) -> None:
        """Loads the start-up models in turn. None serves until all have, as traffic would distort tuning."""
        async with self._changing():
            loaded = [await self._open_model(name, source) for name, source in self.catalog.at_start.items()]
            self.serving.update((served.model.name, served) for served in loaded)
            self.loading.clear()
            self.started = True

    async def load(self, name: str) -> None:
        """A model of that name goes on serving until the new one is warm, or for good if that fails."""
        source = await self._source(name)
        async with self._changing():
            self.serving[name] = await self._open_model(name, source)

    async def unload(self, name: str) -> None:
        if name not in self.known:
            await self._source(name)
        async with self._changing():
            if self.serving.pop(name, None):
                log.info("unloaded %s", name)

    async def close(self) -> None:
        self.serving.clear()
        await self._close_replaced()
        self._loader.shutdown()

    @property
    def busy(self) -> bool:
        """Whether `close` would have to wait."""
        working = (
            served.batcher.longest_step_seconds() or not served.unused.is_set() for served in self._open
        )
        return self._change.locked() or any(working)

    def check_workers(self) -> None:
        for served in self._open:
            if served.batcher.longest_step_seconds() > self.settings.hang_timeout:
                self.fail(
                    f"a worker of {served.model.name} has hung for over {self.settings.hang_timeout:g} s"
                )

    def fail(self, reason: str) -> None:
        if not self.fault:
            self.fault = f"the server needs a restart: {reason}"
            log.error("%s", self.fault)
            for served in self._open:
                served.fail_all(self.fault)

    def update_gauges(self) -> None:
        self.metrics.live.set(not self.fault)
        for name in self.known:
            copies = [served for served in self._open if served.model.name == name]
            self.metrics.model_ready.labels(name).set(name in self.serving and not self.fault)
            self.metrics.queue_depth.labels(name).set(sum(served.batcher.depth for served in copies))
            self.metrics.inflight_bytes.labels(name).set(self._bodies.held[name])
            self.metrics.gpu_memory_bytes.labels(name).set(
                sum(served.model.backend.device_bytes for served in copies)
            )

    async def _source(self, name: str) -> str:
        sources = await asyncio.to_thread(self.catalog.sources)
        if name not in sources:
            raise Refusal(404, f"{name!r} was not named at start-up, and is not in the model folder")
        return sources[name]

    async def _open_model(self, name: str, source: str) -> Served:
        if self.fault:
            raise Refusal(503, self.fault)
        settings, began, result = self.settings, monotonic(), "failure"
        tune = not (settings.no_tune or self.serving)
        options = Options(
            settings.device, settings.max_batch_size, tune, not settings.no_check, buckets="all"
        )
        log.info("loading %s from %s", name, source)
        self.known.add(name)
        self.loading.add(name)
        try:
            loop = asyncio.get_running_loop()
            model = await loop.run_in_executor(
                self._loader, _load, name, source, settings.input_size, options
            )
            result = "success"
        except DeviceError as error:
            if self.started:
                self.fail(str(error))
            raise
        finally:
            self.metrics.loads.labels(name, result).inc()
            if self.started:
                self.loading.discard(name)
        log.info("loaded %s on %s in %.1f s", name, model.device, monotonic() - began)
        served = Served(model, settings, self.metrics, self._bodies, self.fail)
        self._open.add(served)
        return served

    @asynccontextmanager
    async def _changing(self) -> AsyncIterator[None]:
        """One change at a time, and the next begins only when this one's memory is free again."""
        async with self._change:
            try:
                yield
            finally:
                await self._close_replaced()
                await asyncio.get_running_loop().run_in_executor(self._loader, release_memory)

    async def _close_replaced(self) -> None:
        for served in self._open.difference(self.serving.values()):
            await served.unused.wait()
            await asyncio.get_running_loop().run_in_executor(self._loader, served.close)
            self._open.discard(served)


def _load(name: str, source: str, input_size: InputSize | None, options: Options) -> Model:
    checkpoint = read_checkpoint(source, input_size)
    open_image(_WARM_UP_IMAGE)  # imports the decoders, which would otherwise delay the first request
    try:
        return Model(name, checkpoint, options)
    except (ModelError, DeviceError) as error:
        raise type(error)(f"cannot load {source}: {error}") from None


def registry_of(request: Request) -> Registry:
    """A plain call, since a FastAPI dependency would cost every request some tens of microseconds."""
    registry: Registry = request.app.state.registry
    return registry
