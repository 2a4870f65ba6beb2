"""Rewrites each layer, moves aside, as the op of the kernel that will compute it, with nothing fused yet."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convserve.engine import ops
from convserve.engine.cuda import layout
from convserve.engine.cuda.masks import beyond_fp16, maskable
from convserve.engine.cuda.ops import Affine, Depthwise, Elementwise, Gather, ResNetUnit
from convserve.engine.cuda.passes.lower_moves import broadcast, by_lines
from convserve.engine.graph import Node, Value
from convserve.engine.ops import Op, Shape
from convserve.engine.rewriter import Rewriter, graph_pass
from convserve.engine.window import Padding, Window


@graph_pass
def lower_ops(node: Node, rewriter: Rewriter) -> Value | None:
    def emit(op: Op, *inputs: Value) -> Value:
        return rewriter.emit(op, *inputs, layers=node.layers)

    def is_mask(addend: ops.Array | None) -> bool:
        """A convolution that added a mask would take the sum for an overflow."""
        return beyond_fp16(addend) and node.output in maskable(rewriter.original)

    x, shape = node.inputs[0], node.output.shape
    match op := node.op:
        case (ops.Conv() as conv) | ResNetUnit(conv) if conv.bias is not None and is_mask(conv.bias):
            mask = ops.Arithmetic("Add", conv.bias.reshape(1, -1, *[1] * len(shape[2:])))
            return rewriter.emit(Elementwise(mask), emit(_convolution(replace(conv, bias=None)), x))
        case ops.Conv():
            return emit(_convolution(op), x)
        case ops.ConvTranspose(weight, None, groups=groups) if groups > 1 and weight.shape[1] == 1:
            return None  # a depthwise convolution's input gradient, which has its own kernel in fp16
        case ops.ConvTranspose():
            return _as_plain(node, rewriter)
        case ops.BatchNorm():
            scale = op.scale / np.sqrt(op.variance + np.float32(op.epsilon))
            return emit(Elementwise(epilogue=(Affine(scale, op.bias - op.mean * scale),)), x)
        case ops.Activation():
            return emit(Elementwise(epilogue=(op,)), x)
        case ops.Arithmetic():
            if not is_mask(op.constant) and (affine := _as_affine(op, x.shape)):
                return emit(Elementwise(epilogue=(affine,)), x)
            return emit(Elementwise(op), *(_broadcast(value, shape, rewriter) for value in node.inputs))
    return None


def _convolution(conv: ops.Conv) -> Op:
    return Depthwise(conv) if conv.groups > 1 and conv.weight.shape[1] == 1 else ResNetUnit(conv)


def _broadcast(value: Value, shape: Shape, rewriter: Rewriter) -> Value:
    """The elementwise kernel can repeat one pixel over an image. Any other broadcast is written out."""
    if value.shape == shape or (value.shape[:2] == shape[:2] and layout.pixels(value.shape) == 1):
        return value
    return rewriter.emit(broadcast(value.shape, shape), value)


def _as_affine(op: ops.Arithmetic, shape: Shape) -> Affine | None:
    if op.constant is None or layout.pixels(op.constant.shape) > 1 or op.output_shape(shape) != shape:
        return None
    if np.isinf(op.constant).any():  # a mask, which a convolution's epilogue would take for an overflow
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


def _as_plain(node: Node, rewriter: Rewriter) -> Value | None:
    op, x = node.op, node.inputs[0]
    if not isinstance(op, ops.ConvTranspose):
        return None
    if not (padding := _padding_instead(op)):
        x, padding = rewriter.emit(_spread_out(op, x.shape, node.output.shape), x), (0, 0, 0, 0)
    return rewriter.emit(_convolution(_flipped(op, padding)), x, layers=node.layers)


lower_transposed_convolutions = graph_pass(_as_plain)


def _padding_instead(op: ops.ConvTranspose) -> Padding | None:
    """Without a stride, all those zeros lie around the input."""
    reach = np.add(op.window.span * 2, (0, 0, *op.output_padding)) - 1
    top, left, bottom, right = padding = (reach - op.window.padding).tolist()
    return (top, left, bottom, right) if op.window.stride == (1, 1) and min(padding) >= 0 else None


def _flipped(op: ops.ConvTranspose, padding: Padding) -> ops.Conv:
    in_channels, _, *size = op.weight.shape
    by_group = op.weight.reshape(op.groups, in_channels // op.groups, -1, *size)
    weight = by_group.swapaxes(1, 2).reshape(-1, in_channels // op.groups, *size)[..., ::-1, ::-1]
    return ops.Conv(weight, op.bias, Window(op.window.size, (1, 1), padding, op.window.dilation), op.groups)


def _spread_out(op: ops.ConvTranspose, in_shape: Shape, out_shape: Shape) -> Gather:
    def sources(axis: int) -> NDArray[Any]:
        reach = op.window.span[axis] - 1
        positions = np.arange(-reach, out_shape[2 + axis]) + op.window.padding[axis]
        index, between = np.divmod(positions, op.window.stride[axis])
        return np.where((between == 0) & (index >= 0) & (index < in_shape[2 + axis]), index, -1)

    return by_lines(in_shape, [None, None, sources(0), sources(1)])
