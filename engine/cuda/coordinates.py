"""Computes the input coordinates that a Resize samples."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from convserve.engine.ops import Array, Resize


def source_coordinates(op: Resize, axis: int, in_size: int) -> Array:
    """The input coordinate of each output line (axis 0) or column (axis 1). It is in fp32, as ties depend on that."""
    out_size = op.size[axis]
    scale = np.float32(op.scales[axis]) if op.scales else np.float32(out_size) / np.float32(in_size)
    out = np.arange(out_size, dtype=np.float32)
    coordinates: NDArray[Any]
    match op.coordinates:
        case "align_corners":
            coordinates = out * (in_size - 1) / max(out_size - 1, 1)
        case "asymmetric":
            coordinates = out / scale
        case "pytorch_half_pixel" if out_size == 1:
            coordinates = out
        case _:
            coordinates = (out + 0.5) / scale - 0.5
    return np.asarray(np.clip(coordinates, 0, in_size - 1), np.float32)


def nearest_indices(op: Resize, axis: int, in_size: int) -> NDArray[np.intp]:
    x = source_coordinates(op, axis, in_size)
    rounded = {
        "floor": np.floor(x),
        "ceil": np.ceil(x),
        "round_prefer_floor": np.ceil(x - 0.5),
        "round_prefer_ceil": np.floor(x + 0.5),
    }
    return np.asarray(rounded[op.rounding], np.intp)
