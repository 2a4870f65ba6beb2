"""Writes quantised tensors and weights as ONNX's QuantizeLinear and DequantizeLinear (the QDQ form).

onnxruntime fuses a layer with the QDQ nodes around it into one integer kernel.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from convserve.engine.cpu.onnx_writer import Writer
from convserve.engine.cpu.saturation import LARGEST_SAFE_WEIGHT, int8_weights_saturate
from convserve.engine.ops import Conv, ConvTranspose, Linear, Op, Quantize

_LARGEST_BIAS = 2**30
"""The largest bias as an int32, which leaves half of the range for the products."""


@dataclass(frozen=True)
class ClippedQuantize(Quantize):
    """A `Quantize` whose integers are then clipped to a narrower range, in place of an activation before it."""

    low: int
    high: int


class ConvToFloats(Conv):
    """A quantised convolution whose input comes straight from a `Quantize`, and whose output stays float."""


def quantize(write: Writer, op: Quantize, x: str) -> str:
    scale, zero_point = write.floats(op.scale), write.constant(op.zero_point, np.uint8)
    integers = write("QuantizeLinear", x, scale, zero_point)
    if isinstance(op, ClippedQuantize) and (op.low, op.high) != (0, 255):
        integers = write(
            "Clip", integers, write.constant(op.low, np.uint8), write.constant(op.high, np.uint8)
        )
    return write("DequantizeLinear", integers, scale, zero_point)


def dynamic_quantize(write: Writer, x: str) -> str:
    """Its range is that of the whole batch, so the backend runs such a model one sample at a time."""
    return write("DequantizeLinear", *write.several(3, "DynamicQuantizeLinear", x))


def is_float_layer(op: Op) -> bool:
    """Whether a layer has float weights, which onnxruntime would by default quantise between two QDQ pairs."""
    return isinstance(op, ConvTranspose) or (isinstance(op, Conv | Linear) and op.weight_scales is None)


def keep_in_float(write: Writer, x: str) -> str:
    """Hides from onnxruntime that the node's input is quantised, with a Sum of one term, which it doesn't remove."""
    return write("Sum", x) if write.graph.rounding_of(write.node.inputs[0]) else x


def layer_weights(write: Writer, op: Conv | Linear) -> list[str]:
    """The weight and the bias of a Conv or a Gemm. An integer kernel adds the bias to its int32 sums."""
    if op.weight_scales is None:
        return [write.floats(array) for array in op.parameters]
    rounding = write.graph.rounding_of(write.node.inputs[0])
    if op.bias is None or rounding is None:
        return [dequantized_weight(write, op), *map(write.floats, op.parameters[1:])]
    # A dead channel has such tiny weights that its bias would overflow. A coarser scale for them moves its output by
    # about a millionth.
    finest = (np.abs(op.bias) / np.float64(rounding.scale * _LARGEST_BIAS)).astype(np.float32)
    scales = np.where(np.abs(op.weight_scales) < finest, finest, op.weight_scales)
    steps = np.rint(op.bias / (rounding.scale * scales.astype(np.float64)))
    bias = write.constant(steps, np.int32), write.floats(np.float32(rounding.scale) * scales)
    return [
        dequantized_weight(write, replace(op, weight_scales=scales)),
        write("DequantizeLinear", *bias, axis=0),
    ]


def dequantized_weight(write: Writer, op: Conv | Linear, transposed: bool = False) -> str:
    """A quantised layer's weight, stored in eight bits. `transposed` puts the output channels last, for MatMul."""
    assert op.weight_scales is not None
    integers, zero_point = _stored_weight(write, op, unsigned=False)
    return write(
        "DequantizeLinear",
        write.constant(integers.T if transposed else integers, integers.dtype),
        write.floats(op.weight_scales),
        write.constant(np.full(len(integers), zero_point), integers.dtype),
        axis=int(transposed),
    )


def conv_to_floats(write: Writer, op: ConvToFloats, x: str, **attributes: Any) -> str:
    assert op.weight_scales is not None
    integers, scale, zero_point = write.inputs_of(x)  # x is a DequantizeLinear's output
    weight, weight_zero = (
        write.constant(each, np.uint8) for each in _stored_weight(write, op, unsigned=True)
    )
    sums = write("ConvInteger", integers, weight, zero_point, weight_zero, **attributes)
    scales = write("Mul", scale, write.floats(op.weight_scales[:, None, None]))
    y = write("Mul", write("Cast", sums, to=TensorProto.FLOAT), scales)
    return y if op.bias is None else write("Add", y, write.floats(op.bias[:, None, None]))


def _stored_weight(write: Writer, op: Conv | Linear, unsigned: bool) -> tuple[NDArray[Any], int]:
    """The weight's integers and their zero point. They are int8, which is faster, wherever that is exact."""
    assert op.weight_scales is not None
    steps = op.weight_steps(op.weight_scales)
    lowest, highest = int(steps.min()), int(steps.max())
    if lowest < -128 or highest > 127:
        zero_point = max(-lowest, 0)
    elif unsigned or (
        max(highest, -lowest) > LARGEST_SAFE_WEIGHT and not write.portable and int8_weights_saturate()
    ):
        zero_point = 128
    else:
        return steps.astype(np.int8), 0
    return (steps + zero_point).astype(np.uint8), zero_point
