"""In a front end: the models that are serving, as the supervisor last said."""

import asyncio
import logging
import os
from typing import TYPE_CHECKING, Any

from convserve.engine.cores import available_cores
from convserve.service.engine.loader import release_memory
from convserve.service.front_end.decoders import HostDecoder
from convserve.service.front_end.engine_client import Outbox
from convserve.service.front_end.served_model import Front, ServedModel
from convserve.service.front_end.telemetry.metrics import ModelGauges, Scrape
from convserve.service.front_end.telemetry.tracing import exporters
from convserve.service.settings import Settings
from convserve.service.shared.catalog import Catalog
from convserve.service.shared.counters import SharedCounters
from convserve.service.shared.errors import Unavailable, UnknownModel
from convserve.service.shared.rpc import Peer
from convserve.service.shared.state import State, needs_restart

if TYPE_CHECKING:
    from convserve.service.front_end.telemetry.otel import Tracer

log = logging.getLogger(__name__)


class Registry:
    """Not thread-safe: call it only from the event loop."""

    def __init__(
        self,
        index: int,
        settings: Settings,
        catalog: Catalog,
        board: SharedCounters,
        outbox: Outbox,
        supervisor: Peer,
    ) -> None:
        self.settings, self.catalog, self.page = settings, catalog, board.pages[index]
        self.state = State()
        self.tracer = _start_tracer(quiet=index > 0)
        self.serving: dict[str, ServedModel] = {}
        self._open: dict[int, ServedModel] = {}
        """Those serving, and replaced ones that are finishing their requests."""
        self._board, self._supervisor = board, supervisor
        self.host = HostDecoder(settings, board, index)
        # Connections are not spread evenly, so each front end may need more than its share of the cores.
        threads = settings.decode_threads or min(
            available_cores(), 2 * available_cores() // board.front_ends + 1
        )
        self._front = Front(index, settings, board, outbox, self.host, self.serving, threads, self._fail)

    def get(self, name: str) -> ServedModel:
        if self.state.fault:
            raise Unavailable(self.state.fault)
        if served := self.serving.get(name):
            return served
        if name in self.state.loading:
            raise Unavailable(f"{name} is still loading")
        names = ", ".join(self.serving or sorted(self.state.loading)) or "none"
        raise UnknownModel(f"no model named {name!r} is loaded; this server has: {names}")

    async def load(self, name: str) -> None:
        """Returns once every front end serves the new model, and any old one's memory is free."""
        await self._supervisor.call("load", name, await self._source(name))

    async def unload(self, name: str) -> None:
        if name not in self.state.known:
            await self._source(name)
        await self._supervisor.call("unload", name)

    async def report(self, name: str, kind: str, batch_size: int) -> Any:
        """A model's `summary` or `plan`, from the first engine."""
        with self.get(name) as served:
            return await self._supervisor.call("report", served.loaded.number, kind, batch_size)

    def scrape(self) -> Scrape:
        state, models = self.state, {}
        for name, column in state.known.items():
            levels = self._board.model(column)
            queued, held_bytes, device_bytes = map(
                sum, (levels.queued, levels.held_bytes, levels.device_bytes)
            )
            models[name] = ModelGauges(
                name in self.serving and not state.fault, max(queued, 0), held_bytes, device_bytes
            )
        return Scrape(self._board.counts(), not state.fault, models, state.pids)

    def update(self, state: State) -> None:
        state.fault = self.state.fault or state.fault
        self.state = state
        for name in self.serving.keys() - state.serving.keys():
            del self.serving[name]
        for name, loaded in state.serving.items():
            if loaded.number not in self._open:
                self._open[loaded.number] = ServedModel(loaded, self._front)
            self.serving[name] = self._open[loaded.number]
        if state.fault:
            for served in self._open.values():
                served.fail_all(state.fault)

    async def close_replaced(self) -> None:
        """Returns once the models that are no longer serving have answered their last requests."""
        for served in set(self._open.values()).difference(self.serving.values()):
            while served.users:
                await asyncio.sleep(0.01)
            await asyncio.to_thread(_free, served)
            self._open.pop(served.loaded.number, None)

    async def close(self) -> None:
        """Ends the threads, and any decoding that nobody will use."""
        for served in list(self._open.values()):
            served.fail_all("the server is shutting down")
            await asyncio.to_thread(served.close)
        if self.tracer:
            await asyncio.to_thread(self.tracer.close)

    def tick(self) -> None:
        """Looks for deadlines and long waits. Call it several times a second."""
        for served in self._open.values():
            served.watch_deadlines()
        for served in self.serving.values():
            served.note_waits()

    def _fail(self, reason: str) -> None:
        if not self.state.fault:
            self.state.fault = needs_restart(reason)
            self.update(self.state)
            self._supervisor.tell("fail", reason)

    async def _source(self, name: str) -> str:
        sources = await asyncio.to_thread(self.catalog.sources)
        if name not in sources:
            raise UnknownModel(f"{name!r} was not named at start-up, and is not in the model folder")
        return sources[name]


def _start_tracer(quiet: bool) -> "Tracer | None":
    """Platforms set `OTEL_*` for all their programs alike, so what cannot be honoured only gets a warning."""
    if not (names := exporters(os.environ)):
        return None
    try:
        from convserve.service.front_end.telemetry.otel import Tracer

        return Tracer(names)
    except Exception as error:
        if not quiet:
            why = "pip install 'convserve[otel]'" if isinstance(error, ImportError) else error
            log.warning("OTEL_* variables ask for traces, but none will be sent: %s", why)
        return None


def _free(served: ServedModel) -> None:
    served.close()
    release_memory()
