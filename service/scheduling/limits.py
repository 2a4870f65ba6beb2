"""Bounds on what all requests together may take."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from convserve.service.shared.counters import SharedCounters
from convserve.service.shared.errors import Abandoned


class PixelBudget:
    """Bounds the pixels in all front ends' slow lines, which take far more memory than their files. Thread-safe."""

    _POLL_SECONDS = 0.002
    """Another process cannot wake this one when it frees room."""

    def __init__(self, total: int, board: SharedCounters, index: int) -> None:
        self._total, self._index = total, index
        self._held, self._wanted_since = board.pixels, board.wants_pixels_since
        self._freed = threading.Condition()
        self._waiting: dict[object, float] = {}
        """Since when each waits, oldest first. They take turns, or small images could keep a large one out for ever."""

    @contextmanager
    def hold(self, pixels: int, wanted: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """Waits for room while that is `wanted`. An image larger than the whole budget is decoded alone."""
        pixels, turn = min(pixels, self._total), object()
        with self._freed:
            self._waiting[turn] = since = monotonic()
            try:
                while not (next(iter(self._waiting)) is turn and self._claim(pixels, since)):
                    if not wanted():
                        raise Abandoned
                    self._share_wait()
                    self._freed.wait(self._POLL_SECONDS)
            finally:
                del self._waiting[turn]
                self._share_wait()
        try:
            yield
        finally:
            with self._freed:
                self._held[self._index] -= pixels
                self._freed.notify_all()

    def _share_wait(self) -> None:
        self._wanted_since[self._index] = next(iter(self._waiting.values()), 0)

    def _claim(self, pixels: int, since: float) -> bool:
        """Claims before it looks, so that of two processes that try together, at least one sees the other."""
        if any(0 < other < since for other in self._wanted_since):
            return False
        self._held[self._index] += pixels
        if sum(self._held) <= self._total:
            return True
        self._held[self._index] -= pixels
        return False


class Pacer:
    """Spaces out the refusals of an overload. One on its own goes at once, and none waits long.

    Clients that retry as soon as they are refused would otherwise keep the event loop busy refusing them,
    at the cost of the probes and of the requests that were admitted.
    """

    INTERVAL = 0.005
    LONGEST_WAIT = 0.8

    def __init__(self) -> None:
        self._next = 0.0

    async def wait(self) -> None:
        now = monotonic()
        turn = min(max(self._next, now), now + self.LONGEST_WAIT)
        self._next = turn + self.INTERVAL
        await asyncio.sleep(turn - now)
