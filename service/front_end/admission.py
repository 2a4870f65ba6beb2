"""Admission control: decides which requests a model accepts, and sheds the others with 503.

A model refuses a request when its queue is full, when the queue moves too slowly for the deadline, or when the body
or the reply doesn't fit in its byte budget. All front ends share the queue and the budget.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from time import monotonic
from typing import TYPE_CHECKING, NoReturn

from convserve.service.settings import MEGABYTE, Settings
from convserve.service.shared.counters import ModelGauges, SharedCounters
from convserve.service.shared.errors import Overloaded, Refusal
from convserve.service.shared.statistics import Recorder

if TYPE_CHECKING:
    from convserve.service.front_end.request import Request

SMALL_REPLY_BYTES = 2**15
"""A reply of up to this size is not counted, since the limit on connections bounds how many there are."""
_CLOCK_SKEW_SECONDS = 0.05
"""A client cancels at its own deadline, which by the server's clock can be about this much early."""
_NO_BYTES = "its share of the bytes in flight is used up"
_SPARE = 1 / 8
"""The size of the spare pool, as a fraction of the share. One request may take this fraction of what is free in it."""
_SHORTAGE_SECONDS = 5
"""How long a budget counts as crowded after a request did not fit."""


class Admission:
    """One model's queue and byte budget, as front end `index` sees them. `share` gives the budget's size."""

    def __init__(
        self,
        model: str,
        settings: Settings,
        gauges: ModelGauges,
        index: int,
        share: Callable[[], float],
        recorder: Recorder,
    ) -> None:
        self._model, self._settings, self._recorder = model, settings, recorder
        self._gauges, self._index = gauges, index
        self.budget = ByteBudget(gauges, index, share)
        self.admitted = 0
        """The requests that have been admitted and have not ended. A reload waits for them."""
        self._queued: dict[Request, None] = {}  # oldest first

    @contextmanager
    def admit(self, request: Request) -> Iterator[None]:
        """Wraps a request and records its outcome. Under overload it refuses before the body is uploaded."""
        request.reservation.budget = self.budget
        self.admitted += 1
        try:
            if request.declared_bytes and not self.budget.could_take(request.declared_bytes):
                self._shed("bytes", _NO_BYTES)
            self._check_queue(sum(self._gauges.queued))
            yield
        except BaseException as error:
            request.reservation.release()
            self._count_failure(request, error)
            if isinstance(error, TimeoutError) and request.queued_at:
                seconds = round(request.deadline - request.queued_at, 3)
                raise Refusal(504, f"the request's deadline of {seconds:g} s has passed") from None
            raise
        else:
            request.reservation.shrink(request.reply_bytes if request.reply_bytes > SMALL_REPLY_BYTES else 0)
            request.sum_timings()
            self._recorder.add_success(request.rows, monotonic() - request.arrived, *request.seconds.values())
        finally:
            self.admitted -= 1
            self.dequeue(request)

    def enqueue(self, request: Request) -> None:
        """Gives a request whose body has arrived a place in the queue, and sets its deadline."""
        self._queued[request] = None
        self._gauges.queued[self._index] += 1  # before the check, so that two processes can't take one place
        self._check_queue(sum(self._gauges.queued) - 1)
        request.queued_at = monotonic()
        request.limit_time(self._settings.timeout)

    def dequeue(self, request: Request) -> None:
        """Removes the request from the queue, once its first input has run or it has ended."""
        if request in self._queued:
            del self._queued[request]
            self._gauges.queued[self._index] -= 1

    def reserve(self, reservation: Reservation, size: int) -> None:
        """Takes bytes from the budget. A body is counted as it arrives, so Content-Length alone reserves nothing."""
        if not self.budget.take(reservation, size):
            self._shed("bytes", _NO_BYTES)

    def reserve_reply(self, request: Request, size: int) -> None:
        """Reserves `size` more bytes for building and sending the reply. Call it before allocating them."""
        before = request.reply_bytes
        request.reply_bytes = total = before + size
        if total <= SMALL_REPLY_BYTES:
            return
        if total > (limit := self._settings.max_reply_mb) * MEGABYTE:
            raise Refusal(
                413,
                f"the reply would take {total / MEGABYTE:,.1f} MB to make, over the limit of {limit:g} MB: "
                "ask for less in one request",
            )
        self.reserve(request.reservation, size if before > SMALL_REPLY_BYTES else total)

    def check_wait(self, seconds: float) -> None:
        """Refuses a new request if those ahead of it have already waited `seconds`, and that is half the timeout."""
        if seconds > self._settings.timeout / 2:
            self._shed("queue", "requests in its queue have waited for half the deadline")

    def check_new_sizes(self, waiting: int, seconds: float) -> None:
        """Refuses a request whose input size has no plan, if too many such wait already, or have waited too long."""
        if waiting >= self._settings.max_queue or seconds > self._settings.timeout / 2:
            self._shed("queue", "too many requests are waiting for their input sizes to be planned")

    def _check_queue(self, depth: float) -> None:
        if depth >= self._settings.max_queue:
            self._shed("queue", f"its queue of {self._settings.max_queue} requests is full")
        # A slow model's queue would otherwise stay so long that each request expired just as its turn came.
        for oldest in self._queued if depth > 0 else ():
            if not oldest.is_slow:
                self.check_wait(monotonic() - (oldest.queued_at or monotonic()))
                break

    def _count_failure(self, request: Request, error: BaseException) -> None:
        self._recorder.add_failure(monotonic() - request.arrived)
        if request.queued_at and isinstance(error, TimeoutError | asyncio.CancelledError):
            is_late = monotonic() > request.deadline - _CLOCK_SKEW_SECONDS
            self._recorder.cancelled["deadline" if is_late else "disconnect"][0] += 1

    def _shed(self, reason: str, why: str) -> NoReturn:
        self._recorder.shed[reason][0] += 1
        raise Overloaded(f"{self._model} is overloaded: {why}")


class Reservation:
    """The bytes that one request has taken from a budget."""

    budget: ByteBudget | None = None
    size = 0
    spare = 0
    """The part of `size` that came from the spare pool."""

    def shrink(self, size: int) -> None:
        """Gives back all but `size` bytes."""
        if self.budget and self.size > size:
            self.budget.give_back(self, self.size - size)

    def release(self) -> None:
        self.shrink(0)


class ByteBudget:
    """One model's share of `--max-inflight-mb`.

    A lone request always fits. Beyond the share is a small spare pool, of which each request gets only a part.
    So small requests still get in while large ones have used up the share.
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


class PixelBudget:
    """Bounds the pixels of the large images that all front ends are decoding or making. A caller waits for its turn.

    It serves callers in the order in which they came, or small images could keep a large one out for ever.
    """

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
                        await asyncio.sleep(0.002)  # another process cannot wake this one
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


class RefusalPacer:
    """Rate-limits the 503 replies of an overload. An isolated one is sent at once, and none waits long.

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
