"""An engine's connections to the front ends, and the queues that they fill.

No thread is set aside to read the sockets: a batcher thread that wants a batch reads them itself, while any others
sleep. So a lone request wakes just one thread, and a busy engine reads each socket once a batch.
"""

import selectors
import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain
from time import monotonic
from typing import Any, NamedTuple

from convserve.service.engine.operations import Item, KeptPhoto
from convserve.service.shared.channel import Channel
from convserve.service.shared.errors import Unavailable
from convserve.service.shared.messages import (
    INSPECTIONS,
    Cancel,
    Dropped,
    KeepPhoto,
    KeptRegion,
    Run,
    RunDone,
)

_PARTIAL_MESSAGE_SECONDS = 0.005
"""How long to wait for the rest of a long message, which would otherwise advance by one socket buffer a batch."""


class _FrontEnd(Channel):
    """The connection to one front end, and the shared memory in which its items' inputs lie."""

    def __init__(self, end: socket.socket, memory: memoryview) -> None:
        super().__init__(end)
        self.memory = memory
        self.photos: dict[int, KeptPhoto] = {}
        """By the id of the item that decodes each."""


class Queue:
    """One model's waiting items, oldest first. The inbox's lock guards it."""

    def __init__(self, lock: threading.Lock, max_batch_size: int, reads_sockets: bool) -> None:
        self.items: list[Item] = []
        self.changed = threading.Condition(lock)
        self.closed = False
        self.reads_sockets = reads_sockets
        """Whether its threads take turns reading the sockets. A rarely used queue's would only add a hand-off."""
        self._max_batch_size = max_batch_size

    def take_batch(self) -> list[Item]:
        """Removes the oldest item, and every later one that can share its batch and still fits."""
        first, *later = self.items
        batch, self.items, free_rows = [first], [], self._max_batch_size - first.run.rows
        for item in later:
            if item.run.rows <= free_rows and item.batch_key == first.batch_key:
                batch.append(item)
                free_rows -= item.run.rows
            else:
                self.items.append(item)
        return batch

    def drop(self, unwanted: Callable[[Item], bool]) -> None:
        for front_end, group in by_front_end(filter(unwanted, self.items)).items():
            front_end.send(Dropped([item.run.id for item in group]))
        self.items = [item for item in self.items if not unwanted(item)]


class Queues(NamedTuple):
    """One model's queues. What may take seconds has its own, so that ordinary predictions never wait for it."""

    main: Queue
    inspections: Queue
    new_sizes: Queue


class Inbox:
    """Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queues: dict[tuple[int, int], Queues] = {}  # by model and network
        self._is_being_read = False
        self._sleeping: list[Queue] = []  # the queue of each thread that sleeps while another reads
        self._selector = selectors.DefaultSelector()
        wakeup, self._wake_reader = map(Channel, socket.socketpair())
        self._selector.register(wakeup.socket, selectors.EVENT_READ, wakeup)

    def connect(self, end: socket.socket, memory: memoryview) -> None:
        """Reads a front end's items from now on, until its socket closes."""
        with self._lock:
            self._selector.register(end, selectors.EVENT_READ, _FrontEnd(end, memory))
        self._wake_reader.send()

    def open_queues(self, model_id: int, network: int, max_batch_size: int) -> Queues:
        with self._lock:
            main = Queue(self._lock, max_batch_size, reads_sockets=True)
            self._queues[model_id, network] = Queues(
                main, *(Queue(self._lock, 1, reads_sockets=False) for _ in range(2))
            )
            return self._queues[model_id, network]

    def close_queues(self, model_id: int, network: int) -> None:
        with self._lock:
            for queue in self._queues.pop((model_id, network)):
                queue.drop(lambda item: True)
                queue.closed = True
                queue.changed.notify_all()
        self._wake_reader.send()

    def next_batch(self, queue: Queue) -> list[Item]:
        """Waits for items in the queue, and takes a batch of them. It is empty once the queue has been closed."""
        batch: list[Item] = []
        with self._lock:
            while not (batch or queue.closed):
                if not queue.reads_sockets:
                    queue.changed.wait_for(lambda: queue.items or queue.closed)
                elif not self._is_being_read:
                    self._read_sockets(wait=not queue.items)
                elif not queue.items:
                    self._sleeping.append(queue)
                    queue.changed.wait()
                    self._sleeping.remove(queue)
                if queue.items:
                    batch = queue.take_batch()
            if queue.items:
                queue.changed.notify()
            if self._sleeping and not self._is_being_read:  # another thread takes over the reading
                self._sleeping[-1].changed.notify()
        return batch

    def close(self) -> None:
        for channel in [self._wake_reader, *(key.data for key in self._selector.get_map().values())]:
            channel.close()
        self._selector.close()

    def _read_sockets(self, wait: bool) -> None:
        timeout = None if wait else 0.0
        self._is_being_read = True
        try:
            while channels := self._wait_until_readable(timeout):
                for channel in channels:
                    self._receive(channel)
                if not any(channel.unfinished for channel in channels):
                    break
                timeout = _PARTIAL_MESSAGE_SECONDS
        finally:
            self._is_being_read = False

    def _wait_until_readable(self, timeout: float | None) -> list[Any]:
        self._lock.release()
        try:
            return [key.data for key, _ in self._selector.select(timeout)]
        finally:
            self._lock.acquire()

    def _receive(self, front_end: _FrontEnd) -> None:
        try:
            messages: list[Run | Cancel] = front_end.receive()
        except EOFError:
            self._selector.unregister(front_end.socket)
            front_end.close()
            self._drop(front_end, None)
            return
        for message in messages:
            if isinstance(message, Cancel):
                self._drop(front_end, message.id)
            else:
                self._enqueue(front_end, message)

    def _enqueue(self, front_end: _FrontEnd, run: Run) -> None:
        if (run.model_id, run.network) not in self._queues:
            error = Unavailable("the model was replaced while its engine restarted")
            front_end.send(RunDone([run.id], error, [], monotonic(), seconds=0, batch_size=0))
            return
        main, inspections, new_sizes = self._queues[run.model_id, run.network]
        queue = inspections if isinstance(run.operation, INSPECTIONS) else new_sizes if run.may_plan else main
        if not queue.items:
            queue.changed.notify()
        if isinstance(run.data, KeptRegion):
            queue.items.append(Item(front_end, run, memoryview(b""), front_end.photos.get(run.data.photo_id)))
            return
        if isinstance(run.operation, KeepPhoto):
            front_end.photos[run.id] = KeptPhoto()
        data = front_end.memory[slice(*run.data)] if isinstance(run.data, tuple) else memoryview(run.data)
        queue.items.append(Item(front_end, run, data, front_end.photos.get(run.id)))

    def _drop(self, front_end: _FrontEnd, id: int | None) -> None:
        """Drops one of a front end's waiting items or kept photos, or without `id` all of them."""
        for each in list(front_end.photos) if id is None else [id]:
            front_end.photos.pop(each, None)
        for queue in chain(*self._queues.values()):
            queue.drop(lambda item: item.front_end is front_end and id in (None, item.run.id))


def by_front_end(items: Iterable[Item]) -> dict[Channel, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[item.front_end].append(item)
    return groups
