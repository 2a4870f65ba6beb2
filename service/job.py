"""One request's work, as the batcher sees it."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, Self, TypeVar

from convserve.models.model import Model

Result = TypeVar("Result")


class Job(ABC, Generic[Result]):
    """A body is `split` into pieces; each is `prepare`d, then `run` with others of its kind from any request.

    The first two happen on decode threads and the third on a lane. The rest belongs to the event loop.
    """

    batches: ClassVar[bool] = True
    """Whether pieces may share a run."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.results: dict[int, Result] = {}
        """By the piece's index."""
        self.pieces = 0
        self.rows = 0
        self.timeout = math.inf
        """In seconds. `split` may set it, if the body asks for a shorter one than the server's."""
        self.decode_seconds = self.queue_seconds = self.inference_seconds = 0.0
        self.settled = asyncio.Event()
        self.error: Exception | None = None

    @abstractmethod
    def split(self, body: bytes) -> Sequence[Any]:
        """Makes every check that is cheap, so that a bad request is refused before the work is done."""

    def prepare(self, piece: Any) -> Any:
        return piece

    def rows_in(self, prepared: Any) -> int:
        """How much of a batch it takes up."""
        return 1

    @abstractmethod
    def run(self, jobs: Sequence[Self], prepared: Sequence[Any]) -> Sequence[Result]:
        """One batch, of which this job's piece is the first. Returns a result for each piece."""

    def ordered_results(self) -> list[Result]:
        return [self.results[index] for index in range(self.pieces)]

    def settle(self, error: Exception | None = None) -> None:
        """The first call decides how the request ends."""
        if not self.settled.is_set():
            self.error = error
            self.settled.set()
