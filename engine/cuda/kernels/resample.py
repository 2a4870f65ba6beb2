"""Launches resample.cu, which crops a batch of photos."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from convserve.engine.cuda.layout import ceil_div
from convserve.engine.cuda.source import Kernel
from convserve.engine.pictures import Header

THREADS = 256


class Pass(NamedTuple):
    """One launch on the `Params` of `picture.cuh`, with `blocks` for each photo."""

    label: str
    kernel: Kernel
    step: int
    blocks: int
    threads: int


@cache
def kernel(channels: int) -> Kernel:
    return Kernel.of("resample", CHANNELS=channels)


def passes(headers: Sequence[Header]) -> list[Pass]:
    """The launches for photos whose crops have one size."""
    height, width, lines = headers[0].out_height, headers[0].out_width, max(each.lines for each in headers)
    items = {"filters": height + width, "resize across": lines * width, "resize down": height * width}
    return [
        Pass(label, kernel(headers[0].channels), step, ceil_div(count, THREADS), THREADS)
        for step, (label, count) in enumerate(items.items())
    ]
