"""Launches resample.cu, which crops a batch of photos."""

from collections.abc import Sequence
from functools import cache
from math import isqrt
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


class Extent(NamedTuple):
    """The sizes that determine a batch's launches. They are rounded up, so that batches can share CUDA graphs."""

    photos: int
    channels: int
    out_height: int
    out_width: int
    pixels: int
    """Roughly the most source pixels that one crop reads."""
    scan_bytes: int
    """At least the longest JPEG's coded data, or zero if there is no JPEG."""
    has_regions: bool

    @classmethod
    def of(cls, headers: Sequence[Header]) -> "Extent":
        first = headers[0]
        pixels = max(each.lines * each.columns for each in headers)
        scan_bytes = max(each.scan_bytes for each in headers)
        return cls(
            _round_up_to_power_of_two(len(headers)),
            first.channels,
            max(each.out_height for each in headers),
            max(each.out_width for each in headers),
            _round_up_to_power_of_two(max(pixels, 1 << 16)) // 2,
            scan_bytes and _round_up_to_power_of_two(max(scan_bytes, 1 << 17)),
            any(each.is_region for each in headers),
        )

    def for_any_crops(self) -> "Extent":
        """The extent with its crops' size rounded too, for photos that each keep their own."""
        height, width = map(_round_up_to_power_of_two, (self.out_height, self.out_width))
        return self._replace(out_height=height, out_width=width)


def _round_up_to_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def passes(extent: Extent) -> list[Pass]:
    height, width = extent.out_height, extent.out_width
    items = {
        "filters": height + width,
        "resize across": isqrt(extent.pixels) * width,
        "resize down": height * width,
    }
    return [
        Pass(label, kernel(extent.channels), step, ceil_div(count, THREADS), THREADS)
        for step, (label, count) in enumerate(items.items())
    ]
