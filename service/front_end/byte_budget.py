"""The memory that a model's requests may take for their bodies and replies, over all front ends."""

from collections.abc import Callable
from time import monotonic

from convserve.service.shared.counters import ModelGauges

_SPARE = 1 / 8
"""The size of the spare, as a fraction of the share. One request may take this fraction of what is left of it."""
_SHORTAGE_SECONDS = 5
"""How long a budget counts as crowded after a request did not fit."""


class Reservation:
    """The bytes that one request has taken from a budget."""

    budget: "ByteBudget | None" = None
    size = 0
    spare = 0
    """The part of `size` that came from the spare."""

    def shrink(self, size: int) -> None:
        """Gives back all but `size` bytes."""
        if self.budget and self.size > size:
            self.budget.give_back(self, self.size - size)

    def release(self) -> None:
        self.shrink(0)


class ByteBudget:
    """One model's share of `--max-inflight-mb`.

    A request that is alone always fits. Beyond the share is a small spare, of which each request gets only a part.
    So however many large requests wait, one that is much smaller still gets in.
    """

    def __init__(self, gauges: ModelGauges, index: int, share: Callable[[], float]) -> None:
        self._reserved, self._spare = gauges.reserved_bytes, gauges.spare_bytes
        self._last_shortage_at = gauges.last_shortage_at
        self._index, self._share = index, share
        self.closing_since: float | None = None
        """When a reload or an unload began to wait for the model's requests."""

    @property
    def crowded(self) -> bool:
        """Whether the share is nearly used up, or a request has recently not fitted in it."""
        share, now = self._share(), monotonic()
        nearly_full = (1 - _SPARE) * share < sum(self._reserved) <= share
        return nearly_full or any(when and now - when < _SHORTAGE_SECONDS for when in self._last_shortage_at)

    def could_take(self, size: int) -> bool:
        """Whether a new request of that size would fit now."""
        if sum(self._reserved) + size <= self._share():
            return True
        fits = self.take(trial := Reservation(), size)
        trial.release()
        return fits

    def take(self, reservation: Reservation, size: int) -> bool:
        """Adds to a reservation if the bytes fit. It adds before it checks, so two processes can't take the same."""
        reservation.budget = self
        self._reserved[self._index] += size
        if sum(self._reserved) > self._share() and not self._take_beyond_share(reservation, size):
            self._reserved[self._index] -= size
            return False
        reservation.size += size
        return True

    def give_back(self, reservation: Reservation, size: int) -> None:
        self._reserved[self._index] -= size
        reservation.size -= size
        if spare := min(reservation.spare, size):
            self._spare[self._index] -= spare
            reservation.spare -= spare

    def _take_beyond_share(self, reservation: Reservation, size: int) -> bool:
        share, spare = self._share(), sum(self._spare)
        if sum(self._reserved) - spare <= max(share, reservation.size - reservation.spare + size):
            return True
        self._last_shortage_at[self._index] = monotonic()
        if reservation.spare + size > _SPARE * (_SPARE * share - spare + reservation.spare):
            return False
        self._spare[self._index] += size
        reservation.spare += size
        return True
