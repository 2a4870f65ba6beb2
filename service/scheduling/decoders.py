"""Turns one model's admitted jobs into payloads for the engines, and pauses while those have enough to do.

So a long queue holds files rather than pixels, and work that is dropped has cost nothing. Every piece begins in the
quick line. One that proves costly moves to the slow line, which has threads of its own and so holds up no cheap piece.
"""

import threading
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from convserve.service.front_end.engine_client import Outbox, Sent
from convserve.service.front_end.slots import SLOT_BYTES
from convserve.service.scheduling.job import Again, Finished, Job
from convserve.service.scheduling.line import Line, Piece
from convserve.service.shared.messages import Answer, Payload
from convserve.service.shared.model_info import ModelInfo

MAX_OUTPUT_BYTES = 64 << 20
"""Decoding also pauses while so many bytes of outputs may come from the engines, or wait to be made into results."""


class Decoders:
    """`count` threads in each line prepare jobs' pieces. `cards` has the model on each engine, where it is `number`.

    `check_wait` is given a line's `longest_wait` before a job adds much work to it, and raises to refuse the job.
    """

    def __init__(
        self,
        count: int,
        number: int,
        cards: Sequence[ModelInfo],
        outbox: Outbox,
        deliver: Callable[[list[Sent], Answer], object],
        check_wait: Callable[[float], object],
        on_fault: Callable[[str], object],
    ) -> None:
        self._number, self._cards, self._outbox = number, cards, outbox
        self._deliver, self._check_wait = deliver, check_wait
        self._counting = threading.Lock()
        self.unanswered = self._unanswered_bytes = self._unanswered_inspections = 0
        self._output_bytes = 0
        # A batch running in every lane, and one waiting for it.
        self._enough = 2 * sum(card.max_batch_size * card.lanes for card in cards)
        self._quick = Line(count, count, self._has_room, self._do, on_fault)
        # Slow turns are long, so one thread is kept from each job, for the next that comes.
        self._slow = Line(count, max(count - 1, 1), self._has_room, self._do, on_fault)
        self._lines = self._quick, self._slow

    def submit(self, job: Job[Any], body: object) -> None:
        """Call it from the event loop."""
        if self._has_room(job):
            engine = self._outbox.least_busy()
            if payload := job.prepare_at_once(body, self._cards[engine]):
                job.piece_seconds[0] = monotonic() - job.submitted
                self._send(job, 0, engine, payload)
                return
        self._quick.add(job, [(None, body)])

    def submit_again(self, job: Job[Any], index: int, piece: object) -> None:
        self._quick.add(job, [(index, piece)])

    def withdraw(self, job: Job[Any]) -> None:
        """Drops whatever has not started of a settled job, here and in the engines."""
        for line in self._lines:
            line.remove(job)
        self._outbox.withdraw(self._number, job)

    def note_answered(self, pieces: list[Sent], waiting_bytes: int) -> None:
        """`waiting_bytes` of the pieces' outputs now wait for a thread. They count until `note_finished`."""
        inspections = sum([sent.job.inspects for sent in pieces])
        with self._counting:
            self._unanswered_inspections -= inspections
            self.unanswered -= len(pieces) - inspections
            self._unanswered_bytes -= sum([sent.size for sent in pieces if not sent.job.inspects])
            self._output_bytes += waiting_bytes - sum([sent.job.max_output_bytes for sent in pieces])
        for line in self._lines:
            line.wake()

    def note_finished(self, output_bytes: int) -> None:
        with self._counting:
            was_paused = self._output_bytes >= MAX_OUTPUT_BYTES
            self._output_bytes -= output_bytes
        if was_paused:
            for line in self._lines:
                line.wake()

    def close(self) -> None:
        """Blocks until the threads have finished the steps under way."""
        for line in self._lines:
            line.close()

    def _has_room(self, job: Job[Any]) -> bool:
        if self._output_bytes >= MAX_OUTPUT_BYTES:
            return False
        if job.inspects:  # one running in every engine, and one waiting for it
            return self._unanswered_inspections < 2 * len(self._cards)
        return self.unanswered < self._enough and self._unanswered_bytes < SLOT_BYTES

    def _do(self, step: Piece) -> None:
        (job, index, piece), started = step, monotonic()
        try:
            if index is None:
                index, piece = 0, self._split(job, piece)
            engine = self._outbox.least_busy()
            payload = job.prepare(piece, self._cards[engine])
            if isinstance(payload, Again) and not job.slow:
                self._check_wait(self._slow.longest_wait(job))
        except Exception as error:
            job.loop.call_soon_threadsafe(job.settle, error)
            return
        job.piece_seconds[index] += monotonic() - started
        job.decoding.append((started, monotonic()))
        if isinstance(payload, Again):
            job.slow = True
            self._slow.add(job, [(index, payload.piece)])
        elif isinstance(payload, Finished):
            job.loop.call_soon_threadsafe(job.add_result, index, 0, payload.result, monotonic())
        elif not job.settled:
            if all(card.intake == self._cards[engine].intake for card in self._cards):
                engine = self._outbox.least_busy()  # decoding takes long enough for that to have changed
            self._send(job, index, engine, payload)

    def _split(self, job: Job[Any], body: object) -> object:
        """Returns a body's first piece. The others join the line, for any free thread."""
        first, *others = job.split(body)
        if others:
            self._check_wait(self._quick.longest_wait(job))
            job.piece_seconds += [0.0] * len(others)
            self._quick.add(job, enumerate(others, 1))
        return first

    def _send(self, job: Job[Any], index: int, engine: int, payload: Payload) -> None:
        size = sum([memoryview(part).nbytes for part in payload.parts])
        with self._counting:
            self._output_bytes += job.max_output_bytes
            if job.inspects:
                self._unanswered_inspections += 1
            else:
                self.unanswered += 1
                self._unanswered_bytes += size
        sent = Sent(job, index, engine, payload.rows, size, payload.context, self._deliver)
        self._outbox.send(self._number, sent, payload)
