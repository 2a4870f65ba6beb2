"""Writes quantised tensors and weights as ONNX's QuantizeLinear and DequantizeLinear (the QDQ form).

onnxruntime fuses a layer with the QDQ nodes around it into one integer kernel.
"""

import numpy as np

from convserve.engine.cpu.onnx_writer import Writer
from convserve.engine.cpu.saturation import LARGEST_SAFE_WEIGHT, int8_weights_saturate
from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Array, Conv, ConvTranspose, Linear, Pool, Quantize, Reshape, Slice, Transpose

_LARGEST_BIAS = 2**30
"""In units of the int32 sums, whose other half is left for the products."""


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
    return write("DequantizeLinear", write("QuantizeLinear", x, scale, zero_point), scale, zero_point)


def keep_in_float(write: Writer, x: str) -> str:
    """The input of any node, guarded if the node is a float layer that reads a quantised tensor.

    By default onnxruntime rounds the weights of such a layer, with one scale for them all. It doesn't if another node
    lies in between, and a Sum of one term is one that it doesn't optimise away.
    """
    op = write.node.op
    is_float = isinstance(op, ConvTranspose) or (isinstance(op, Conv | Linear) and op.weight_scales is None)
    return write("Sum", x) if is_float and rounding_of(write.node.inputs[0], write.graph) else x


def layer_weights(write: Writer, op: Conv | Linear) -> tuple[list[str], Array | None]:
    """The weight and bias inputs of a Conv or a Gemm, and the bias instead if it has to be added afterwards."""
    if op.weight_scales is None:
        return [write.floats(array) for array in op.parameters], None
    weight = dequantized_weight(write, op)
    if op.bias is None:
        return [weight], None
    if not (rounding := rounding_of(write.node.inputs[0], write.graph)):
        return [weight, write.floats(op.bias)], None
    scales = np.float32(rounding.scale) * op.weight_scales
    steps = np.rint(op.bias / scales.astype(np.float64))
    if not (np.abs(steps) <= _LARGEST_BIAS).all():
        return [weight], op.bias
    bias = write("DequantizeLinear", write.constant(steps, np.int32), write.floats(scales), axis=0)
    return [weight, bias], None


def dequantized_weight(write: Writer, op: Conv | Linear, transposed: bool = False) -> str:
    """A quantised layer's weight, stored in eight bits. `transposed` puts the output channels last, for MatMul."""
    assert op.weight_scales is not None
    integers, zero_points = op.integer_weight(), np.zeros(len(op.weight), np.int8)
    large = max(int(integers.max()), -int(integers.min())) > LARGEST_SAFE_WEIGHT
    if large and not write.portable and int8_weights_saturate():
        integers, zero_points = (x.view(np.uint8) ^ 128 for x in (integers, zero_points))  # type: ignore[assignment]
    return write(
        "DequantizeLinear",
        write.constant(integers.T if transposed else integers, integers.dtype),
        write.floats(op.weight_scales),
        write.constant(zero_points, integers.dtype),
        axis=int(transposed),
    )
