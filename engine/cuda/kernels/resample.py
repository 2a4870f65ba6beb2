"""Launches resample.cu, with the filters that Pillow would use."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from math import ceil

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Resampling

from convserve.engine.cuda.kernels import structs
from convserve.engine.cuda.launch import Launch
from convserve.engine.cuda.source import Kernel, struct_type
from convserve.engine.pictures import Crop
from convserve.engine.window import Pair

FRACTION_BITS = 22
MAX_SIDE = 8192
"""Bounds the size of the filters."""

PASS = struct_type("resample", "Pass")

Doubles = NDArray[np.float64]


def _triangle(x: Doubles) -> Doubles:
    return np.maximum(1 - x, 0)


def _cubic(x: Doubles) -> Doubles:
    # Keys' kernel with a = -0.5. The order of these operations decides the last bit.
    return np.where(
        x < 1, (1.5 * x - 2.5) * x * x + 1, np.where(x < 2, (((x - 5) * x + 8) * x - 4) * -0.5, 0)
    )


_FILTERS: dict[Resampling, tuple[int, Callable[[Doubles], Doubles]]] = {
    Resampling.BILINEAR: (1, _triangle),
    Resampling.BICUBIC: (2, _cubic),
}
"""Each one's radius, and its weight at a distance."""


def reproduces(crop: Crop, height: int, width: int) -> bool:
    """Whether the kernel gives exactly what `crop.apply` does for an image of this size."""
    return crop.filter in _FILTERS and crop.is_two_passes(height, width) and max(height, width) <= MAX_SIDE


@dataclass(frozen=True)
class Filters:
    """The filters for one axis of a crop, and the inputs that they reach."""

    table: NDArray[np.int32]
    """For each output: its first input, counted from `start`, its taps, and their weights."""
    start: int
    stop: int

    def as_pass(self, table: int, source: int, in_width: int, target: int, size: Pair) -> tuple[object, ...]:
        """The fields of a `PASS`, from the addresses of this table, of its input and of its output."""
        out_width = structs.divisor(size[1])
        fields = {
            "input": source,
            "output": target,
            "filters": table,
            "filter_pitch": self.table.shape[1],
            "in_width": in_width,
            "out_height": size[0],
            "out_width": tuple(out_width[name] for name in PASS["out_width"].names or ()),
        }
        return tuple(fields[name] for name in PASS.names or ())


def filters_for(crop: Crop, height: int, width: int) -> tuple[Filters, Filters]:
    """Those down the columns, and those along the lines."""
    return (
        _filters(crop.filter, height, crop.resized[0], crop.corner[0], crop.size[0]),
        _filters(crop.filter, width, crop.resized[1], crop.corner[1], crop.size[1]),
    )


@lru_cache(maxsize=512)
def _filters(kind: Resampling, in_size: int, resized: int, corner: int, size: int) -> Filters:
    radius, weight_at = _FILTERS[kind]
    scale = in_size / resized
    stretch = max(scale, 1.0)  # shrinking widens the filter, which is what antialiases
    support = radius * stretch
    centres = (np.arange(corner, corner + size) + 0.5) * scale
    first = np.maximum((centres - support + 0.5).astype(np.int32), 0)
    stop = np.minimum((centres + support + 0.5).astype(np.int32), in_size)

    inputs = first[:, None] + np.arange(2 * ceil(support) + 1)
    weights = weight_at(np.abs((inputs - centres[:, None] + 0.5) * (1 / stretch))) * (inputs < stop[:, None])
    weights /= np.cumsum(weights, axis=1)[:, -1:]  # summed in order, where `sum` would pair them up
    fixed = (weights * (1 << FRACTION_BITS) + np.copysign(0.5, weights)).astype(np.int32)
    return Filters(np.column_stack([first - first[0], stop - first, fixed]), int(first[0]), int(stop[-1]))


def kernel(channels: int) -> Kernel:
    return Kernel.of("resample", CHANNELS=channels)


def launch(channels: int, passes: int, count: int, most_pixels: int, vertical: bool) -> Launch:
    """Runs the `count` structs at address `passes`."""
    return structs.flat_launch(kernel(channels), {"passes": passes, "vertical": vertical}, most_pixels, count)
