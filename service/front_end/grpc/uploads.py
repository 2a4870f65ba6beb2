"""Bounds the messages that are on their way in.

gRPC hands over a message only when it is whole, so its bytes cannot be counted as they arrive. But flow control holds
its sender back until it is read, so it is enough to read only a few at a time.
"""

import asyncio
from time import monotonic
from typing import Any
from weakref import WeakValueDictionary

import grpc

from convserve.engine.errors import InputError
from convserve.service.settings import Settings
from convserve.service.shared.errors import DeadlinePassed, Overloaded, RequestTooLarge

UNREAD_BYTES = 2**18
"""How much of a message its client may send before it is read."""
_SMALL_BYTES = 2**16
_LEAST_PLACES = 4
_CROWDED_SECONDS = 5
"""How long a message may take while others wait for its place."""


class Uploads:
    """One method's requests. Not thread-safe: call it only from the event loop."""

    def __init__(self, settings: Settings, large: bool) -> None:
        self._seconds, self._most_waiting = settings.timeout, settings.max_connections
        self._large, fitting = large, int(settings.max_inflight_mb / settings.max_body_mb)
        places = max(fitting if large else 0, _LEAST_PLACES)
        self._places, self._share = asyncio.Semaphore(places), places - places // _LEAST_PLACES
        self._shares: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        """By connection. None gets all the places, so one that stalls holds up no other."""
        self._began: dict[asyncio.Timeout, float] = {}
        self._unfinished = 0

    async def read(self, context: grpc.aio.ServicerContext[bytes, Any]) -> bytes | None:
        """The call's next message, or None if its client has sent the last."""
        share = self._shares.setdefault(context.peer(), asyncio.Semaphore(self._share))
        if self._unfinished >= self._most_waiting and (share.locked() or self._places.locked()):
            raise Overloaded(f"the server is overloaded: {self._most_waiting} requests are still arriving")
        self._unfinished += 1
        try:
            async with asyncio.timeout(self._seconds) as limit, share, self._places:
                self._began[limit] = monotonic()
                body = await context.read()
        except TimeoutError:
            raise DeadlinePassed("the request did not arrive in time") from None
        finally:
            self._unfinished -= 1
            self._began.pop(limit, None)
        if not isinstance(body, bytes):
            return None
        if len(body) > _SMALL_BYTES and not self._large:
            raise RequestTooLarge(f"the request is over this method's limit of {_SMALL_BYTES:,} bytes")
        return body

    async def read_only(self, context: grpc.aio.ServicerContext[bytes, Any]) -> bytes:
        """The message of a call that has just one."""
        if (body := await self.read(context)) is None:
            raise InputError("the call has no request, or one that is over the limit")
        return body

    def tick(self) -> None:
        """Gives up on slow messages if others are waiting. Call it several times a second."""
        if self._unfinished > len(self._began):
            for limit, began in self._began.items():
                if monotonic() - began > _CROWDED_SECONDS and not limit.expired():
                    limit.reschedule(0)
