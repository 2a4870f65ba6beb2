"""How long a front end waits for a client to send its request or read its reply, over HTTP and gRPC alike.

A client that is being waited for has a *lag*, which grows with time. Moving data reduces it, by one second for each
second's worth of bytes at the minimum rate, down to zero. So a transfer may take minutes as long as it keeps moving.
The server gives up when the lag exceeds the timeout, or much sooner under pressure: when memory is short, or during a
reload or a shutdown.
"""

import heapq
from time import monotonic
from typing import NamedTuple, Protocol

from convserve.service.front_end.admission import Reservation

KEEP_ALIVE_SECONDS = 75
"""Longer than the 60 s of common proxies, which would otherwise send requests down a closing connection."""
_MIN_BYTES_PER_SECOND = 4096
_MAX_TRANSFER_SECONDS = 600
"""A large body or reply has a higher minimum rate: the one that would move all of it in this time."""
_PRESSURE_LAG_SECONDS = 5
"""The lag that is allowed under pressure. It covers a phone's handover between two cells."""
_PRESSURE_BYTE_SECONDS, _MIN_PRESSURE_LAG_SECONDS = 2**24, 1
"""A client that has reserved much memory is allowed less: 2 s for 8 MB, and 1 s for 16 MB or more."""
_NO_REQUEST_WEIGHT = 50
"""In choosing which clients to evict, the lag of one that has never sent a request counts this many times."""
_MAX_EVICTED_AT_ONCE = 16


class Wait(NamedTuple):
    """The state of the transfer that the server is waiting for."""

    timeout: float
    """The lag that is allowed without pressure, in seconds."""
    moved: int = 0
    """The bytes that the client has sent or read since the previous `Wait`."""
    reservation: Reservation | None = None
    closing_since: float | None = None
    """When a drain, a reload or an unload began to wait for this client."""


class Client(Protocol):
    """An HTTP connection or a gRPC call."""

    lagging_since: float
    """The client's lag is the time since this."""

    @property
    def has_sent_request(self) -> bool:
        """Whether it has ever sent a request's complete headers."""

    def waiting(self) -> Wait | None:
        """The transfer that the server is waiting for, or None if the client is waiting for the server."""

    def give_up(self, reason: str) -> None:
        """Ends the wait, with an error reply if the client may still read one."""

    def evict(self) -> None:
        """Frees the client's place at once, for a new one."""


class SlowClientPolicy:
    """Watches up to `max_clients` clients. Not thread-safe: call it only from the event loop."""

    def __init__(self, timeout: float, max_clients: int) -> None:
        self.upload_timeout, self.reply_timeout = timeout, max(timeout, _PRESSURE_LAG_SECONDS)
        self.idle_timeout = KEEP_ALIVE_SECONDS
        self._max_clients = max_clients
        self._clients: set[Client] = set()

    def add(self, client: Client) -> None:
        """At the limit, evicts the clients that lag most, or the new one if the server is waiting for none."""
        now = client.lagging_since = monotonic()
        if len(self._clients) >= self._max_clients:
            lags = {
                other: (now - other.lagging_since) * (1 if other.has_sent_request else _NO_REQUEST_WEIGHT)
                for other in self._clients
                if _update_lag(other, now)
            }
            if not lags:
                client.evict()
                return
            # Several go at once, so that in a flood not every new client costs a pass over all the others.
            count = min(1 + len(lags) // 32, _MAX_EVICTED_AT_ONCE)
            for other in heapq.nlargest(count, lags, lags.__getitem__):
                self.remove(other)
                other.evict()
        self._clients.add(client)

    def remove(self, client: Client) -> None:
        self._clients.discard(client)

    def tick(self) -> None:
        """Gives up on the clients that lag too far. Call it several times a second."""
        now = monotonic()
        for client in list(self._clients):
            wait = _update_lag(client, now)
            if wait and (reason := _reason_to_give_up(wait, now - client.lagging_since, now)):
                client.give_up(reason)


def _update_lag(client: Client, now: float) -> Wait | None:
    wait = client.waiting()
    if not wait:
        client.lagging_since = now
    elif wait.moved:
        reserved = wait.reservation.size if wait.reservation else 0
        min_rate = max(_MIN_BYTES_PER_SECOND, reserved / _MAX_TRANSFER_SECONDS)
        client.lagging_since = min(client.lagging_since + wait.moved / min_rate, now)
    return wait


def _reason_to_give_up(wait: Wait, lag: float, now: float) -> str | None:
    if lag > wait.timeout:
        return f"it stalled for {wait.timeout:g} s"
    if wait.closing_since and now - wait.closing_since > wait.timeout:
        return f"it was still going {wait.timeout:g} s into a reload or a shutdown"
    if lag <= _MIN_PRESSURE_LAG_SECONDS:
        return None
    reserved, budget = (wait.reservation.size, wait.reservation.budget) if wait.reservation else (0, None)
    if lag > min(_PRESSURE_BYTE_SECONDS / (reserved or 1), _PRESSURE_LAG_SECONDS):
        if wait.closing_since:
            return "it stalled during a reload or a shutdown"
        if reserved and budget and budget.crowded:
            return "it stalled while other requests needed its memory"
    return None
