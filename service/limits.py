"""Bounds on what all requests together may take."""

import asyncio
import threading
from collections import Counter
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from time import monotonic


class ByteBudget:
    """The bodies in memory. Models get equal shares, so a busy one cannot shut out another. For the loop."""

    def __init__(self, total: int, largest_body: int, models: Sized) -> None:
        self._total = total
        self._largest_body = largest_body
        self._models = models
        self.held: Counter[str] = Counter()

    def has_room(self, model: str, size: int) -> bool:
        share = self._total // max(len(self._models), 1)
        return self.held[model] + size <= max(share, self._largest_body)


class PixelBudget:
    """The pixels being decoded, which take far more memory than their files. For the decode threads."""

    def __init__(self, total: int) -> None:
        self._total = self._free = total
        self._freed = threading.Condition()
        self._turn = threading.Lock()  # or a stream of small images would keep a large one waiting for ever

    @contextmanager
    def hold(self, pixels: int) -> Iterator[None]:
        """Waits for room. An image larger than the whole budget is decoded alone."""
        pixels = min(pixels, self._total)
        with self._turn, self._freed:
            self._freed.wait_for(lambda: pixels <= self._free)
            self._free -= pixels
        try:
            yield
        finally:
            with self._freed:
                self._free += pixels
                self._freed.notify()


class Pacer:
    """Spaces out the 503s of an overload. One on its own goes at once, and none waits long.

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
