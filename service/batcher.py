"""One model's threads: decoders feed lanes, and a free lane runs whatever is waiting. There is no timer.

    event loop ─▶ to decode ─▶ decode threads ─▶ to run ─▶ lanes ─▶ event loop

Decoders hand their work straight to the lanes, and a lane wakes the loop once a batch. Decoders stay only a
batch a lane ahead, so a long queue holds files rather than pixels, and work that is dropped has cost nothing.
Every model has threads of its own, so the operating system shares the cores between busy models.
"""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

from convserve.engine.backend import Backend
from convserve.engine.errors import DeviceError
from convserve.service.job import Job

log = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class _Piece:
    job: Job[Any]
    index: int | None
    """None while `content` is still the whole body."""
    content: Any
    submitted: float
    decode_seconds: float = 0.0
    rows: int = 0


class Batcher:
    """Made and called on the event loop, where the three callbacks run too. Only `close` is for a thread."""

    def __init__(
        self,
        backend: Backend,
        decode_threads: int,
        on_batch: Callable[[int, float], None],
        on_timeout_set: Callable[[Job[Any]], None],
        on_fault: Callable[[str], None],
    ) -> None:
        self._max_rows = backend.max_batch_size
        self._lookahead = backend.max_batch_size * backend.lanes
        self._on_batch, self._on_timeout_set, self._on_fault = on_batch, on_timeout_set, on_fault
        self._on_loop = asyncio.get_running_loop().call_soon_threadsafe

        self._lock = threading.Lock()
        self._can_decode, self._can_run = threading.Condition(self._lock), threading.Condition(self._lock)
        self._to_decode: deque[_Piece] = deque()
        self._to_run: deque[_Piece] = deque()
        self._waiting: dict[Job[Any], float] = {}  # since when, oldest first
        self._closed = False

        self._busy_since: dict[int, float] = {}
        self._threads = [
            threading.Thread(target=self._work, args=(step,), name=name, daemon=True)
            for name, step in [("decode", self._decode_next)] * decode_threads
            + [("lane", self._run_next)] * backend.lanes
        ]
        for thread in self._threads:
            thread.start()

    @property
    def depth(self) -> int:
        """The jobs of which nothing has run yet."""
        return len(self._waiting)

    def longest_wait_seconds(self) -> float:
        with self._lock:
            now = monotonic()
            return now - next(iter(self._waiting.values()), now)

    def longest_step_seconds(self) -> float:
        """How long the thread that has been at one batch or image the longest has been at it."""
        now = monotonic()
        return now - min(self._busy_since.copy().values(), default=now)

    def submit(self, job: Job[Any], body: bytes) -> None:
        with self._lock:
            now = self._waiting[job] = monotonic()
            self._to_decode.append(_Piece(job, None, body, now))
            self._can_decode.notify()

    def withdraw(self, job: Job[Any]) -> None:
        """Drops whatever has not started of a job that is settled."""
        with self._lock:
            self._waiting.pop(job, None)
            self._to_decode = deque(piece for piece in self._to_decode if piece.job is not job)
            self._to_run = deque(piece for piece in self._to_run if piece.job is not job)
            self._wake_decoders()

    def close(self) -> None:
        """Returns when the threads have finished what they were in the middle of."""
        with self._lock:
            self._closed = True
            self._can_decode.notify_all()
            self._can_run.notify_all()
        for thread in self._threads:
            thread.join()

    def _work(self, step: Callable[[], None]) -> None:
        try:
            while not self._closed:
                step()
                self._busy_since.pop(threading.get_ident(), None)
        except DeviceError as error:
            self._on_loop(self._on_fault, str(error))
        except BaseException as error:
            log.exception("a %s thread has died", threading.current_thread().name)
            self._on_loop(self._on_fault, f"a worker thread has died of {type(error).__name__}")

    def _begin_step(self) -> float:
        now = self._busy_since[threading.get_ident()] = monotonic()
        return now

    def _wake_decoders(self) -> None:
        self._can_decode.notify(min(len(self._to_decode), self._lookahead - len(self._to_run)))

    def _decode_next(self) -> None:
        with self._lock:
            while not (self._to_decode and len(self._to_run) < self._lookahead):
                if self._closed:
                    return
                self._can_decode.wait()
            piece = self._to_decode.popleft()
        job, started = piece.job, self._begin_step()
        try:
            if piece.index is None:
                self._split(piece)
            piece.content = job.prepare(piece.content)
        except DeviceError:
            raise
        except Exception as error:
            self._on_loop(job.settle, error)
            return
        piece.rows = job.rows_in(piece.content)
        piece.decode_seconds = monotonic() - started
        with self._lock:
            if not job.settled.is_set():
                self._to_run.append(piece)
                self._can_run.notify()

    def _split(self, piece: _Piece) -> None:
        """Turns a body into its first piece. The others go to the front, for any free decoder."""
        job, timeout = piece.job, piece.job.timeout
        contents = job.split(piece.content)
        job.pieces, piece.index, piece.content = len(contents), 0, contents[0]
        if job.timeout != timeout:
            self._on_loop(self._on_timeout_set, job)
        others = [_Piece(job, index, contents[index], piece.submitted) for index in range(1, len(contents))]
        with self._lock:
            if others and not job.settled.is_set():
                self._to_decode.extendleft(reversed(others))
                self._wake_decoders()

    def _run_next(self) -> None:
        with self._lock:
            while not self._to_run:
                if self._closed:
                    return
                self._can_run.wait()
            batch = self._take_batch()
            if self._to_run:
                self._can_run.notify()
            self._wake_decoders()
        self._run(batch)

    def _take_batch(self) -> list[_Piece]:
        """The oldest piece, and every later one of its kind that fits."""
        first = self._to_run.popleft()
        batch, room = [first], self._max_rows - first.rows if first.job.batches else 0
        for _ in range(len(self._to_run)):
            piece = self._to_run.popleft()
            if type(piece.job) is type(first.job) and piece.rows <= room:
                batch.append(piece)
                room -= piece.rows
            else:
                self._to_run.append(piece)
        for piece in batch:
            self._waiting.pop(piece.job, None)
        return batch

    def _run(self, batch: list[_Piece]) -> None:
        first, started = batch[0].job, self._begin_step()
        try:
            results = first.run([piece.job for piece in batch], [piece.content for piece in batch])
        except DeviceError:
            raise
        except Exception as error:
            if len(batch) == 1:
                self._on_loop(first.settle, error)
                return
        else:
            self._on_loop(self._deliver, batch, results, started, monotonic() - started)
            return
        for piece in batch:  # one at a time, so that whichever is at fault fails alone
            self._run([piece])

    def _deliver(self, batch: list[_Piece], results: Sequence[Any], started: float, seconds: float) -> None:
        self._on_batch(sum(piece.rows for piece in batch), seconds)
        for job in {piece.job for piece in batch}:
            job.inference_seconds += seconds
        for piece, result in zip(batch, results, strict=True):
            job = piece.job
            if not job.results:
                job.queue_seconds = started - piece.submitted - piece.decode_seconds
            job.decode_seconds += piece.decode_seconds
            job.rows += piece.rows
            job.results[piece.index or 0] = result
            if len(job.results) == job.pieces:
                job.settle()
