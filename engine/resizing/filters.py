"""Turns a crop into two tables of fixed-point weights, with which the GPU and the host resize bit-exactly."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from math import ceil

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Resampling

from convserve.engine.resizing import opencv
from convserve.engine.resizing.crop import Crop

FRACTION_BITS = 22
"""The fractional bits of Pillow's fixed-point weights."""
MAX_SIDE = 8192
"""The longest image side that tables are made for, which limits their size."""

Doubles = NDArray[np.float64]
Table = NDArray[np.int32]


def _triangle(x: Doubles) -> Doubles:
    return np.maximum(1 - x, 0)


def _cubic(x: Doubles) -> Doubles:
    # Keys' kernel with a = -0.5. The order of these operations decides the last bit.
    return np.where(
        x < 1, (1.5 * x - 2.5) * x * x + 1, np.where(x < 2, (((x - 5) * x + 8) * x - 4) * -0.5, 0)
    )


_PILLOW_FILTERS: dict[Resampling, tuple[int, Callable[[Doubles], Doubles]]] = {
    Resampling.BILINEAR: (1, _triangle),
    Resampling.BICUBIC: (2, _cubic),
}
"""Each filter's radius, and its weight at a distance."""


@dataclass(frozen=True)
class Filters:
    """The filter weights for one axis of a crop, and the range of input pixels that they read."""

    table: Table
    """A row for each output pixel: its first input (from `start`), its number of taps (0 for padding), its weights.

    OpenCV's bilinear filter always has two weights. At an edge it has one tap, to which both apply.
    """
    start: int
    stop: int
    opencv: bool
    fill: int
    """The padding's colour, with its first channel in the lowest byte."""

    @property
    def itemsize(self) -> int:
        """The bytes of a sample between the passes. Pillow rounds to 8 bits there, and OpenCV keeps 15."""
        return 2 if self.opencv else 1


def reproduces(crop: Crop, height: int, width: int, max_side: int = MAX_SIDE) -> bool:
    """Whether the tables give exactly what `crop.apply` does for an image of this size."""
    known = crop.filter == Resampling.BILINEAR if crop.resizer == "opencv" else crop.filter in _PILLOW_FILTERS
    shows = bool(crop.visible(0) and crop.visible(1)) and not crop.mirrors
    return known and shows and crop.resizes_lines_first(height, width) and max(height, width) <= max_side


def filters_for(crop: Crop, height: int, width: int) -> tuple[Filters, Filters]:
    """A crop's vertical and horizontal filters, for an image of this size."""
    settings = crop.filter, crop.resizer == "opencv", crop.fill
    return (
        _filters(height, crop.resized[0], crop.corner[0], crop.size[0], *settings),
        _filters(width, crop.resized[1], crop.corner[1], crop.size[1], *settings),
    )


@lru_cache(maxsize=512)
def _filters(
    in_size: int, resized: int, corner: int, size: int, kind: Resampling, opencv: bool, fill: tuple[int, ...]
) -> Filters:
    outputs = np.arange(max(corner, 0), min(corner + size, resized))
    first, stop, weights = (
        _opencv_weights(outputs, in_size, resized)
        if opencv
        else _pillow_weights(outputs, in_size, resized, kind)
    )
    table = np.zeros((size, 2 + weights.shape[1]), np.int32)
    shown = table[max(-corner, 0) :][: len(outputs)]
    shown[:, 0], shown[:, 1], shown[:, 2:] = first - first[0], stop - first, weights
    return Filters(table, int(first[0]), int(stop[-1]), opencv, int.from_bytes(bytes(fill), "little"))


def _pillow_weights(
    outputs: NDArray[np.intp], in_size: int, resized: int, kind: Resampling
) -> tuple[Table, ...]:
    radius, weight_at = _PILLOW_FILTERS[kind]
    scale = in_size / resized
    stretch = max(scale, 1.0)  # shrinking widens the filter, which is what antialiases
    support = radius * stretch
    centres = (outputs + 0.5) * scale
    first = np.maximum((centres - support + 0.5).astype(np.int32), 0)
    stop = np.minimum((centres + support + 0.5).astype(np.int32), in_size)

    inputs = first[:, None] + np.arange(2 * ceil(support) + 1)
    weights = weight_at(np.abs((inputs - centres[:, None] + 0.5) * (1 / stretch))) * (inputs < stop[:, None])
    weights /= np.cumsum(weights, axis=1)[:, -1:]  # summed in order, where `sum` would pair them up
    return first, stop, (weights * (1 << FRACTION_BITS) + np.copysign(0.5, weights)).astype(np.int32)


def _opencv_weights(outputs: NDArray[np.intp], in_size: int, resized: int) -> tuple[Table, ...]:
    (first, last), weights = opencv.taps(outputs, in_size, resized, Resampling.BILINEAR)
    return first, last + 1, weights.T
