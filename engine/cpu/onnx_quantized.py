"""Writes quantised tensors and weights as ONNX's QuantizeLinear and DequantizeLinear (the QDQ form).

onnxruntime fuses a layer with the QDQ nodes around it into one integer kernel.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from convserve.engine.cpu.onnx_writer import Writer
from convserve.engine.cpu.saturation import LARGEST_SAFE_WEIGHT, int8_weights_saturate
from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Conv, ConvTranspose, Linear, Op, Pool, Quantize, Reshape, Slice, Transpose

_LARGEST_BIAS = 2**30
"""In units of the int32 sums, whose other half is left for the products."""


@dataclass(frozen=True)
class ClippedQuantize(Quantize):
    """A `Quantize` whose integers are then clipped to a narrower range, in place of an activation before it."""

    low: int
    high: int


def rounding_of(value: Value, graph: Graph) -> Quantize | None:
    """The `Quantize` whose levels a value holds, also after ops that only move or pick elements."""
    match graph.producers.get(value):
        case Node(Quantize() as op):
            return op
        case Node(Reshape() | Transpose() | Slice() | Pool("Max"), (x,)):
            return rounding_of(x, graph)
    return None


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
    """By default, onnxruntime rounds the weights of such a layer if it lies between two quantised tensors."""
    return isinstance(op, ConvTranspose) or (isinstance(op, Conv | Linear) and op.weight_scales is None)


def keep_in_float(write: Writer, x: str) -> str:
    """Hides from onnxruntime that the node's input is quantised, with a Sum of one term, which it doesn't remove."""
    return write("Sum", x) if rounding_of(write.node.inputs[0], write.graph) else x


def layer_weights(write: Writer, op: Conv | Linear) -> list[str]:
    """The weight and the bias of a Conv or a Gemm. An integer kernel adds the bias to its int32 sums."""
    if op.weight_scales is None:
        return [write.floats(array) for array in op.parameters]
    rounding = rounding_of(write.node.inputs[0], write.graph)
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
    steps = op.weight_steps(op.weight_scales)
    lowest, highest = int(steps.min()), int(steps.max())
    dtype: type[np.integer[Any]]
    if lowest < -128 or highest > 127:
        dtype, zero_point = np.uint8, max(-lowest, 0)
    elif max(highest, -lowest) > LARGEST_SAFE_WEIGHT and not write.portable and int8_weights_saturate():
        dtype, zero_point = np.uint8, 128
    else:
        dtype, zero_point = np.int8, 0
    return write(
        "DequantizeLinear",
        write.constant((steps.T if transposed else steps) + zero_point, dtype),
        write.floats(op.weight_scales),
        write.constant(np.full(len(steps), zero_point), dtype),
        axis=int(transposed),
    )
