"""A queue of jobs' pieces, and its threads, which the jobs share fairly."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable
from itertools import cycle, islice
from time import monotonic
from typing import Any

from convserve.service.scheduling.job import Job
from convserve.service.scheduling.workers import Workers

Piece = tuple[Job[Any], int | None, Any]
"""A job, the piece's index in it, and the piece. Without an index, it is the whole body."""


class Line(Workers[Piece]):
    """Threads that `do` the pieces while `has_room`, with at most `most_each` of them on one job. Thread-safe.

    Jobs take turns, a piece at a time, so a long one cannot keep a short one waiting. Every other turn goes to the
    oldest, or many long jobs would advance together and all miss their deadlines.
    """

    def __init__(
        self,
        count: int,
        most_each: int,
        has_room: Callable[[], bool],
        do: Callable[[Piece], object],
        on_fault: Callable[[str], object],
    ) -> None:
        self._most_each, self._has_room, self._do_piece = most_each, has_room, do
        self._changed = threading.Condition(threading.Lock())
        self._closed = False
        self._pieces: dict[Job[Any], deque[tuple[int | None, Any]]] = {}  # oldest first
        self._turns: dict[Job[Any], None] = {}  # the longest without a turn first
        self._under_way: Counter[Job[Any]] = Counter()
        self._orders = cycle([self._pieces.keys(), self._turns.keys()])
        super().__init__("decode", count, on_fault)

    def add(self, job: Job[Any], pieces: Iterable[tuple[int | None, Any]]) -> None:
        with self._changed:
            if not job.settled:
                self._pieces.setdefault(job, deque()).extend(pieces)
                self._turns[job] = None
                self._wake()

    def remove(self, job: Job[Any]) -> None:
        with self._changed:
            self._pieces.pop(job, None)
            self._turns.pop(job, None)

    def wake(self) -> None:
        """Call it when `has_room` may have turned true."""
        with self._changed:
            self._wake()

    def longest_wait(self) -> float:
        """The age of the second oldest job, or 0. The oldest may be old only because it is long."""
        with self._changed:
            return next((monotonic() - job.submitted for job in islice(self._pieces, 1, 2)), 0)

    def _may_have_thread(self, job: Job[Any]) -> bool:
        return self._under_way[job] < self._most_each

    def _can_start(self) -> bool:
        return any(map(self._may_have_thread, self._pieces)) and self._has_room()

    def _wake(self) -> None:
        if self._can_start():
            self._changed.notify()

    def _stop(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _next(self, worker: int) -> Piece | None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._can_start())
            if self._closed:
                return None
            job = next(filter(self._may_have_thread, next(self._orders)))
            self._under_way[job] += 1
            index, piece = self._pieces[job].popleft()
            del self._turns[job]
            if self._pieces[job]:
                self._turns[job] = None
            else:
                del self._pieces[job]
            self._wake()
            return job, index, piece

    def _do(self, step: Piece) -> None:
        self._do_piece(step)
        with self._changed:
            self._under_way -= Counter([step[0]])  # which drops a job at zero
