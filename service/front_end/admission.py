"""The memory that a model's requests may take for their bodies and replies, over all front ends."""

import threading
from collections.abc import Callable
from time import monotonic

from convserve.service.shared.counters import ModelLevels

_SPARE = 1 / 8
"""The spare room, as a part of the share. One request may take the same part of what is left of it."""
_SHORTAGE_SECONDS = 5
"""How long a room counts as crowded after a request did not fit."""
_lock = threading.Lock()  # during a reload, two rooms write the same cells


class Reservation:
    """The bytes that one request has in a room. Thread-safe."""

    room: "ByteBudget | None" = None
    size = 0
    spare = 0
    """The part of `size` that is in the spare room."""
    released = False

    def shrink(self, size: int) -> None:
        """Gives back all but `size` bytes."""
        if self.room and self.size > size:
            self.room.give_back(self, size)

    def release(self) -> None:
        """Gives back everything, for good: a thread that still works for the request can take no more."""
        self.released = True
        if self.room:
            self.room.give_back(self, 0)


class ByteBudget:
    """One model's share of the bytes in flight. Thread-safe.

    A request that is alone always fits. Once the share is used up there is a little spare room, of which each request
    gets only a part. So however many large requests wait, one that is much smaller still gets in.
    """

    def __init__(self, levels: ModelLevels, index: int, share: Callable[[], float]) -> None:
        self._held, self._spare, self._short_at = levels.held_bytes, levels.spare_bytes, levels.short_at
        self._index, self._share = index, share
        self.closing_since: float | None = None
        """When a reload or an unload began to wait for the model's requests."""

    @property
    def crowded(self) -> bool:
        """Whether the share is nearly used up, or a request has lately not fitted in it."""
        share = self._share()
        nearly_full = (1 - _SPARE) * share < sum(self._held) <= share
        return nearly_full or any(when and monotonic() - when < _SHORTAGE_SECONDS for when in self._short_at)

    def could_take(self, size: int) -> bool:
        """Whether a new request of that size would fit now."""
        if sum(self._held) + size <= self._share():
            return True
        fits = self.take(trial := Reservation(), size)
        trial.release()
        return fits

    def take(self, hold: Reservation, size: int) -> bool:
        """Adds to a hold, if there is room. It claims before it looks, so no two processes take the same room."""
        hold.room = self
        with _lock:
            if hold.released:
                return True
            self._held[self._index] += size
            if sum(self._held) > self._share() and not self._take_beyond_share(hold, size):
                self._held[self._index] -= size
                return False
            hold.size += size
            return True

    def give_back(self, hold: Reservation, kept: int) -> None:
        with _lock:
            freed = max(hold.size - kept, 0)
            self._held[self._index] -= freed
            hold.size -= freed
            if spare := min(hold.spare, freed):
                self._spare[self._index] -= spare
                hold.spare -= spare

    def _take_beyond_share(self, hold: Reservation, size: int) -> bool:
        share, spare = self._share(), sum(self._spare)
        if sum(self._held) - spare <= max(share, hold.size - hold.spare + size):
            return True
        self._short_at[self._index] = monotonic()
        if hold.spare + size > _SPARE * (_SPARE * share - spare + hold.spare):
            return False
        self._spare[self._index] += size
        hold.spare += size
        return True
