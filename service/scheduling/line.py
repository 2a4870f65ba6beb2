"""A queue of jobs' pieces, and its threads, which the jobs share fairly."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable
from itertools import islice
from time import monotonic
from typing import Any

from convserve.service.scheduling.job import Job
from convserve.service.scheduling.workers import Workers

Piece = tuple[Job[Any], int | None, Any]
"""A job, the piece's index in it, and the piece. Without an index, it is the whole body."""


class Line(Workers[Piece]):
    """Threads that `do` the pieces of each job that `has_room`, at most `most_each` at a time. Thread-safe.

    Jobs take turns, a piece at a time, so a long one cannot keep a short one waiting. Every other turn goes to the
    oldest, or many long jobs would advance together and all miss their deadlines.
    """

    def __init__(
        self,
        count: int,
        most_each: int,
        has_room: Callable[[Job[Any]], bool],
        do: Callable[[Piece], object],
        on_fault: Callable[[str], object],
    ) -> None:
        self._most_each, self._has_room, self._do_piece = most_each, has_room, do
        self._changed = threading.Condition(threading.Lock())
        self._closed = False
        self._pieces: dict[Job[Any], deque[tuple[int | None, Any]]] = {}  # oldest first
        self._turns: dict[Job[Any], None] = {}  # the longest without a turn first
        self._under_way: Counter[Job[Any]] = Counter()
        self._orders = deque([self._pieces.keys(), self._turns.keys()])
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

    def longest_wait(self, like: Job[Any]) -> float:
        """The age of the second oldest job of its kind, or 0. The oldest may be old only because it is long."""
        with self._changed:
            alike = (job for job in self._pieces if job.inspects == like.inspects)
            return next((monotonic() - job.submitted for job in islice(alike, 1, 2)), 0)

    def _whose_turn(self) -> Job[Any] | None:
        ready = (job for job in self._orders[0] if self._under_way[job] < self._most_each)
        return next(filter(self._has_room, ready), None)

    def _wake(self) -> None:
        if self._whose_turn():
            self._changed.notify()

    def _stop(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _next(self, worker: int) -> Piece | None:
        with self._changed:
            while not (job := self._whose_turn()) and not self._closed:
                self._changed.wait()
            if self._closed or not job:
                return None
            self._orders.rotate()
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
