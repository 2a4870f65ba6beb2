"""Rewrites each layer as the op of the kernel that will compute it, with nothing fused yet."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convserve.engine import ops
from convserve.engine.cuda import layout
from convserve.engine.cuda.coordinates import nearest_indices
from convserve.engine.cuda.ops import MAX_GATHER_INPUTS, Affine, Depthwise, Elementwise, Gather, ResNetUnit
from convserve.engine.cuda.passes.rewriter import Rewriter
from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Op, Shape
from convserve.engine.window import Window


def lower_ops(graph: Graph) -> Graph:
    return Rewriter(graph).apply(_lower)


def _lower(node: Node, rewriter: Rewriter) -> Value | None:
    def emit(op: Op, *inputs: Value) -> Value:
        return rewriter.emit(op, *inputs, layers=node.layers)

    x, shape = node.inputs[0], node.output.shape
    match op := node.op:
        case ops.Conv():
            return emit(_convolution(op), x)
        case ops.ConvTranspose():
            return emit(_convolution(_flipped(op)), rewriter.emit(_spread_out(op, x.shape, shape), x))
        case ops.BatchNorm():
            scale = op.scale / np.sqrt(op.variance + np.float32(op.epsilon))
            return emit(Elementwise(epilogue=(Affine(scale, op.bias - op.mean * scale),)), x)
        case ops.Activation():
            return emit(Elementwise(epilogue=(op,)), x)
        case ops.Arithmetic():
            if affine := _as_affine(op, x.shape):
                return emit(Elementwise(epilogue=(affine,)), x)
            return emit(Elementwise(op), *(_broadcast(value, shape, rewriter) for value in node.inputs))
        case ops.Concat(axis):
            parts = list(node.inputs)
            while len(parts) > MAX_GATHER_INPUTS:
                first = parts[:MAX_GATHER_INPUTS]
                parts[:MAX_GATHER_INPUTS] = [emit(_concatenation(first, axis), *first)]
            return emit(_concatenation(parts, axis), *parts)
        case ops.Reshape():
            return emit(Gather(_indices(x.shape).reshape(shape)), x)
        case ops.Transpose(order):
            return emit(Gather(_indices(x.shape).transpose(order)), x)
        case ops.Slice(ranges):
            return emit(Gather(_indices(x.shape)[np.ix_(*ranges)]), x)
        case ops.Pad(widths, "constant", value):
            return emit(Gather(np.pad(_indices(x.shape), widths, constant_values=-1), value), x)
        case ops.Pad(widths, mode):
            return emit(Gather(np.pad(_indices(x.shape), widths, mode)), x)
        case ops.Resize(mode="nearest"):
            rows, columns = (nearest_indices(op, axis, x.shape[2 + axis]) for axis in (0, 1))
            return emit(Gather(_indices(x.shape)[:, :, rows[:, None], columns]), x)
    return None


def _convolution(conv: ops.Conv) -> Op:
    return Depthwise(conv) if conv.groups > 1 and conv.weight.shape[1] == 1 else ResNetUnit(conv)


def _indices(shape: Shape) -> NDArray[np.int32]:
    return np.arange(prod(shape), dtype=np.int32).reshape(shape)


def _concatenation(parts: Sequence[Value], axis: int) -> Gather:
    starts = np.cumsum([0, *(prod(part.shape) for part in parts[:-1])], dtype=np.int32)
    return Gather(np.concatenate([_indices(p.shape) + s for p, s in zip(parts, starts, strict=True)], axis))


def _broadcast(value: Value, shape: Shape, rewriter: Rewriter) -> Value:
    """The elementwise kernel can repeat one pixel over an image. Any other broadcast is written out."""
    if value.shape == shape or (value.shape[:2] == shape[:2] and layout.pixels(value.shape) == 1):
        return value
    return rewriter.emit(Gather(np.broadcast_to(_indices(value.shape), shape)), value)


def _as_affine(op: ops.Arithmetic, shape: Shape) -> Affine | None:
    if op.constant is None or layout.pixels(op.constant.shape) > 1 or op.output_shape(shape) != shape:
        return None
    ones = np.ones(layout.channels(shape), np.float32)
    constant: NDArray[Any] = op.constant.reshape(-1) * ones
    match op.operator, op.constant_first:
        case "Add", _:
            return Affine(ones, constant)
        case "Sub", first:
            return Affine(-ones, constant) if first else Affine(ones, -constant)
        case "Mul", _:
            return Affine(constant, np.zeros_like(ones))
        case "Div", False if constant.all():
            return Affine(ones / constant, np.zeros_like(ones))
    return None


# A transposed convolution is a plain one, with its filter flipped, of the input spread out by zeros.


def _flipped(op: ops.ConvTranspose) -> ops.Conv:
    in_channels, _, *size = op.weight.shape
    by_group = op.weight.reshape(op.groups, in_channels // op.groups, -1, *size)
    weight = by_group.swapaxes(1, 2).reshape(-1, in_channels // op.groups, *size)[..., ::-1, ::-1]
    return ops.Conv(weight, op.bias, Window(op.window.size, dilation=op.window.dilation), op.groups)


def _spread_out(op: ops.ConvTranspose, in_shape: Shape, out_shape: Shape) -> Gather:
    def sources(axis: int) -> NDArray[Any]:
        reach = op.window.span[axis] - 1
        positions = np.arange(-reach, out_shape[2 + axis]) + op.window.padding[axis]
        index, between = np.divmod(positions, op.window.stride[axis])
        return np.where((between == 0) & (index >= 0) & (index < in_shape[2 + axis]), index, -1)

    bordered = np.pad(_indices(in_shape), ((0, 0), (0, 0), (0, 1), (0, 1)), constant_values=-1)
    return Gather(bordered[:, :, sources(0)[:, None], sources(1)])
