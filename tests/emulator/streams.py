"""Streams, events and graphs. Work runs as late as CUDA allows: only when something waits for it."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.emulator import faults

# Does its work, and returns the made-up milliseconds that it took.
Action = Callable[[], float]


class _Thread(threading.local):
    working = False


this_thread = _Thread()


class Position(NamedTuple):
    """The point in a stream after its first `count` pieces of work."""

    stream: "Stream"
    count: int

    def reached(self) -> bool:
        return self.stream.finished >= self.count

    def wait(self) -> None:
        while not self.reached():
            self.stream.advance(self.count)


@dataclass
class Capture:
    thread: int
    mode: int
    origin: "Stream"
    actions: list[Action] = field(default_factory=list)
    invalidated: bool = False


class Stream:
    def __init__(self, device: int, blocking: bool) -> None:
        self.device, self.blocking = device, blocking
        self.capture: Capture | None = None
        self.finished = self._queued = 0
        self.milliseconds = 0.0
        self._work: deque[tuple[int, Action, list[Position]]] = deque()
        # Reentrant, because the garbage collector can call into the API at any point.
        self._queueing, self._running = threading.RLock(), threading.RLock()

    def end(self) -> Position:
        return Position(self, self._queued)

    def enqueue(self, action: Action, after: Iterable[Position] = ()) -> Position:
        after = list(after)
        with self._queueing:
            self._work.append((self._queued + 1, action, after))
            self._queued += 1
            return self.end()

    def advance(self, limit: int) -> None:
        """Runs the oldest work, unless another thread does so first."""
        faults.wait_out_hang()
        with self._running:
            if self.finished >= limit:
                return
            number, action, after = self._work[0]
        # With no lock held: the other stream may in turn be waiting for this one's earlier work.
        for position in after:
            position.wait()
        with self._running:
            if self.finished >= number:
                return
            this_thread.working = True
            try:
                self.milliseconds += action()
            finally:
                self._work.popleft()
                self.finished = number
                this_thread.working = False

    def abandon(self) -> None:
        """Drops the queued work."""
        with self._running, self._queueing:
            self._work.clear()
            self.finished = self._queued


@dataclass
class Event:
    device: int
    timed: bool
    position: Position | None = None
    capture: Capture | None = None
    milliseconds: float = 0.0
