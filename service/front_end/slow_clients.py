"""How long a front end waits for its clients, and which of them give way when it is short of something.

Every wait has one clock, its lag. The lag grows with time, and shrinks as the client sends its body or reads its reply:
by a second for each second's worth of bytes at the least rate, and never below zero. A head earns nothing.
"""

import heapq
import math
from time import monotonic
from typing import NamedTuple, Protocol

from convserve.service.front_end.byte_budget import Reservation

KEEP_ALIVE_SECONDS = 75
"""Longer than the 60 s of common proxies, which would otherwise send requests down a closing connection."""
_LEAST_RATE = 4096
"""In bytes a second."""
_LONGEST_TRANSFER_SECONDS = 600
"""A client must also move all that it holds in this time, so a large body or reply has a higher least rate."""
_PAUSE_SECONDS = 5
"""The lag that is allowed under pressure: a phone's pause between two cells."""
_BYTE_SECONDS = 2**24
"""Under pressure, a client that holds much is allowed less: these bytes for a second, or half of them for two."""
_LEAST_PAUSE_SECONDS = 1
_UNPROVEN = 50
"""When connections must go, the lag of one that has never sent a whole head counts this many times."""
_MOST_DROPPED = 16


class Wait(NamedTuple):
    """What a connection is waiting for its client to do."""

    seconds: float
    """The lag that is allowed without pressure."""
    moved: int = 0
    """The bytes that the client has sent or read since the connection was last asked."""
    reservation: Reservation | None = None
    closing_since: float | None = None
    """When a drain, a reload or an unload began to wait for this client."""


class Client(Protocol):
    kept_up: float
    """The time up to which it has done its part. Its lag is the time since."""

    @property
    def proven(self) -> bool:
        """Whether it has sent a whole head."""

    def waiting(self) -> Wait | None:
        """None while it is the server's turn."""

    def give_up(self, why: str) -> None:
        """Ends the wait: with a reply if the client may still read one."""

    def drop(self) -> None:
        """Closes the connection at once."""


class SlowClientPolicy:
    """Watches one front end's connections. Not thread-safe: call it only from the event loop."""

    def __init__(self, timeout: float, most_clients: int) -> None:
        self.timeout = timeout
        self.for_head, self.for_reader = KEEP_ALIVE_SECONDS, max(timeout, _PAUSE_SECONDS)
        self._most_clients = most_clients
        self._clients: set[Client] = set()

    def add(self, client: Client) -> None:
        """Makes room for a new connection by dropping those that lag most, or else the new one."""
        if len(self._clients) >= self._most_clients:
            now = monotonic()
            lags = {
                other: (now - other.kept_up) * (1 if other.proven else _UNPROVEN)
                for other in self._clients
                if _look_at(other, now)
            }
            # Several go at once, or a flood of connections would have each of them look at all the others.
            count = min(1 + len(lags) // 32, _MOST_DROPPED)
            for other in heapq.nlargest(count, lags, lags.__getitem__):
                self.remove(other)
                other.drop()
            if not lags:
                client.drop()
                return
        self._clients.add(client)

    def remove(self, client: Client) -> None:
        self._clients.discard(client)

    def tick(self) -> None:
        """Gives up on the clients that lag too far. Call it several times a second."""
        now = monotonic()
        for client in list(self._clients):
            if (wait := _look_at(client, now)) and (why := _complaint(wait, now - client.kept_up, now)):
                client.give_up(why)


def _look_at(client: Client, now: float) -> Wait | None:
    """Brings a client's lag up to date, and says what it is waited for."""
    wait = client.waiting()
    if not wait:
        client.kept_up = now
    elif wait.moved:
        rate = max(
            _LEAST_RATE, (wait.reservation.size if wait.reservation else 0) / _LONGEST_TRANSFER_SECONDS
        )
        client.kept_up = min(client.kept_up + wait.moved / rate, now)
    return wait


def _complaint(wait: Wait, lag: float, now: float) -> str | None:
    """Why the wait must end, if it must."""
    if lag > wait.seconds:
        return f"it stalled for {wait.seconds:g} s"
    closing = wait.closing_since is not None
    if now - (wait.closing_since or math.inf) > wait.seconds:
        return f"it was still going {wait.seconds:g} s into a reload or a shutdown"
    if lag > _LEAST_PAUSE_SECONDS:
        held, room = (wait.reservation.size, wait.reservation.budget) if wait.reservation else (0, None)
        if lag > min(_BYTE_SECONDS / (held or 1), _PAUSE_SECONDS):
            if closing:
                return "it stalled during a reload or a shutdown"
            if held and room and room.crowded:
                return "it stalled while other requests needed its room"
    return None
