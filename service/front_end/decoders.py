"""Has a front end's files read by decoder processes, so that no file can take more than its allowance."""

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

from convserve.models.images.decoding import ImageError, ImageTooLarge
from convserve.service.decoder import decoding
from convserve.service.decoder.decoding import (
    BYTES_A_PIXEL,
    FILE_COPIES,
    QUICK_SECONDS,
    Reader,
    base_memory,
)
from convserve.service.front_end.decoder_pool import (
    MOST_KEPT_BYTES,
    Lost,
    NoProcess,
    OverLimit,
    OverMemory,
    Sandbox,
    Stopped,
    Usage,
)
from convserve.service.front_end.telemetry.metrics import ENDED_CPU
from convserve.service.scheduling.job import Job
from convserve.service.scheduling.limits import PixelBudget
from convserve.service.settings import Settings
from convserve.service.shared.counters import SharedCounters
from convserve.service.shared.errors import Abandoned, Overloaded

Result = TypeVar("Result")
Step = TypeVar("Step")

_READER_BYTES = 16 << 20
_sandbox = Sandbox(decoding.warm_up)  # it starts nothing until it is used


class HostDecoder:
    """Thread-safe. Each method blocks, and gives up within milliseconds once its job is settled."""

    def __init__(self, settings: Settings, board: SharedCounters, index: int) -> None:
        self._settings = settings
        self._pixels = PixelBudget(settings.max_inflight_pixels, board, index)
        self._quick_seconds = min(QUICK_SECONDS, settings.max_decode_seconds)
        self._cpu_seconds, self._counting = board.pages[index].cells(ENDED_CPU), threading.Lock()

    def warm_up(self) -> None:
        _sandbox.warm_up()

    def check_headers(self, job: Job[Any], files: Sequence[tuple[str, bytes]], max_pixels: int) -> None:
        """Raises if a quick look at the labelled files rules one out. Each is judged in full when it is decoded."""
        limit = Usage(base_memory(sum(len(file) for _, file in files)), self._quick_seconds)
        with suppress(Stopped):
            self._call(job, partial(decoding.check_headers, files, max_pixels), limit)

    def try_quickly(self, job: Job[Any], reader: Reader[Result], file: bytes) -> Result | None:
        """The reader's result, or None if it is large or proves costly. It never waits for room."""
        work = partial(reader.decode_if_small, file, self._settings.max_inflight_pixels // 8)
        try:
            return self._call(job, work, Usage(base_memory(len(file)), self._quick_seconds))
        except Stopped:
            return None

    def decode(self, job: Job[Any], reader: Reader[Result], file: bytes) -> Result:
        """Decodes in room for the pixels that the file declares or, if that is too little, for twice as many."""
        memory, seconds = base_memory(len(file)), self._settings.max_decode_seconds
        # A long file's copies fill `memory`, and leave nothing for the reader or for what its process has kept.
        spare = max(FILE_COPIES * len(file) + MOST_KEPT_BYTES + _READER_BYTES - memory, 0) // BYTES_A_PIXEL

        def read(step: Callable[[bytes], Step], pixels: int) -> Step:
            room = pixels + spare
            with self._pixels.hold(room, lambda: not job.settled) if room else nullcontext():
                return self._call(job, partial(step, file), Usage(memory + BYTES_A_PIXEL * room, seconds))

        stage = "reading the file's header"
        try:
            pixels = read(reader.pixels, 0)
            stage = "decoding the file"
            with suppress(OverMemory):
                return read(reader.decode, pixels)
            return read(reader.decode, 2 * pixels)
        except OverLimit as error:
            raise ImageTooLarge(f"{stage} {error}, which is the limit") from None
        except Lost:
            raise Overloaded("the server has lost a decoder, perhaps for lack of memory") from None
        except Stopped as error:
            raise ImageError(f"{stage} {error}") from None

    def _call(self, job: Job[Any], function: Callable[[], Result], limit: Usage) -> Result:
        if job.settled:
            raise Abandoned
        try:
            return _sandbox.call(function, limit, lambda: not job.settled, self._count)
        except Stopped:
            if job.settled:
                raise Abandoned from None
            raise
        except NoProcess as error:
            raise Overloaded(f"the server cannot start a decoder: {error}") from None

    def _count(self, seconds: float) -> None:
        with self._counting:
            self._cpu_seconds[0] += seconds
