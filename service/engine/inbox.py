"""An engine's end of its links to the front ends, and the queues that they fill.

No thread is set aside to read the links: a runner that wants a batch reads them itself. So a lone request wakes one
thread, and a busy engine reads each link once a batch, however many requests have come.
"""

import selectors
import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

from convserve.service.shared.channel import Channel
from convserve.service.shared.messages import INSPECTIONS, Answer, Item

_REST_SECONDS = 0.005
"""How long to wait for the rest of a long message, which would otherwise advance one socket buffer a batch."""


class Origin(Channel):
    """The link to one front end, with the memory that its items are in."""

    def __init__(self, end: socket.socket, index: int, slots: memoryview) -> None:
        super().__init__(end)
        self.index, self.slots = index, slots


class Queue:
    """Items of one model, oldest first. The inbox's lock guards it.

    A runner that seldom has work must not be one that `reads`: every other's request would have to wake it first.
    """

    def __init__(self, lock: threading.Lock, reads: bool) -> None:
        self.reads = reads
        self.items: list[Item] = []
        self.changed = threading.Condition(lock)
        self.closed = False


class Inbox:
    """Thread-safe."""

    def __init__(self, slots: Sequence[memoryview]) -> None:
        self._slots = slots
        self._lock = threading.Lock()
        self._origins: dict[int, Origin] = {}
        self._queues: dict[int, tuple[Queue, Queue]] = {}
        self._running: dict[int, list[Item]] = {}  # by thread
        self._reading = False
        self._idle: list[Queue] = []  # one for each runner that waits while another reads
        self._selector = selectors.DefaultSelector()
        self._bell, self._ringer = map(Channel, socket.socketpair())  # interrupts the reader
        self._selector.register(self._bell.socket, selectors.EVENT_READ, self._bell)

    def connect(self, index: int, end: socket.socket) -> None:
        """Takes a front end's link, in place of any earlier one's."""
        with self._lock:
            if index in self._origins:
                self._disconnect(self._origins[index])
            self._origins[index] = origin = Origin(end, index, self._slots[index])
            self._selector.register(end, selectors.EVENT_READ, origin)

    def reads_old_slots(self, index: int) -> bool:
        """Whether a run is under way on the items of a dead front end that had this index."""
        with self._lock:
            origins = {item.origin for batch in self._running.values() for item in batch}
        return any(origin.closed and origin.index == index for origin in origins)

    def open_queues(self, model: int) -> tuple[Queue, Queue]:
        """A model's main queue, and that of its inspections."""
        with self._lock:
            self._queues[model] = Queue(self._lock, reads=True), Queue(self._lock, reads=False)
            return self._queues[model]

    def close_queues(self, model: int) -> None:
        with self._lock:
            for queue in self._queues.pop(model):
                self._drop(queue, lambda item: True)
                queue.closed = True
                queue.changed.notify_all()
        self._ringer.send(None)

    def next_batch(self, queue: Queue, take: Callable[[Queue], list[Item]]) -> list[Item] | None:
        """Waits for items in the queue, and returns those that `take` removes. None once the queue is closed."""
        thread = threading.get_ident()
        with self._lock:
            self._running.pop(thread, None)
            while not queue.closed:
                if not queue.reads:
                    queue.changed.wait_for(lambda: queue.items or queue.closed)
                elif not self._reading:
                    self._read(wait=not queue.items)
                elif not queue.items:
                    self._idle.append(queue)
                    queue.changed.wait()
                    self._idle.remove(queue)
                if queue.items:
                    self._running[thread] = take(queue)
                    break
            if queue.items:
                queue.changed.notify()
            if self._idle and not self._reading:
                self._idle[-1].changed.notify()
            return self._running.get(thread)

    def close(self) -> None:
        for link in (*self._origins.values(), self._bell, self._ringer):
            link.close()
        self._selector.close()

    def _read(self, wait: bool) -> None:
        timeout = None if wait else 0.0
        self._reading = True
        try:
            while links := self._readable(timeout):
                for link in links:
                    try:
                        messages = [] if link.closed else link.receive()
                    except EOFError:
                        self._disconnect(link)
                    else:
                        for message in filter(None, messages):
                            self._accept(link, *message)
                if not any(link.unfinished for link in links):
                    break
                timeout = _REST_SECONDS
        finally:
            self._reading = False

    def _readable(self, timeout: float | None) -> list[Any]:
        self._lock.release()
        try:
            return [key.data for key, _ in self._selector.select(timeout)]
        finally:
            self._lock.acquire()

    def _accept(self, origin: Origin, model: int, place: Any, *fields: Any) -> None:
        """Queues an item, whose place is a range of slots or else the bytes themselves; or withdraws a set of them."""
        queues = self._queues.get(model, ())
        if not fields:
            for queue in queues:
                self._drop(queue, lambda item: item.origin is origin and item.number in place)
            return
        data = origin.slots[place[0] : place[1]] if type(place) is tuple else memoryview(place)
        item = Item(origin, data, *fields)
        if not queues:
            drop([item])
            return
        queue = queues[item.key[0] in INSPECTIONS]
        if not queue.items:
            queue.changed.notify()
        queue.items.append(item)

    def _disconnect(self, origin: Origin) -> None:
        if not origin.closed:
            self._selector.unregister(origin.socket)
            origin.close()
            for queue in chain(*self._queues.values()):
                self._drop(queue, lambda item: item.origin is origin)

    @staticmethod
    def _drop(queue: Queue, unwanted: Callable[[Item], bool]) -> None:
        drop(filter(unwanted, queue.items))
        queue.items = [item for item in queue.items if not unwanted(item)]


def by_origin(items: Iterable[Item]) -> dict[Origin, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[item.origin].append(item)
    return groups


def drop(items: Iterable[Item]) -> None:
    """Tells front ends that these items will not run."""
    for origin, group in by_origin(items).items():
        origin.send(tuple(Answer([item.number for item in group])))
