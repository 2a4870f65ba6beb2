"""Converters for QuantizeLinear and DequantizeLinear, to which most quantised operators are lowered."""

from functools import partial
from typing import Literal

import numpy as np
from onnx import TensorProto, helper

from convserve.engine import ops
from convserve.engine.errors import require
from convserve.engine.graph import Value
from convserve.models.formats.importer.builder import Builder
from convserve.models.formats.importer.operands import Integers, Sizes, floats
from convserve.models.formats.importer.program import Constant


def quantize(
    b: Builder,
    x: Value | Sizes,
    scale: Constant,
    zero_point: Constant | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: Literal[0, 1] = 0,
    saturate: int = 1,
) -> Integers | list[Sizes]:
    if zero_point is None:
        zero_point = np.zeros((), helper.tensor_dtype_to_np_dtype(output_dtype or TensorProto.UINT8))
    if not isinstance(x, Value):  # a class token, or a float weight as quantisation-aware training exports it
        require(
            zero_point.dtype.kind in "iu", f"it rounds a weight to {zero_point.dtype}, which is not supported"
        )
        return b.fold(partial(_quantize_constant, axis=axis, block_size=block_size), x, scale, zero_point)
    require(
        zero_point.dtype in (np.uint8, np.int8),
        f"it rounds activations to {zero_point.dtype}, and only uint8 and int8 are supported",
    )
    signed = zero_point.dtype == np.int8
    rounding = _rounding(scale, zero_point, signed)
    return Integers(b.apply(rounding, x), rounding, signed)


def dequantize(
    b: Builder,
    x: Integers | Value | Sizes,
    scale: Constant,
    zero_point: Constant | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Literal[0, 1, 10] = 0,
) -> Value | Sizes:
    zero_point = np.zeros((), np.uint8) if zero_point is None else zero_point
    if not isinstance(x, Integers | Value):
        (real,) = b.fold(
            partial(_dequantize_constant, axis=axis, block_size=block_size), x, scale, zero_point
        )
        if isinstance(real, Constant):
            b.note_weight_scales(real, floats(scale))
        return real
    if isinstance(x, Value):  # an input of bytes
        x = Integers(x, ops.Quantize(1.0, 0), signed=False, just_rounded=False)
    old, new = x.rounding, _rounding(scale, zero_point, x.signed)
    if x.just_rounded and old == new:
        return x.real
    # Rounding again changes nothing, but it tells the next layer that its input is quantised.
    return b.apply(new, b.scale(x.real, new.scale / old.scale, (old.zero_point - new.zero_point) * new.scale))


def matmul_n_bits(
    b: Builder,
    x: Value,
    packed: Constant,
    scales: Constant,
    zero_points: Constant | None = None,
    g_idx: None = None,
    bias: Constant | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0,
) -> Value:
    """onnxruntime's linear layer with only its weights quantised, in blocks along each of their N rows of K."""

    def unpack(array: Constant) -> Constant:
        """Each byte holds several values, the first in its lowest bits."""
        return floats(
            (array.reshape(N, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
        ).reshape(N, -1)

    integers, scales = unpack(packed)[:, :K], scales.reshape(N, -1)
    if zero_points is None:
        zero_points = np.asarray(2 ** (bits - 1))
    else:
        zero_points = unpack(zero_points) if zero_points.dtype == np.uint8 else zero_points.reshape(N, -1)
    zeros, scales = (_spread(each, integers, 1, block_size) for each in (zero_points, scales))
    y = b.matmul(x, ((integers - zeros) * scales).T)
    return y if bias is None else b.arithmetic("Add", y, bias)


def _rounding(scale: Constant, zero_point: Constant, signed: bool) -> ops.Quantize:
    require(
        np.unique(scale).size == np.unique(zero_point).size == 1,
        "its activations have a scale for each channel or block, and only one for the whole tensor is supported",
    )
    return ops.Quantize(float(scale.flat[0]), int(zero_point.flat[0]) + 128 * signed)


def _quantize_constant(
    x: Constant, scale: Constant, zero_point: Constant, axis: int, block_size: int
) -> Constant:
    scales, zeros = (_spread(each, x, axis, block_size) for each in (scale, zero_point))
    limits = np.iinfo(zero_point.dtype)
    return np.asarray(np.clip(np.rint(x / scales) + zeros, limits.min, limits.max), zero_point.dtype)


def _dequantize_constant(
    x: Constant, scale: Constant, zero_point: Constant, axis: int, block_size: int
) -> Constant:
    scales, zeros = (_spread(each, x, axis, block_size) for each in (scale, zero_point))
    return floats((floats(x) - zeros) * scales)


def _spread(parameter: Constant, x: Constant, axis: int, block_size: int) -> Constant:
    """A scale or a zero point as floats that broadcast against `x`. It is for the tensor, an axis, or blocks."""
    if parameter.size == 1:
        return floats(parameter).reshape(())
    if block_size:
        return floats(parameter).take(np.arange(x.shape[axis]) // block_size, axis)
    shape = [1] * x.ndim
    shape[axis] = x.shape[axis]
    return floats(parameter).reshape(shape)
