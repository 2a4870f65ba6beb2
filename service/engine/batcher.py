"""Forms one model's batches in an engine and runs them. It sees only items, and nothing of the requests behind them."""

import threading
from collections.abc import Callable, Mapping
from time import monotonic

from convserve.engine.errors import DeviceError
from convserve.models.runner import Runner
from convserve.service.engine.inbox import Inbox, Queue, by_origin, drop
from convserve.service.scheduling.workers import Workers
from convserve.service.shared.channel import portable
from convserve.service.shared.messages import ALONE, Item, pack_rows, run_batch


class Batcher(Workers[list[Item]]):
    """A runner thread for each of the backend's lanes. A free one takes whatever waits: there is no timer.

    One more runs the inspections, so that no prediction waits behind the building of a plan.

    `on_running` is told of each change in the number of requests that are running, and `on_batch` of each run's
    rows and seconds. Their calls take turns by `counting`.
    """

    def __init__(
        self,
        model: Runner,
        number: int,
        inbox: Inbox,
        counting: threading.Lock,
        on_running: Callable[[int], object],
        on_batch: Callable[[int, float], object],
        on_fault: Callable[[str], object],
    ) -> None:
        self.model, self._number, self._inbox = model, number, inbox
        self._counting, self._on_running, self._on_batch = counting, on_running, on_batch
        main, inspections = inbox.open_queues(number)
        self._queues = [*[main] * model.backend.lanes, inspections]
        super().__init__("run", len(self._queues), on_fault)

    def _next(self, worker: int) -> list[Item] | None:
        return self._inbox.next_batch(self._queues[worker], self._take)

    def _stop(self) -> None:
        self._inbox.close_queues(self._number)

    def _take(self, queue: Queue) -> list[Item]:
        """The oldest item, and every later one with its key that fits."""
        first, *later = queue.items
        room = 0 if first.key[0] in ALONE else self.model.backend.max_batch_size - first.rows
        batch, left = [first], []
        for item in later:
            if item.rows <= room and item.key == first.key:
                batch.append(item)
                room -= item.rows
            else:
                left.append(item)
        queue.items = left
        return batch

    def _do(self, step: list[Item]) -> None:
        now = monotonic()
        drop(item for item in step if now >= item.deadline)  # their jobs time out by themselves
        if batch := [item for item in step if now < item.deadline]:
            self._run(batch)

    def _run(self, batch: list[Item]) -> None:
        groups, requests = by_origin(batch), sum(item.first for item in batch)
        batch = [
            item for group in groups.values() for item in group
        ]  # so each front end's rows are one slice
        started = self._begin_step()
        with self._counting:
            self._on_running(requests)
        try:
            result = run_batch(self.model, batch)
        except DeviceError:
            raise
        except Exception as error:
            result = portable(error)
        finally:
            with self._counting:
                self._on_running(-requests)
        seconds, rows = monotonic() - started, sum([item.rows for item in batch])

        if not isinstance(result, Exception):
            with self._counting:
                self._on_batch(rows, seconds)
        elif len(batch) > 1:
            for item in batch:  # one at a time, so that whichever is at fault fails alone
                self._run([item])
            return
        end, is_rows = 0, isinstance(result, Mapping)
        for origin, group in groups.items():
            start, end = end, end + sum([item.rows for item in group])
            content = pack_rows(result, start, end) if is_rows else result
            origin.send(([item.number for item in group], content, started, seconds, rows))
