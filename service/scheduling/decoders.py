"""Turns one model's admitted jobs into payloads for the engines, and pauses while those have enough to do.

So a long queue holds files rather than pixels, and work that is dropped has cost nothing.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from convserve.engine.errors import DeviceError
from convserve.service.ipc.slots import SLOT_BYTES
from convserve.service.scheduling.card import Card
from convserve.service.scheduling.job import Job
from convserve.service.scheduling.outbox import Outbox, Sent
from convserve.service.scheduling.work import Answer, Payload
from convserve.service.scheduling.workers import Workers

_Piece = tuple[Job[Any], int | None, Any]
"""A job, the piece's index in it, and the piece. Without an index, it is the whole body."""


class Decoders(Workers[_Piece]):
    """Threads that prepare jobs' pieces, oldest first. `cards` has the model on each engine, where it is `number`."""

    def __init__(
        self,
        count: int,
        number: int,
        cards: Sequence[Card],
        outbox: Outbox,
        deliver: Callable[[list[Sent], Answer], object],
        on_fault: Callable[[str], object],
    ) -> None:
        self._number, self._cards, self._outbox, self._deliver = number, cards, outbox, deliver
        self._changed = threading.Condition(threading.Lock())
        self._closed = False
        self._queue: deque[_Piece] = deque()
        self.unanswered = self._unanswered_bytes = 0
        # A batch running in every lane, and one waiting for it.
        self._enough = 2 * sum(card.max_batch_size * card.lanes for card in cards)
        super().__init__("decode", count, on_fault)

    def submit(self, job: Job[Any], body: object) -> None:
        """Call it from the event loop."""
        if self._has_room():
            engine = self._outbox.least_busy()
            if payload := job.prepare_at_once(body, self._cards[engine]):
                job.piece_seconds[0] = monotonic() - job.submitted
                self._send(job, 0, engine, payload)
                return
        with self._changed:
            self._queue.append((job, None, body))
            self._wake()

    def submit_again(self, job: Job[Any], index: int, piece: object) -> None:
        with self._changed:
            self._queue.appendleft((job, index, piece))
            self._wake()

    def withdraw(self, job: Job[Any]) -> None:
        """Drops whatever has not started of a settled job, here and in the engines."""
        with self._changed:
            self._queue = deque(piece for piece in self._queue if piece[0] is not job)
        self._outbox.withdraw(self._number, job)

    def note_answered(self, pieces: list[Sent]) -> None:
        with self._changed:
            self.unanswered -= len(pieces)
            self._unanswered_bytes -= sum([sent.size for sent in pieces])
            self._wake()

    def _has_room(self) -> bool:
        return self.unanswered < self._enough and self._unanswered_bytes < SLOT_BYTES

    def _wake(self) -> None:
        if self._queue and self._has_room():
            self._changed.notify()

    def _stop(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _next(self) -> _Piece | None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or (self._queue and self._has_room()))
            if self._closed:
                return None
            piece = self._queue.popleft()
            self._wake()
            return piece

    def _do(self, step: _Piece) -> None:
        (job, index, piece), started = step, self._begin_step()
        try:
            if index is None:
                index, piece = 0, self._split(job, piece)
            engine = self._outbox.least_busy()
            payload = job.prepare(piece, self._cards[engine])
        except DeviceError:
            raise
        except Exception as error:
            job.loop.call_soon_threadsafe(job.settle, error)
            return
        job.piece_seconds[index] += monotonic() - started
        job.decoding.append((started, monotonic()))
        if not job.settled:
            if all(card.intake == self._cards[engine].intake for card in self._cards):
                engine = self._outbox.least_busy()  # decoding takes long enough for that to have changed
            self._send(job, index, engine, payload)

    def _split(self, job: Job[Any], body: object) -> object:
        """Returns a body's first piece. The others go to the front of the queue, for any free decoder."""
        pieces = job.split(body)
        job.piece_seconds = [0.0] * len(pieces)
        with self._changed:
            if not job.settled:
                self._queue.extendleft((job, index, pieces[index]) for index in range(len(pieces) - 1, 0, -1))
                self._wake()
        return pieces[0]

    def _send(self, job: Job[Any], index: int, engine: int, payload: Payload) -> None:
        size = sum([memoryview(part).nbytes for part in payload.parts])
        with self._changed:
            self.unanswered += 1
            self._unanswered_bytes += size
        sent = Sent(job, index, engine, payload.rows, size, payload.context, self._deliver)
        self._outbox.send(self._number, sent, payload)
