"""The time by which the calling thread's run must end. Only a model's own loop, which may never end, looks at it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import inf
from time import monotonic

_deadline = ContextVar("deadline", default=inf)


@contextmanager
def at(time: float) -> Iterator[None]:
    """Within the block, a model that is still in a loop at this `time.monotonic()` raises TimeoutError."""
    token = _deadline.set(min(time, _deadline.get()))
    try:
        yield
    finally:
        _deadline.reset(token)


def seconds_left() -> float:
    """Infinite if there is no deadline."""
    return _deadline.get() - monotonic()
