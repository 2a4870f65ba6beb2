"""How an activation lies in GPU memory: [image][pixel][channel] in fp16, whatever its rank.

Axis 1 is the channels, padded to whole chunks of eight, and the axes after it are flattened into pixels.
"""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convserve.engine.ops import Array, Shape

CHUNK = 8
CHUNK_BYTES = 16


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def channels(shape: Shape) -> int:
    return prod(shape[1:2])


def pixels(shape: Shape) -> int:
    return prod(shape[2:])


def pitch(shape: Shape) -> int:
    """The chunks in a pixel."""
    return ceil_div(channels(shape), CHUNK)


def as_image(shape: Shape) -> Shape:
    """The four-axis shape that is stored in the same way."""
    return 1, channels(shape), prod(shape[2:3]), prod(shape[3:])


def image_bytes(shape: Shape) -> int:
    return pixels(shape) * pitch(shape) * CHUNK_BYTES


def to_storage(array: NDArray[Any], padding: float = 0) -> NDArray[Any]:
    """[image, channel, ...] to [image, pixel, padded channel], of the same type."""
    shape = array.shape
    stored = np.full((len(array), pixels(shape), pitch(shape) * CHUNK), padding, array.dtype)
    stored[..., : channels(shape)] = array.reshape(len(array), channels(shape), -1).swapaxes(1, 2)
    return stored


def from_storage(data: NDArray[np.uint8], shape: Shape) -> Array:
    """A copy, in the source model's layout, of the images of `shape` that `data` holds."""
    stored = data.view(np.float16).reshape(-1, pixels(shape), pitch(shape) * CHUNK)
    return stored[..., : channels(shape)].swapaxes(1, 2).astype(np.float32, order="C").reshape(-1, *shape[1:])
