"""What a front end keeps track of for one request, over either protocol."""

import math
from operator import attrgetter
from time import monotonic
from typing import NamedTuple

from convserve.service.front_end.admission import Reservation

_SECONDS = attrgetter("seconds")
_SERVER_TIMING = b"decode;dur=%.3f, queue;dur=%.3f, inference;dur=%.3f"


class Span(NamedTuple):
    """A stretch of work, by `time.monotonic`."""

    start: float
    seconds: float
    batch_size: int = 0
    """For a run on an engine, the rows in its whole batch."""


class Request:
    """A request's deadline, its share of memory, and where its time went."""

    def __init__(self, declared_bytes: int = 0) -> None:
        self.declared_bytes = declared_bytes
        """The size that the client has announced for the body, if it has."""
        self.reservation = Reservation()
        """For its body and its reply. The protocol releases it once the reply has been sent."""
        self.reply_bytes = 0
        self.rows = 0
        """The photos and tensor rows that it has sent to the engines."""
        self.is_slow = False
        """Whether it needs a slow decoder, an explanation or inner layers. If so, its wait is no sign of overload."""
        self.deadline = math.inf
        self.arrived = monotonic()
        self.queued_at: float | None = None
        """When its body was complete."""
        self.decodes: list[Span] = []
        self.runs: list[Span] = []
        self.decode_seconds_before_run = 0.0

    def limit_time(self, seconds: float) -> None:
        """Sets the deadline to `seconds` after the end of the body, unless it is already earlier."""
        self.deadline = min(self.deadline, (self.queued_at or monotonic()) + seconds)

    def add_decode(self, start: float) -> None:
        """Records a span of parsing or decoding, from `start` until now."""
        self.decodes.append(Span(start, seconds := monotonic() - start))
        if not self.rows:
            self.decode_seconds_before_run += seconds

    def sum_timings(self) -> None:
        """Sets `seconds` and `server_timing`, once the request has its results."""
        decode, inference = sum(map(_SECONDS, self.decodes)), sum(map(_SECONDS, self.runs))
        waited = self.runs[0].start - self.queued_at if self.runs and self.queued_at else 0
        queue = max(waited - self.decode_seconds_before_run, 0.0)
        self.seconds = {"decode": decode, "queue": queue, "inference": inference}
        """The time spent in each stage. `queue` is all the waiting before the first run."""
        self.server_timing = _SERVER_TIMING % (1000 * decode, 1000 * queue, 1000 * inference)
