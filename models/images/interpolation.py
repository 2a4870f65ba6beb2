"""Resizes a network's float output as torch's `interpolate` does: without antialiasing, and with its cubic.

Pillow's filters differ in both, by far more than a grey level at a depth map's edges.
"""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from convserve.engine.ops import Array
from convserve.engine.window import Pair

Method = Literal["bilinear", "bicubic", "align_corners"]
"""`align_corners` is bilinear, with the centres of the corner pixels kept in place."""

_CUBIC = -0.75
"""The free parameter of the cubic convolution, as torch and OpenCV set it."""
_NUMBERS_AT_ONCE = 2**16
"""Rows are made in strips of about this many numbers, so that their arrays stay in the cache."""


def interpolate(values: Array, size: Pair, method: Method) -> Array:
    """Resizes [height, width, channels] to this height and width."""
    across = _resize_rows(values.swapaxes(0, 1), size[1], method)
    return _resize_rows(across.swapaxes(0, 1), size[0], method)


def _resize_rows(values: Array, count: int, method: Method) -> Array:
    if count == len(values):
        return values
    values = np.ascontiguousarray(values)
    sources, weights = _taps(len(values), count, method)
    resized = np.empty((count, *values.shape[1:]), np.float32)
    step = max(_NUMBERS_AT_ONCE // values[0].size, 1)
    for start in range(0, count, step):
        strip = slice(start, start + step)
        np.einsum("tr,trwc->rwc", weights[:, strip], values[sources[:, strip]], out=resized[strip])
    return resized


def _taps(length: int, count: int, method: Method) -> tuple[NDArray[np.intp], Array]:
    """The source rows of each of `count` new rows, and their weights, both as [taps, count]."""
    if method == "align_corners":
        centres = np.linspace(0, length - 1, count)
    else:
        centres = (np.arange(count) + 0.5) * length / count - 0.5
    offsets = np.arange(-1, 3) if method == "bicubic" else np.arange(2)
    sources = np.floor(centres) + offsets[:, None]
    distance = np.abs(centres - sources)
    if method == "bicubic":
        near = ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance**2 + 1
        weights = np.where(distance <= 1, near, _CUBIC * (distance - 1) * (distance - 2) ** 2)
    else:
        weights = 1 - distance
    return sources.clip(0, length - 1).astype(np.intp), weights.astype(np.float32)
