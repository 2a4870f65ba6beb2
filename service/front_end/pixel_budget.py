"""Bounds the pixels of the large images that all front ends are decoding, which take far more memory than files."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic

from convserve.service.shared.counters import SharedCounters

_POLL_SECONDS = 0.002
"""Another process cannot wake this one when it frees pixels."""


class PixelBudget:
    """Serves callers in the order in which they came, or small images could keep a large one out for ever."""

    def __init__(self, total: int, counters: SharedCounters, index: int) -> None:
        self._total, self._index = total, index
        self._reserved, self._waiting_since = counters.reserved_pixels, counters.waiting_for_pixels_since
        self._first_in_line = asyncio.Lock()

    @asynccontextmanager
    async def reserve(self, pixels: int) -> AsyncIterator[None]:
        """Waits until the pixels fit. An image that is larger than the whole budget is decoded alone."""
        if pixels := min(pixels, self._total):
            since = monotonic()
            async with self._first_in_line:
                self._waiting_since[self._index] = since
                try:
                    while not self._take(pixels, since):
                        await asyncio.sleep(_POLL_SECONDS)
                finally:
                    self._waiting_since[self._index] = 0
        try:
            yield
        finally:
            self._reserved[self._index] -= pixels

    def _take(self, pixels: int, since: float) -> bool:
        """Reserves the pixels if they fit. It adds before it checks, so two processes can't take the same ones."""
        if any(0 < other < since for other in self._waiting_since):
            return False
        self._reserved[self._index] += pixels
        if sum(self._reserved) <= self._total:
            return True
        self._reserved[self._index] -= pixels
        return False
