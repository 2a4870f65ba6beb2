"""The process that owns one device: it loads models there, and runs the batches of every front end."""

import asyncio
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from convserve.engine.devices import hide_other_gpus
from convserve.service.engine.batcher import Batcher
from convserve.service.engine.inbox import Inbox
from convserve.service.engine.loader import load_model, release_memory
from convserve.service.settings import Settings
from convserve.service.shared.counters import SharedCounters
from convserve.service.shared.model_info import ModelInfo
from convserve.service.shared.rpc import Peer
from convserve.service.shared.state import hung
from convserve.service.shared.statistics import add_batch


class Engine:
    """`ends` are its links to the front ends, and a replacement's comes through `door`.

    The supervisor calls the methods after `run`. It names a model by the number of its load.
    """

    def __init__(
        self,
        process: int,
        device: str,
        settings: Settings,
        board: SharedCounters,
        ends: Sequence[socket.socket],
        door: socket.socket,
        forked: bool,
    ) -> None:
        self._forked = forked
        self._process, self._device, self._settings, self._board = process, device, settings, board
        self._ends, self._door = ends, door
        self.sockets = [*ends, door]
        self.batchers: dict[int, Batcher] = {}
        self._columns: dict[int, int] = {}
        self._counting = threading.Lock()
        self._stopped = False

    async def run(self, control: socket.socket, orphaned: Callable[[], object]) -> None:
        if self._forked:
            hide_other_gpus(self._device)
        self._inbox, self._loader = Inbox(self._board.slots), ThreadPoolExecutor(1, "load")
        for index, end in enumerate(self._ends):
            self._inbox.connect(index, end)
        supervisor, limit = Peer(control, self), self._settings.hang_timeout
        self._fail = partial(supervisor.tell, "fail")
        await supervisor.listen(lambda: self._stopped or orphaned())
        watch = asyncio.create_task(self._watch(limit))
        await supervisor.gone.wait()
        watch.cancel()
        self._door.close()

    async def load(
        self, number: int, column: int, name: str, source: str, tune: bool, convert: bool
    ) -> ModelInfo:
        loading = self._loader.submit(load_model, name, source, self._settings, self._device, tune, convert)
        model, queued = await asyncio.wrap_future(loading), self._board.model(column).queued

        def on_running(requests: int) -> None:
            queued[self._process] -= requests

        on_batch = partial(add_batch, self._board.pages[self._process], name)
        self.batchers[number] = Batcher(
            model, number, self._inbox, self._counting, on_running, on_batch, self._fail
        )
        self._columns[number] = column
        self._note_memory(column)
        return await asyncio.to_thread(ModelInfo.of, model)

    async def keep_only(self, numbers: set[int]) -> None:
        """Closes every other model, and returns once its memory is free."""
        for number in self.batchers.keys() - numbers:
            await asyncio.wrap_future(self._loader.submit(self._close, number))
            del self.batchers[number]
            self._note_memory(self._columns.pop(number))
        await asyncio.wrap_future(self._loader.submit(release_memory))

    async def report(self, number: int, kind: str, batch_size: int) -> object:
        """The model's `summary` or `plan`."""
        return await asyncio.to_thread(getattr(self.batchers[number].model, kind), batch_size)

    def ping(self) -> None:
        pass

    async def reconnect(self, index: int) -> None:
        """Takes the link of a dead front end's replacement, and returns once nothing reads the dead one's slots."""
        _, (descriptor,), _, _ = socket.recv_fds(self._door, 1, 1)
        self._inbox.connect(index, socket.socket(fileno=descriptor))
        while self._inbox.reads_old_slots(index):
            await asyncio.sleep(0.01)

    async def stop(self) -> bool:
        """Closes everything, unless that would wait for a run that nobody wants. Returns whether it has."""
        await asyncio.sleep(0.01)  # a runner is still in its step for a moment after its last answer
        if any(batcher.longest_step_seconds() for batcher in self.batchers.values()):
            return False
        for number in self.batchers:
            await asyncio.wrap_future(self._loader.submit(self._close, number))
        self._loader.shutdown()
        self._inbox.close()
        self._stopped = True
        return True

    def _close(self, number: int) -> None:
        self.batchers[number].close()
        self.batchers[number].model.close()

    def _note_memory(self, column: int) -> None:
        models = [self.batchers[number].model for number in self.batchers if self._columns[number] == column]
        self._board.model(column).device_bytes[self._process] = sum(model.device_bytes for model in models)

    async def _watch(self, limit: float) -> None:
        while not (
            late := [b.model.name for b in self.batchers.values() if b.longest_step_seconds() > limit]
        ):
            for column in set(self._columns.values()):  # a request may have built a plan
                self._note_memory(column)
            await asyncio.sleep(min(limit / 5, 1))
        self._fail(hung(late[0], limit))
