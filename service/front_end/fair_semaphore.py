"""A semaphore at which requests take turns, so that one with many photos cannot keep the others waiting."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from itertools import islice
from time import monotonic
from weakref import WeakKeyDictionary

from convserve.service.front_end.request import Request


class FairSemaphore:
    """A weighted semaphore. It admits callers until their weights reach the capacity, so the last may overshoot.

    Waiting requests are served round-robin. But every other turn goes to the oldest: otherwise many long
    requests would advance together, and all miss their deadlines.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity, self._used = capacity, 0
        self._waiting: dict[Request, deque[tuple[asyncio.Future[None], int]]] = {}  # oldest first
        self._rotation: dict[Request, None] = {}  # the longest without a turn first
        self._is_oldests_turn = True

    @asynccontextmanager
    async def turn(self, request: Request, weight: int = 1) -> AsyncIterator[None]:
        """Holds the weight for the block."""
        await self.acquire(request, weight)
        try:
            yield
        finally:
            self.release(weight)

    async def acquire(self, request: Request, weight: int) -> None:
        if self._used < self._capacity:
            self._used += weight
            return
        granted = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(request, deque()).append((granted, weight))
        self._rotation[request] = None
        try:
            await granted
        except asyncio.CancelledError:
            if granted.cancelled():
                with suppress(KeyError, ValueError):  # `release` may have passed over it meanwhile
                    self._remove(request, granted, weight)
            else:
                self.release(weight)
            raise

    def release(self, weight: int) -> None:
        self._used -= weight
        while self._waiting and self._used < self._capacity:
            request = next(iter(self._waiting if self._is_oldests_turn else self._rotation))
            granted, weight = self._waiting[request][0]
            self._rotation[request] = self._rotation.pop(request)
            self._remove(request, granted, weight)
            if not granted.cancelled():
                self._is_oldests_turn = not self._is_oldests_turn
                self._used += weight
                granted.set_result(None)

    def backlog_seconds(self) -> float:
        """The age of the second-oldest waiting request, or 0. The oldest may be old just because it is long."""
        return next((monotonic() - (each.queued_at or 0) for each in islice(self._waiting, 1, 2)), 0)

    def _remove(self, request: Request, granted: asyncio.Future[None], weight: int) -> None:
        self._waiting[request].remove((granted, weight))
        if not self._waiting[request]:
            del self._waiting[request], self._rotation[request]


class SharedLimit:
    """A `FairSemaphore` that also makes each request wait once it holds `share`, so that others always get in."""

    def __init__(self, capacity: int, share: int) -> None:
        self._all, self._share = FairSemaphore(capacity), share
        self._shares: WeakKeyDictionary[Request, FairSemaphore] = WeakKeyDictionary()
        self.backlog_seconds = self._all.backlog_seconds

    @asynccontextmanager
    async def turn(self, request: Request, weight: int) -> AsyncIterator[None]:
        own = self._shares.setdefault(request, FairSemaphore(self._share))
        async with own.turn(request, weight), self._all.turn(request, weight):
            yield
