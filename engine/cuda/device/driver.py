"""The CUDA driver's calls for Hopper and later that CuPy does not wrap. Each returns the driver's status."""

import ctypes
import sys
from ctypes import c_int, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convserve.engine.cuda import layout
from convserve.engine.cuda.launch import Launch, TensorMap

# From cuda.h.
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_DATA_TYPES = {"uint8": 0, "float16": 6}
_NO_INTERLEAVE, _PROMOTE_TO_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0
_SWIZZLES = {32: 1, 64: 2, 128: 3}
_MAP_BYTES, _MAP_ALIGNMENT = 128, 128


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("value", c_uint64 * 8))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


@cache
def library() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def launch_early(function: int, launch: Launch, params: NDArray[np.void], stream: int) -> int:
    """Queues a programmatic dependent launch: one that may start before the stream's last kernel has ended."""
    attribute = ctypes.pointer(LaunchAttribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,)))
    grid = (*launch.grid, 1, 1)[:3]
    config = LaunchConfig(grid, (launch.threads, 1, 1), launch.shared_bytes, stream, attribute, 1)
    arguments = (c_void_p * 1)(params.ctypes.data)
    return int(library().cuLaunchKernelEx(ctypes.pointer(config), c_void_p(function), arguments, None))


def encode_tensor_map(source: TensorMap, address: int) -> tuple[int, bytes]:
    """Returns the driver's status and the encoded `TensorMap`. The driver lists axes innermost first."""
    _, _, height, width = layout.as_image(source.value.shape)
    channels = layout.aligned_pitch(source.value) * layout.CHUNK
    pixel_bytes = layout.spacing(source.value) * layout.chunk_bytes(source.value)
    window = source.window
    top, left, bottom, right = window.padding
    buffer = ctypes.create_string_buffer(_MAP_BYTES + _MAP_ALIGNMENT)
    encoded = layout.round_up(ctypes.addressof(buffer), _MAP_ALIGNMENT)
    status = library().cuTensorMapEncodeIm2col(
        c_void_p(encoded),
        _DATA_TYPES[source.value.dtype],
        4,
        c_void_p(address),
        (c_uint64 * 4)(channels, width, height, source.batch_size),
        (c_uint64 * 3)(pixel_bytes, width * pixel_bytes, height * width * pixel_bytes),
        # How far the first and the last window's corners may lie from the image's first and last pixel.
        (c_int * 2)(-left, -top),
        (c_int * 2)(right - (window.span[1] - 1), bottom - (window.span[0] - 1)),
        source.tile_channels,
        source.tile_pixels,
        (c_uint * 4)(1, window.stride[1], window.stride[0], 1),
        _NO_INTERLEAVE,
        _SWIZZLES[source.tile_channels * np.dtype(source.value.dtype).itemsize],
        _PROMOTE_TO_128_BYTES,
        _FILL_WITH_ZEROS,
    )
    return status, ctypes.string_at(encoded, _MAP_BYTES)
