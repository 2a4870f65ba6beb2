"""Rewrites each arithmetic layer as the op of the kernel that will compute it, with nothing fused yet."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convserve.engine import ops
from convserve.engine.cuda import layout
from convserve.engine.cuda.masks import beyond_fp16, maskable
from convserve.engine.cuda.ops import Affine, Elementwise, ResNetUnit, TransposedUnit, convolution_op
from convserve.engine.cuda.passes.assign_types import Assignment
from convserve.engine.cuda.passes.lower_moves import broadcast
from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Op, Shape
from convserve.engine.rewriter import Rewriter, graph_pass


@graph_pass
def lower_ops(node: Node, rewriter: Rewriter) -> Value | None:
    def emit(op: Op, *inputs: Value) -> Value:
        return rewriter.emit(op, *inputs, layers=node.layers)

    def is_mask(addend: ops.Array | None) -> bool:
        """Whether it is a huge constant that masks a softmax or maximum. In an epilogue it would count as overflow."""
        return beyond_fp16(addend) and node.output in maskable(rewriter.original)

    x, shape = node.inputs[0], node.output.shape
    match op := node.op:
        case (ops.Conv() as conv) | ResNetUnit(conv) if conv.bias is not None and is_mask(conv.bias):
            mask = ops.Arithmetic("Add", conv.bias.reshape(1, -1, *[1] * len(shape[2:])))
            return rewriter.emit(Elementwise(mask), emit(convolution_op(replace(conv, bias=None)), x))
        case ops.Conv():
            return emit(convolution_op(op), x)
        case ops.ConvTranspose(weight, None, groups=groups) if groups > 1 and weight.shape[1] == 1:
            return None  # a depthwise convolution's input gradient, which has its own kernel in fp16
        case ops.ConvTranspose():
            return _lower_transposed(node, rewriter)
        case ops.BatchNorm():
            scale = op.gain
            return emit(Elementwise(epilogue=(Affine(scale, op.bias - op.mean * scale),)), x)
        case ops.Activation() | ops.Quantize():
            return emit(Elementwise(epilogue=(op,)), x)
        case ops.Arithmetic():
            if not is_mask(op.constant) and (affine := _as_affine(op, x.shape)):
                return emit(Elementwise(epilogue=(affine,)), x)
            return emit(Elementwise(op), *(_broadcast(value, shape, rewriter) for value in node.inputs))
    return None


def _broadcast(value: Value, shape: Shape, rewriter: Rewriter) -> Value:
    """The elementwise kernel can broadcast one pixel over an image. Any other broadcast is materialised."""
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


def _lower_transposed(node: Node, rewriter: Rewriter) -> Value | None:
    """Without a stride it is a plain convolution, with its filter flipped. `split_phases` takes the others."""
    op, x = node.op, node.inputs[0]
    if not isinstance(op, ops.ConvTranspose):
        return None
    in_channels, _, *size = op.weight.shape
    by_group = op.weight.reshape(op.groups, in_channels // op.groups, -1, *size)
    weight = by_group.swapaxes(1, 2).reshape(-1, in_channels // op.groups, *size)
    reach = np.add(op.window.span * 2, (0, 0, *op.output_padding)) - 1
    padding = tuple((reach - op.window.padding).tolist())
    if op.window.stride == (1, 1) and min(padding) >= 0:
        flipped = ops.Conv(weight[..., ::-1, ::-1], op.bias, replace(op.window, padding=padding), op.groups)
        return rewriter.emit(convolution_op(flipped), x, layers=node.layers)
    unit = TransposedUnit(ops.Conv(weight, op.bias, op.window, op.groups), node.output.shape)
    return rewriter.emit(unit, x, layers=node.layers)


def lower_fp32_transposed(graph: Graph, assignment: Assignment) -> Graph:
    """Lowers the depthwise transposed convolutions that are to run in fp32, since their own kernel has only fp16."""
    return Rewriter(graph).apply(
        lambda node, rewriter: _lower_transposed(node, rewriter) if assignment.wants_fp32(node) else None
    )
