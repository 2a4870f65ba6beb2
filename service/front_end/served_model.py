"""A loaded model with its queue, as every protocol in a front end uses it.

    event loop ─ Job ─▶ Decoders ─ Payload ─▶ Outbox ═▶ Inbox ─ Item ─▶ Batcher ═ Answer ═▶ event loop
    └──────────────────── front end ───────────────┘    └────── engine ───────┘

Every model has threads of its own on both sides, so the operating system shares the cores between busy models.
"""

import asyncio
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic
from typing import Any, NoReturn, Self

from convserve.engine.errors import ModelError
from convserve.service.front_end.admission import ByteBudget, Reservation
from convserve.service.front_end.decoders import HostDecoder
from convserve.service.front_end.engine_client import Outbox, Sent
from convserve.service.scheduling.decoders import Decoders
from convserve.service.scheduling.job import Again, Job, Result
from convserve.service.settings import MEGABYTE, Settings
from convserve.service.shared.counters import SharedCounters
from convserve.service.shared.errors import (
    Abandoned,
    DeadlinePassed,
    Overloaded,
    ReplyTooLarge,
    RunFailed,
    Unavailable,
)
from convserve.service.shared.messages import Answer, Tensors, split_rows, total_bytes, unpack
from convserve.service.shared.model_info import ModelInfo
from convserve.service.shared.statistics import Counts, Recorder, Statistics

SMALL_REPLY_BYTES = 2**15
"""A reply of up to this size takes no room: the limit on connections bounds how many there are."""
_NO_ROOM = "its share of the bytes in flight is used up"
_STALLED = "requests in its queue have waited for half the deadline"
_CANCELLATIONS = {Abandoned: "disconnect", DeadlinePassed: "deadline"}


@dataclass(frozen=True)
class Loaded:
    """One load of a model, on every engine."""

    number: int
    """No other load has it."""
    column: int
    """Where the levels of its name are on the board."""
    cards: Sequence[ModelInfo]
    counts_before: Counts


@dataclass(frozen=True)
class Front:
    """What the models in one front end share."""

    index: int
    settings: Settings
    board: SharedCounters
    outbox: Outbox
    host: HostDecoder
    serving: Mapping[str, "ServedModel"]
    decode_threads: int
    on_fault: Callable[[str], object]


class ServedModel:
    """Not thread-safe: call it only from the event loop, except for `close`.

    Use it in a `with` block: a reload or unload closes the model only after the last such block.
    """

    def __init__(self, loaded: Loaded, front: Front) -> None:
        self.model = replace(loaded.cards[0], device=",".join(card.device for card in loaded.cards))
        self.loaded, self.settings, self.host = loaded, front.settings.of(self.model.name), front.host
        self._front, self._index = front, front.index
        self._levels = front.board.model(loaded.column)
        self._recorder = Recorder(front.board.pages[front.index], self.model.name)
        self._all_bytes = self.settings.max_inflight_mb * MEGABYTE
        self._least_share = self.settings.max_body_bytes
        self.room = ByteBudget(self._levels, front.index, self._share)
        self._counting = threading.Lock()
        self.users = 0
        self._jobs: set[Job[Any]] = set()
        self._waiting: dict[Job[Any], None] = {}  # those whose first piece is unanswered, oldest first
        self._stalled = False
        self._fault: str | None = None
        self._loop = asyncio.get_running_loop()
        on_loop: Callable[..., object] = self._loop.call_soon_threadsafe
        fail = partial(on_loop, front.on_fault)
        self.decoders = Decoders(
            front.decode_threads,
            loaded.number,
            loaded.cards,
            front.outbox,
            self._deliver,
            self._check_wait,
            fail,
        )

    def __enter__(self) -> Self:
        self.users += 1
        return self

    def __exit__(self, *exception: object) -> None:
        self.users -= 1

    def statistics(self) -> Statistics:
        return Statistics(self._front.board.counts(), self.model.name, self.loaded.counts_before)

    def account(self, job: Job[Any], answered: bool) -> None:
        """Counts a request and releases its body. Call it once, however the request ends.

        An answered job keeps the room for its reply: call `job.hold.release` once that is sent, or never will be.
        """
        if answered and job.reply_bytes > SMALL_REPLY_BYTES:
            job.hold.shrink(job.reply_bytes)
        else:
            job.hold.release()
        if answered:
            self._recorder.add_success(job.rows, monotonic() - job.arrived, *job.seconds.values())
        else:
            self._recorder.add_failure(monotonic() - job.arrived)

    def hold(self, job: Job[Any], size: int) -> None:
        """Counts a body's bytes as they arrive, so a client that only promises a large one takes no room."""
        self.take(job.hold, size)

    def take(self, hold: Reservation, size: int) -> None:
        """Adds to a hold, or raises if there is no room. Thread-safe."""
        if not self.room.take(hold, size):
            self._shed("bytes", _NO_ROOM)

    def admit(self, size: int = 0) -> None:
        """Raises unless a request of `size` more bytes may queue now. Called early, it spares an upload."""
        if size and not self.room.could_take(size):
            self._shed("bytes", _NO_ROOM)
        self._check_queue(sum(self._levels.queued))

    async def complete(self, job: Job[Result], body: object) -> list[Result]:
        """The result of each of the job's pieces. If its client leaves, settle the job as `Abandoned`."""
        job.count_reply = self._count_reply
        self._jobs.add(job)
        self._waiting[job] = None
        self._levels.queued[self._index] += 1  # before the check, so that no two processes take one place
        try:
            job.submitted = monotonic()
            self._check_queue(sum(self._levels.queued) - 1)
            job.limit_time(self.settings.timeout)
            self.decoders.submit(job, body)
            await job.done
            if job.error:
                self.decoders.withdraw(job)
                if reason := _CANCELLATIONS.get(type(job.error)):
                    self._recorder.cancelled[reason][0] += 1
                raise RunFailed(str(job.error)) if isinstance(job.error, ModelError) else job.error
            return [job.results[index] for index in range(len(job.results))]
        finally:
            job.settle()
            self._jobs.remove(job)
            self._dequeue(job)
            job.error = None  # its traceback leads back here: a cycle that would keep the body in memory

    def note_waits(self) -> None:
        """Shares the age of this queue with the other front ends, and learns theirs. Call it often."""
        oldest = self._levels.oldest
        oldest[self._index] = self._waiting_since()
        self._stalled = any(0 < since < monotonic() - self.settings.timeout / 2 for since in oldest)

    def watch_deadlines(self) -> None:
        """Call it several times a second."""
        if not self.room.closing_since and self._front.serving.get(self.model.name) is not self:
            self.room.closing_since = monotonic()
        for job in self._jobs:
            job.watch_deadline()

    def fail_all(self, reason: str) -> None:
        self._fault = reason
        for job in self._jobs:
            job.settle(Unavailable(reason))

    def close(self) -> None:
        """Blocks until the threads end, so call it off the event loop."""
        self._levels.oldest[self._index] = 0
        self.decoders.close()

    def _check_queue(self, depth: float) -> None:
        if self._fault:
            raise Unavailable(self._fault)
        if depth >= self.settings.max_queue:
            self._shed("queue", f"its queue of {self.settings.max_queue} requests is full")
        if depth > 0:
            # A slow model's queue would otherwise stay so long that every request expired just as its turn came.
            if self._stalled:
                self._shed("queue", _STALLED)
            if since := self._waiting_since():
                self._check_wait(monotonic() - since)

    def _check_wait(self, seconds: float) -> None:
        """Raises if a wait so long means that new work would miss its deadline. Thread-safe."""
        if seconds > self.settings.timeout / 2:
            self._shed("queue", _STALLED)

    def _waiting_since(self) -> float:
        """When the oldest waiting job was submitted, or 0. A slow one or an inspection holds up only its like."""
        return next((job.submitted for job in self._waiting if not (job.slow or job.inspects)), 0)

    def _share(self) -> float:
        """Models get equal shares of the bytes in flight, so that a busy one cannot shut out another."""
        return max(self._all_bytes // (len(self._front.serving) or 1), self._least_share)

    def _count_reply(self, job: Job[Any], size: int) -> None:
        with self._counting:
            before = job.reply_bytes
            job.reply_bytes = total = before + size
        if total <= SMALL_REPLY_BYTES:
            return
        if total > (limit := self.settings.max_reply_mb) * MEGABYTE:
            raise ReplyTooLarge(
                f"the reply would take {total / MEGABYTE:,.1f} MB to make, over the limit of {limit:g} MB: "
                "ask for less in one request"
            )
        self.take(job.hold, size if before > SMALL_REPLY_BYTES else total)

    def _shed(self, reason: str, why: str) -> NoReturn:
        self._recorder.shed[reason][0] += 1
        raise Overloaded(f"{self.model.name} is overloaded: {why}")

    def _dequeue(self, job: Job[Any]) -> None:
        if job in self._waiting:
            del self._waiting[job]
            self._levels.queued[self._index] -= 1

    def _deliver(self, pieces: list[Sent], answer: Answer) -> None:
        content, slow = answer.content, False
        if isinstance(content, list):
            content = unpack(content)
            slow = pieces[0].job.finishes_slowly(self.model, content)
        self.decoders.note_answered(pieces, total_bytes(content) if slow else 0)
        if content is None:
            return
        for job in {sent.job for sent in pieces}:
            job.seconds["inference"] += answer.seconds
            job.runs.append((answer.started, answer.seconds, answer.rows))
        for sent in pieces:
            if sent.index == sent.job.first:
                self._dequeue(sent.job)
        if slow:
            for sent, rows in _apart(pieces, content):
                finishing = self._loop.run_in_executor(None, self._finish, [sent], rows)
                done = partial(self._finished_aside, sent, total_bytes(rows), answer.started)
                finishing.add_done_callback(done)
            return
        for sent, result in zip(pieces, self._finish(pieces, content), strict=True):
            self._add_result(sent, answer.started, result)

    def _finish(self, pieces: list[Sent], content: Any) -> Sequence[object]:
        """Each piece's result. Any thread may call it."""
        if isinstance(content, Exception) or all(sent.job.settled for sent in pieces):
            return [content] * len(pieces)
        try:
            card = self.loaded.cards[pieces[0].engine]
            return pieces[0].job.finish(card, content, [(sent.rows, sent.context) for sent in pieces])
        except Exception as error:
            if len(pieces) == 1:
                return [error]
            return [
                self._finish([sent], rows)[0] for sent, rows in _apart(pieces, content)
            ]  # so it fails alone

    def _finished_aside(
        self, sent: Sent, output_bytes: int, started: float, results: asyncio.Future[Sequence[object]]
    ) -> None:
        self.decoders.note_finished(output_bytes)
        (result,) = results.result()
        if self.model.task.postprocess_is_slow and not sent.job.settled:
            try:
                sent.job.expect_reply(self.model.task.extra_result_bytes(result))
            except (ReplyTooLarge, Overloaded) as error:
                result = error
        self._add_result(sent, started, result)

    def _add_result(self, sent: Sent, started: float, result: object) -> None:
        if sent.job.settled:
            return
        if isinstance(result, Again):
            self.decoders.submit_again(sent.job, sent.index, result.piece)
        else:
            sent.job.add_result(sent.index, sent.rows, result, started)


def _apart(pieces: list[Sent], outputs: Tensors) -> Iterator[tuple[Sent, Tensors]]:
    return zip(pieces, split_rows(outputs, (sent.rows for sent in pieces)), strict=True)
