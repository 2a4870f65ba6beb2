"""The memory layout of activations: channels-last, [image][pixel][channel], for every rank and type.

Axis 1 is the channels, padded to whole "chunks" of eight, and the axes after it are flattened into pixels. A view is a
range of chunks within each pixel of another value, its buffer. A quantised value's pixels start at multiples of 16
channels, because the tensor-core kernels copy 16 bytes at a time.
"""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convserve.engine.graph import Value
from convserve.engine.ops import Shape

CHUNK = 8
CHUNK_BYTES = 16
"""The size of an fp16 chunk. A chunk has eight channels in every type."""
LARGEST = 65504.0
"""The largest finite fp16 value."""
SMALLEST = 2.0**-14
"""The smallest normal fp16 value."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def channels(shape: Shape) -> int:
    return prod(shape[1:2])


def pixels(shape: Shape) -> int:
    return prod(shape[2:])


def pitch(shape: Shape) -> int:
    """The number of chunks in a pixel."""
    return ceil_div(channels(shape), CHUNK)


def alignment(value: Value) -> int:
    """A value's pixels start at multiples of this many channels."""
    return CHUNK_BYTES if value.quantization else CHUNK


def aligned_pitch(value: Value) -> int:
    """The number of chunks in a pixel, including any padding that aligns the next pixel."""
    return round_up(channels(value.shape), alignment(value)) // CHUNK


def spacing(value: Value) -> int:
    """The stride between a value's pixels, in chunks. In a view, it is the pitch of its buffer."""
    return aligned_pitch(value.buffer or value)


def as_image(shape: Shape) -> Shape:
    """The NCHW shape that has the same memory layout as `shape`."""
    return 1, channels(shape), prod(shape[2:3]), prod(shape[3:])


def chunk_bytes(value: Value) -> int:
    return CHUNK * np.dtype(value.dtype).itemsize


def element(value: Value) -> str:
    """The C++ type of a value's channels, for `load` and `store` in vectors.cuh."""
    return {"float16": "__half", "float32": "float", "int32": "int", "uint8": "unsigned char"}[value.dtype]


def image_bytes(value: Value) -> int:
    return pixels(value.shape) * aligned_pitch(value) * chunk_bytes(value)


def offset(value: Value) -> int:
    """Where a view starts in its buffer, in bytes."""
    return value.first_channel // CHUNK * chunk_bytes(value)


def to_storage(array: NDArray[Any]) -> NDArray[Any]:
    """[image, channel, ...] to [image, pixel, padded channel], of the same type."""
    shape = array.shape
    stored = np.zeros((len(array), pixels(shape), pitch(shape) * CHUNK), array.dtype)
    stored[..., : channels(shape)] = array.reshape(len(array), channels(shape), -1).swapaxes(1, 2)
    return stored


def from_storage(data: NDArray[np.uint8], value: Value) -> NDArray[Any]:
    """Copies a value out of its buffer's bytes, in the source model's layout. fp16 and 8-bit data become float32."""
    stored = view_of_storage(data, value)
    if rounding := value.quantization:
        return (stored.astype(np.float32, order="C") - rounding.zero_point) * np.float32(rounding.scale)
    return stored.astype("float32" if value.dtype == "float16" else value.dtype, order="C")


def view_of_storage(data: NDArray[np.uint8], value: Value) -> NDArray[Any]:
    """Like `from_storage`, but a numpy view of `data`, with no conversion."""
    shape = value.shape
    buffer = data.view(value.dtype).reshape(-1, pixels(shape), spacing(value) * CHUNK)
    stored = buffer[..., value.first_channel :]
    return stored[..., : channels(shape)].swapaxes(1, 2).reshape(-1, *shape[1:])
