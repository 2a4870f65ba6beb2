"""Bounds the whole photos that a model keeps decoded, on the host or on a GPU, while their regions run."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakKeyDictionary

from convserve.service.front_end.fair_semaphore import FairSemaphore
from convserve.service.front_end.request import Request

MAX_PIXELS = 48_000_000
"""For each model in each front end. The last photo may overshoot it."""


class DecodedPhotos:
    """A photo waits here as a file. No one request can fill the limit, however many or large its photos are."""

    def __init__(self) -> None:
        self._all = FairSemaphore(MAX_PIXELS)
        self._shares: WeakKeyDictionary[Request, FairSemaphore] = WeakKeyDictionary()

    @asynccontextmanager
    async def reserve(self, request: Request, pixels: int) -> AsyncIterator[None]:
        weight = min(pixels, MAX_PIXELS // 2)
        share = self._shares.setdefault(request, FairSemaphore(MAX_PIXELS // 4))
        async with share.turn(request, weight), self._all.turn(request, weight):
            yield
