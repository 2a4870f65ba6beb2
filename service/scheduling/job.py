"""One request's work in a front end."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, ClassVar, Generic, TypeVar

from convserve.service.front_end.admission import Reservation
from convserve.service.shared.errors import DeadlinePassed
from convserve.service.shared.messages import Payload, Tensors
from convserve.service.shared.model_info import ModelInfo

Result = TypeVar("Result")


class Job(ABC, Generic[Result]):
    """Decoder threads `split` a body into pieces and `prepare` each, which then runs as one item.

    The rest is not thread-safe: call it only from the job's event loop, `loop`.
    """

    inspects: ClassVar[bool] = False
    """Whether its items are of a kind in `INSPECTIONS`. It may wait for a build, and must hold up no other job."""
    max_output_bytes = 0
    """The most that each piece's outputs may take, where they are not counted with the reply."""
    count_reply: Callable[["Job[Any]", int], None]
    """Set when the job is admitted."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.arrived = self.submitted = monotonic()
        self.deadline = self._limit = math.inf
        self.piece_seconds = [0.0]
        """How long each piece took to decode."""
        self.seconds = {"decode": 0.0, "queue": 0.0, "inference": 0.0}
        self.decoding: list[tuple[float, float]] = []
        """When a decoder began and ended each piece. Empty for a body that was prepared at once."""
        self.runs: list[tuple[float, float, int]] = []
        """The start, seconds and rows of each batch that the job took part in."""
        self.rows = self.reply_bytes = 0
        self.hold = Reservation()
        """The room that its body and its reply take."""
        self.first: int | None = None
        """The piece that was sent first. The job counts as queued until that runs."""
        self.results: dict[int, Result] = {}
        """By the piece's index."""
        self.slow = False
        """Whether a piece has gone to the slow line."""
        self.settled = False
        self.done: asyncio.Future[None] = self.loop.create_future()
        self.error: Exception | None = None
        self._timer: asyncio.TimerHandle | None = None

    @abstractmethod
    def split(self, body: Any) -> Sequence[Any]:
        """Makes every check that is cheap, so that a bad request is refused before the work is done."""

    @abstractmethod
    def prepare(self, piece: Any, model: ModelInfo) -> "Payload | Again | Finished":
        """The piece, as that device takes it; or `Again` for a costly one, which then waits in the slow line."""

    def prepare_at_once(self, body: Any, model: ModelInfo) -> Payload | None:
        """The whole body's payload, if making it costs less than the hop to a decoder thread would."""
        return None

    @staticmethod
    @abstractmethod
    def finish(model: ModelInfo, content: Any, pieces: Sequence[tuple[int, Any]]) -> Sequence[Any]:
        """From a run's outputs, each piece's result, an exception or `Again`. A piece is its rows and context."""

    @staticmethod
    def finishes_slowly(model: ModelInfo, outputs: Tensors) -> bool:
        """Whether each piece's `finish` is worth the hop to a thread."""
        return False

    def expect_reply(self, size: int) -> None:
        """Adds `size` to the bytes that the reply will take to make and send. Raises if they are too many.

        Call it from `split` or `prepare`, as soon as the size is known and before the work is done. Thread-safe.
        """
        self.count_reply(self, size)

    def limit_time(self, seconds: float) -> None:
        """Fails the job so long after its submission (until then, its arrival), unless it has an earlier deadline."""
        if self.submitted + seconds < self.deadline and not self.settled:
            if self._timer:
                self._timer.cancel()
            self.deadline, self._limit, self._timer = self.submitted + seconds, seconds, None
            self.watch_deadline()

    def watch_deadline(self) -> None:
        """Sets a timer once the deadline is near, which spares most jobs one. Call it several times a second."""
        if (left := self.deadline - monotonic()) < 1 and not self._timer:
            error = DeadlinePassed(f"the request's deadline of {self._limit:g} s has passed")
            self._timer = self.loop.call_later(left, self.settle, error)

    def add_result(self, index: int, rows: int, result: Result | Exception, started: float) -> None:
        if isinstance(result, Exception):
            self.settle(result)
            return
        if not self.results:
            self.seconds["queue"] = started - self.submitted - self.piece_seconds[index]
        self.seconds["decode"] += self.piece_seconds[index]
        self.rows += rows
        self.results[index] = result
        if len(self.results) == len(self.piece_seconds):
            self.settle()

    def settle(self, error: Exception | None = None) -> None:
        """Ends the job, with its results or an error. Only the first call counts."""
        if not self.settled:
            self.settled, self.error = True, error
            if not self.done.cancelled():
                self.done.set_result(None)
            if self._timer:
                self._timer.cancel()


class Finished:
    """In place of a payload: the piece needs no engine, and this is its result."""

    def __init__(self, result: Any) -> None:
        self.result = result


class Again:
    """In place of a payload or a result: `piece` must be prepared and run instead."""

    def __init__(self, piece: object) -> None:
        self.piece = piece
