"""Encodes tensor maps, within the limits that cuda.h gives. Every list starts with the innermost axis.

What the driver would refuse is a driver error. What it would accept but the emulator doesn't know is an
`EmulatorError`.
"""

import ctypes

from tests.emulator.errors import INVALID_VALUE, EmulatorError, driver_error
from tests.emulator.native import TENSOR_MAP_SIGNATURE, TensorMap

_ELEMENT_BYTES = {0: 1, 6: 2}  # by data type: uint8 and fp16
_SWIZZLE_BYTES = [0, 32, 64, 128]
_MAP_BYTES, _MAP_ALIGNMENT = 128, 64


def _require(condition: bool) -> None:
    if not condition:
        raise driver_error(INVALID_VALUE)


def describe(
    data_type, rank, address, sizes, strides, element_strides, interleave, swizzle, l2_promotion, fill
) -> TensorMap:
    """The part of a map that both modes have. The lists are C pointers."""
    _require(data_type in range(16) and rank in range(1, 6) and interleave in range(3))
    _require(swizzle in range(7) and l2_promotion in range(4) and fill in range(2))
    if data_type not in _ELEMENT_BYTES or rank not in (2, 3, 4) or interleave or swizzle > 3 or fill:
        raise EmulatorError(
            "the only tensor maps known have uint8 or fp16, 2 to 4 axes, no interleave, a plain swizzle and zero fill"
        )
    sizes, strides, element_strides = sizes[:rank], strides[: rank - 1], element_strides[:rank]
    _require(bool(address) and address % 16 == 0)
    _require(all(0 < size <= 2**32 for size in sizes))
    _require(all(stride % 16 == 0 and stride < 2**40 for stride in strides))
    _require(all(0 < stride <= 8 for stride in element_strides))
    return TensorMap(
        address=address,
        rank=rank,
        signature=TENSOR_MAP_SIGNATURE,
        sizes=(*sizes,),
        strides=(_ELEMENT_BYTES[data_type], *strides),
        element_strides=(1, *element_strides[1:]),  # the hardware ignores the first
        swizzle_bytes=_SWIZZLE_BYTES[swizzle],
    )


def tiled(tensor: TensorMap, box) -> TensorMap:
    box = box[: tensor.rank]
    _require(all(0 < size <= 256 for size in box))
    _check_row(tensor, box[0])
    tensor.box = (*box,)
    return tensor


def im2col(tensor: TensorMap, lower, upper, channels: int, pixels: int) -> TensorMap:
    _require(tensor.rank >= 3 and 0 < channels <= 256 and 0 < pixels <= 1024)
    limit = 2**15 if tensor.rank == 3 else 2**7
    for axis in range(1, tensor.rank - 1):
        low, high = lower[axis - 1], upper[axis - 1]
        _require(-limit <= low < limit and -limit <= high < limit and low < tensor.sizes[axis] + high)
        tensor.lower[axis], tensor.upper[axis] = low, high
    _check_row(tensor, channels)
    if tensor.element_strides[tensor.rank - 1] != 1:
        raise EmulatorError("an im2col tensor map skips images, which the emulator can't vouch for")
    tensor.im2col, tensor.box = True, (channels, pixels)
    return tensor


def _check_row(tensor: TensorMap, elements: int) -> None:
    row_bytes, swizzle = elements * tensor.strides[0], tensor.swizzle_bytes
    _require(row_bytes % 16 == 0 and (not swizzle or row_bytes <= swizzle))
    if row_bytes < swizzle:
        raise EmulatorError(
            "a tensor map's rows are narrower than its swizzle, which the emulator can't vouch for"
        )


def store(target: int | None, tensor: TensorMap) -> None:
    _require(bool(target) and target % _MAP_ALIGNMENT == 0)
    ctypes.memmove(target, bytes(tensor).ljust(_MAP_BYTES, b"\0"), _MAP_BYTES)
