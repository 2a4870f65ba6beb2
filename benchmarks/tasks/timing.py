"""Times two sides in turns, so that a drift in the machine's speed falls on both alike."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from time import perf_counter, sleep

PAUSE_SECONDS = 0.1
"""The pause before each turn. onnxruntime's threads spin after a run, and would slow the other side."""


@dataclass(frozen=True)
class Timing:
    """Each side's median time for a call."""

    our_ms: float
    their_ms: float

    @property
    def speedup(self) -> float:
        return self.their_ms / self.our_ms


def take_turns(
    ours: Callable[[], object], theirs: Callable[[], object], rounds: int, seconds: float
) -> Timing:
    """The round whose ratio is the median. In a round, each side in turn is called for `seconds`, and at least once."""
    timings = [Timing(median_ms(ours, seconds), median_ms(theirs, seconds)) for _ in range(rounds)]
    return sorted(timings, key=lambda timing: timing.speedup)[(rounds - 1) // 2]


def median_ms(call: Callable[[], object], seconds: float) -> float:
    sleep(PAUSE_SECONDS)
    times: list[float] = []
    while not times or sum(times) < seconds:
        began = perf_counter()
        result = call()
        times.append(perf_counter() - began)
        del result  # freeing a loaded model is no part of the next load
    return 1000 * median(times)
