"""The threads behind a queue, which the decoders and the batcher have in common."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from time import monotonic
from typing import Generic, TypeVar

from convserve.engine.errors import DeviceError

log = logging.getLogger(__name__)

Step = TypeVar("Step")


class Workers(ABC, Generic[Step]):
    """Threads that each wait for the `_next` step and `_do` it.

    An exception that escapes ends its thread, which first gives `on_fault` the reason.
    """

    def __init__(self, name: str, count: int, on_fault: Callable[[str], object]) -> None:
        self._on_fault = on_fault
        self._busy_since: dict[int, float] = {}
        self._threads = [threading.Thread(None, self._work, name, (n,), daemon=True) for n in range(count)]
        for thread in self._threads:
            thread.start()

    def longest_step_seconds(self) -> float:
        """The age of the oldest step under way, or 0 if every thread is idle."""
        now = monotonic()
        return now - min(self._busy_since.copy().values(), default=now)

    def close(self) -> None:
        """Blocks until the threads have finished the steps under way."""
        self._stop()
        for thread in self._threads:
            thread.join()

    @abstractmethod
    def _next(self, worker: int) -> Step | None:
        """Blocks until there is a step for the thread of this number, or returns None after `_stop`."""

    @abstractmethod
    def _do(self, step: Step) -> None: ...

    @abstractmethod
    def _stop(self) -> None: ...

    def _begin_step(self) -> float:
        now = self._busy_since[threading.get_ident()] = monotonic()
        return now

    def _work(self, worker: int) -> None:
        try:
            while (step := self._next(worker)) is not None:
                self._do(step)
                del step  # or an idle thread would keep its last request in memory
                self._busy_since.pop(threading.get_ident(), None)
        except DeviceError as error:
            self._on_fault(str(error))
        except BaseException as error:
            log.exception("a %s thread has died", threading.current_thread().name)
            self._on_fault(f"a worker thread has died of {type(error).__name__}")
