"""Holds back calls that arrived together until all are ready, so that they are batched as HTTP requests are.

grpcio hands over only one call in every few iterations of the event loop. So each would travel to a fast engine and
back on its own, which takes as much CPU time as all the rest of a small call.
"""

import asyncio

_MAX_CALLS = 32
_MAX_GAP_SECONDS = 0.005
"""How long to wait for the next call, which never comes if it was cancelled or is for an unknown method."""


class Burst:
    def __init__(self) -> None:
        self._size, self._ended = 0, asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    async def join(self, is_last: bool) -> None:
        """Returns once the burst is complete. A call with no other behind it `is_last`, and never waits."""
        self._size += 1
        if self._timer:
            self._timer.cancel()
        if is_last or self._size == _MAX_CALLS:
            self._end()
        else:
            self._timer = asyncio.get_running_loop().call_later(_MAX_GAP_SECONDS, self._end)
            await self._ended.wait()

    def _end(self) -> None:
        self._size, self._timer = 0, None
        self._ended.set()
        self._ended.clear()
