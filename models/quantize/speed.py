"""Times the int8 model beside the float one, on this machine."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from statistics import median
from time import perf_counter

from convserve.engine.backend import Backend, Options
from convserve.engine.pictures import Picture
from convserve.models.checkpoint import Checkpoint
from convserve.models.runner import Runner

BATCH_SIZE = 8
_ROUNDS = 5
_LEAST_GAIN = 1.05
"""A smaller speed-up is within the noise of so short a timing."""


@dataclass(frozen=True)
class Speed:
    device: str
    batch_size: int
    float_ms: float
    int8_ms: float
    """Both for one photo, in the network alone."""

    @property
    def speedup(self) -> float:
        return self.float_ms / self.int8_ms

    @property
    def is_faster(self) -> bool:
        return self.speedup >= _LEAST_GAIN


def compare_speed(
    name: str, original: Checkpoint, quantized: Checkpoint, pictures: Sequence[Picture], device: str
) -> Speed:
    """The two models take turns, and each one's best run counts, so that other work on the machine matters little."""
    batch = pictures[:BATCH_SIZE]
    options = Options(device, len(batch), buckets="on demand", jpeg="host", precision="auto")
    with (
        closing(Runner(name, original, options)) as first,
        closing(Runner(name, quantized, replace(options, device=first.device))) as second,
    ):
        rounds = [[_milliseconds(each.backend, batch) for each in (first, second)] for _ in range(_ROUNDS)]
    float_ms, int8_ms = (min(times) / len(batch) for times in zip(*rounds, strict=True))
    return Speed(first.device, len(batch), float_ms, int8_ms)


def _milliseconds(backend: Backend, batch: Sequence[Picture]) -> float:
    began = perf_counter()
    backend.run_pictures(batch)
    elapsed = 1000 * (perf_counter() - began)
    on_gpu = backend.time_batch(len(batch), 20)
    return median(on_gpu) if on_gpu else elapsed
