"""In the supervisor: which models are serving, and how one is swapped for another without losing a request."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

from convserve.engine.errors import DeviceError, ModelError
from convserve.service.front_end.served_model import Loaded
from convserve.service.settings import Settings
from convserve.service.shared.counters import MOST_MODELS, SharedCounters
from convserve.service.shared.errors import Unavailable
from convserve.service.shared.rpc import Peer, PeerGone
from convserve.service.shared.state import State, needs_restart
from convserve.service.shared.statistics import totals

log = logging.getLogger(__name__)


class Repository:
    """`broadcast` calls a method of every front end's registry. The front ends call the public methods here."""

    def __init__(
        self,
        settings: Settings,
        board: SharedCounters,
        engines: Sequence[Peer],
        broadcast: Callable[..., Awaitable[None]],
    ) -> None:
        self.state = State()
        self._settings, self._board, self._engines, self._broadcast = settings, board, engines, broadcast
        self._numbers = itertools.count()
        self.changing = asyncio.Lock()

    def expect(self, names: Sequence[str]) -> None:
        self.state.loading.update(names)
        self.state.known.update(zip(names, itertools.count()))

    async def publish(self) -> None:
        """Returns once every front end has the state."""
        await self._broadcast("update", self.state)

    async def start(self, sources: Mapping[str, str]) -> None:
        """Loads the start-up models in turn. None serves until all have, as traffic would distort tuning."""
        async with self._change():
            self.state.serving = {name: await self._open(name, source) for name, source in sources.items()}
            self.state.loading.clear()
            self.state.started = True

    async def load(self, name: str, source: str) -> None:
        """A model of that name goes on serving until the new one is warm, or for good if that fails."""
        async with self._change():
            self.state.serving[name] = await self._open(name, source)

    async def unload(self, name: str) -> None:
        async with self._change():
            if self.state.serving.pop(name, None):
                log.info("unloaded %s", name)

    async def report(self, number: int, kind: str, batch_size: int) -> object:
        return await self._engines[0].call("report", number, kind, batch_size)

    async def fail(self, reason: str) -> None:
        """Ends liveness for good, and fails every model's waiting requests."""
        if not self.state.fault:
            self.state.fault = needs_restart(reason)
            log.error("%s", self.state.fault)
            await self.publish()

    async def _open(self, name: str, source: str) -> Loaded:
        state = self.state
        if state.fault:
            raise Unavailable(state.fault)
        if name not in state.known and len(state.known) == MOST_MODELS:
            raise ModelError(
                f"cannot load {name}: a server can load {MOST_MODELS} different names in its life"
            )
        tune, result = not (self._settings.no_tune or state.serving), "failure"
        number, column = next(self._numbers), state.known.setdefault(name, len(state.known))
        state.loading.add(name)
        try:
            await self.publish()
            convert = not state.started  # never for a client
            loads = (
                engine.call("load", number, column, name, source, tune, convert) for engine in self._engines
            )
            cards = []
            for outcome in await asyncio.gather(
                *loads, return_exceptions=True
            ):  # all end before any is undone
                if isinstance(outcome, BaseException):
                    raise outcome
                cards.append(outcome)
            result = "success"
        except PeerGone:
            raise DeviceError(f"an engine process died while loading {source}") from None
        except DeviceError as error:
            if state.started:
                await self.fail(str(error))
            raise
        finally:
            self._board.pages[self._board.supervisor].cells(("loads", name, result))[0] += 1
            if state.started:
                state.loading.discard(name)
        return Loaded(number, column, cards, totals(self._board.counts(), name))

    @asynccontextmanager
    async def _change(self) -> AsyncIterator[None]:
        """One change at a time, and the next begins only when this one's memory is free again."""
        async with self.changing:
            try:
                yield
            except Exception:
                await self._settle()
                raise
            await self._settle()

    async def _settle(self) -> None:
        await self.publish()
        await self._broadcast("close_replaced")
        serving = {loaded.number for loaded in self.state.serving.values()}
        with suppress(PeerGone):
            await asyncio.gather(*(engine.call("keep_only", serving) for engine in self._engines))
