"""A front end's connections to the engines: sends each item to the least busy one, and tracks it until the reply."""

import asyncio
import itertools
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from convserve.engine.decoded import RegionInput
from convserve.engine.window import Pair
from convserve.service.front_end.queries import Query, Sample
from convserve.service.front_end.request import Request
from convserve.service.shared.channel import Channel
from convserve.service.shared.counters import SharedCounters
from convserve.service.shared.errors import Unavailable
from convserve.service.shared.messages import Cancel, Dropped, KeptRegion, Run, RunDone

SLOT_BYTES = 64 << 20
"""For each front end. Only the pages that have been used take up RAM."""
_BLOCK_BYTES = 16 << 10

Outcome = RunDone | Dropped | Unavailable


@dataclass(eq=False, slots=True)
class PendingItem:
    """A photo, or up to a batch of tensors, from when it is sent until an engine has answered for it."""

    request: Request
    query: Query
    sample: Sample
    weight: int
    """The bytes that it counts for in its model's in-flight window."""
    is_first: bool
    result: asyncio.Future[Any]
    on_outcome: Callable[[list["PendingItem"], Outcome], object]
    """Called once for all the items that one message answers."""
    slot: tuple[int, int] | None = None
    id: int = field(default_factory=itertools.count().__next__)


class _Connection:
    def __init__(self, end: socket.socket, rows_in_flight: Any) -> None:
        self.channel, self.rows_in_flight = Channel(end), rows_in_flight
        self.pending: dict[int, PendingItem] = {}
        self._unsent: list[Run | Cancel] = []

    def send(self, message: Run | Cancel) -> None:
        """The messages of one turn of the event loop go in one write, so that they can share a batch."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent.append(message)

    def _flush(self) -> None:
        self.channel.send(*self._unsent)
        self._unsent.clear()


class EnginePhoto(NamedTuple):
    """A photo that one engine has decoded and keeps. Its regions must go to that engine."""

    id: int
    size: Pair
    connection: _Connection


class Slots:
    """The shared memory that holds inputs for the engines. It uses the lowest free range, to touch few pages."""

    def __init__(self, memory: memoryview) -> None:
        self._memory = memory
        self._taken = bytearray(len(memory) // _BLOCK_BYTES)

    def store(self, parts: Sequence[Any], size: int) -> tuple[int, int] | None:
        """Copies flat buffers of `size` bytes in all, end to end. Returns where they are, or None if they don't fit."""
        blocks = size // _BLOCK_BYTES + 1
        first = self._taken.find(bytes(blocks))
        if first < 0:
            return None
        self._taken[first : first + blocks] = b"\1" * blocks
        start = end = first * _BLOCK_BYTES
        for part in parts:
            self._memory[end : (end := end + len(part))] = part
        return start, end

    def free(self, start: int, end: int) -> None:
        first, blocks = start // _BLOCK_BYTES, (end - start) // _BLOCK_BYTES + 1
        self._taken[first : first + blocks] = bytes(blocks)


class EngineConnections:
    def __init__(self, index: int, counters: SharedCounters, slot_memory: memoryview) -> None:
        self._index, self._rows_in_flight, self._slots = index, counters.rows_in_flight, Slots(slot_memory)
        self._connections: dict[int, _Connection] = {}
        self._up: list[_Connection] = []
        self._outage = "no engine is up"
        self._turns = itertools.count(index)

    async def connect(self, engine: int, end: socket.socket) -> None:
        """Takes a new engine's socket. It gets work once `update` says that it is up."""
        self._connections[engine] = connection = _Connection(end, self._rows_in_flight[engine])
        # If the socket closes, the supervisor is about to say why.
        await connection.channel.listen(partial(self._receive, connection), lambda: None)

    def update(self, faults: Sequence[str | None]) -> None:
        """Takes, for each engine, why it is down. The items that such an engine had fail with that reason."""
        self._up = [each for engine, each in self._connections.items() if not faults[engine]]
        for engine, connection in self._connections.items():
            if fault := faults[engine]:
                self._outage = fault
                for id in list(connection.pending):
                    self._settle(connection, [id], Unavailable(fault))

    def send(self, model_id: int, item: PendingItem, parts: Sequence[Any], size: int) -> _Connection | None:
        """Sends an input of `size` bytes through a slot or, if none is free, through the socket."""
        if not self._up:
            item.on_outcome([item], Unavailable(self._outage))
            return None
        connection, item.slot = self._least_busy(), self._slots.store(parts, size)
        self._send(connection, model_id, item, item.slot or b"".join(parts))
        return connection

    def send_region(self, model_id: int, item: PendingItem, photo: EnginePhoto, wanted: RegionInput) -> None:
        if photo.connection in self._up:
            self._send(photo.connection, model_id, item, KeptRegion(photo.id, wanted))
        else:
            item.on_outcome([item], Unavailable(self._outage))

    def free(self, photo: EnginePhoto) -> None:
        if photo.connection in self._up:
            photo.connection.send(Cancel(photo.id))

    def cancel(self, item: PendingItem) -> None:
        """Asks the item's engine to drop it, unless it has started."""
        for connection in self._up:
            if item.id in connection.pending:
                connection.send(Cancel(item.id))

    def close(self) -> None:
        for connection in self._connections.values():
            connection.channel.close()

    def _send(
        self,
        connection: _Connection,
        model_id: int,
        item: PendingItem,
        data: tuple[int, int] | bytes | KeptRegion,
    ) -> None:
        query, rows, deadline = item.query, item.sample.rows, item.request.deadline
        assert query.operation
        connection.pending[item.id] = item
        connection.rows_in_flight[self._index] += rows
        connection.send(
            Run(
                item.id,
                model_id,
                query.operation,
                rows,
                data,
                item.is_first,
                deadline,
                query.may_plan,
                query.network,
            )
        )

    def _least_busy(self) -> _Connection:
        """The engine with the fewest rows to answer, from all front ends. Ties are broken round-robin."""
        if len(self._up) == 1:
            return self._up[0]
        turn = next(self._turns) % len(self._up)
        return min(self._up[turn:] + self._up[:turn], key=lambda each: sum(each.rows_in_flight))

    def _receive(self, connection: _Connection, message: RunDone | Dropped) -> None:
        if message.ids[0] in connection.pending:  # otherwise they failed when the engine was declared down
            self._settle(connection, message.ids, message)

    def _settle(self, connection: _Connection, ids: list[int], outcome: Outcome) -> None:
        items = [connection.pending.pop(id) for id in ids]
        for item in items:
            connection.rows_in_flight[self._index] -= item.sample.rows
            if item.slot:
                self._slots.free(*item.slot)
        items[0].on_outcome(items, outcome)
