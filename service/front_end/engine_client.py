"""A front end's end of its links to the engines: sends payloads, and keeps their slots until they are answered."""

import itertools
import socket
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from convserve.service.front_end.slots import Slots
from convserve.service.scheduling.job import Job
from convserve.service.shared.channel import Channel
from convserve.service.shared.counters import SharedCounters
from convserve.service.shared.messages import Answer, Payload


@dataclass(eq=False, slots=True)
class Sent:
    """Piece `index` of a job, while an engine has it."""

    job: Job[Any]
    index: int
    engine: int
    rows: int
    size: int
    context: Any
    deliver: Callable[[list["Sent"], Answer], object]
    start: int | None = None
    """Its slot."""


class Outbox:
    """Thread-safe. Answers are delivered on the event loop."""

    def __init__(self, index: int, board: SharedCounters, ends: Sequence[socket.socket]) -> None:
        self._index, self._rows_sent = index, board.rows_sent
        self._slots = Slots(board.slots[index])
        self._links = [Channel(end) for end in ends]
        self._lock = threading.Lock()
        self._numbers, self._turns = itertools.count(), itertools.count(index)
        self._sent: dict[int, Sent] = {}

    async def listen(self) -> None:
        for link in self._links:
            await link.listen(self._answered, lambda: None)  # the supervisor reports an engine's death

    def open_slots(self) -> None:
        with self._lock:
            self._slots.open()

    def least_busy(self) -> int:
        """The engine with the fewest rows to answer, from all front ends. Equals take turns."""
        count = len(self._links)
        if count == 1:
            return 0
        turn = next(self._turns)
        return min(range(count), key=lambda engine: (sum(self._rows_sent[engine]), (engine + turn) % count))

    def send(self, model: int, sent: Sent, payload: Payload) -> None:
        """Sends a payload through a slot or, if there is no room for it, through the socket."""
        job, number = sent.job, next(self._numbers)
        with self._lock:
            self._sent[number] = sent
            self._rows_sent[sent.engine][self._index] += sent.rows
            sent.start = end = self._slots.take(sent.size)
            if first := job.first is None:
                job.first = sent.index
        if end is None:
            place: object = b"".join(payload.parts)
        else:
            for part in payload.parts:
                view = memoryview(part).cast("B")
                self._slots.memory[end : end + len(view)] = view
                end += len(view)
            place = sent.start, end
        message = model, place, number, payload.key, payload.rows, payload.detail, job.deadline, first
        self._links[sent.engine].send(message)
        if job.settled:  # meanwhile, so `withdraw` may have come too early
            self._links[sent.engine].send((model, {number}))

    def withdraw(self, model: int, job: Job[Any]) -> None:
        """Asks the engines to drop whatever they have not started of a job."""
        with self._lock:
            pieces = [(number, sent.engine) for number, sent in self._sent.items() if sent.job is job]
        for engine in {engine for _, engine in pieces}:
            self._links[engine].send((model, {number for number, _ in pieces}))

    def close(self) -> None:
        for link in self._links:
            link.close()

    def _answered(self, message: tuple[Any, ...]) -> None:
        answer = Answer(*message)
        with self._lock:
            pieces = [self._sent.pop(number) for number in answer.numbers]
            for sent in pieces:
                self._rows_sent[sent.engine][self._index] -= sent.rows
                if sent.start is not None:
                    self._slots.free(sent.start, sent.size)
        pieces[0].deliver(pieces, answer)  # an answer is about one model
