"""Adjusts an op for a tensor whose first axis is not just the batch, as when a file merges windows into it.

The graph stores such a tensor with an extra leading axis. "Lifting" an op shifts its axes to match.
"""

from dataclasses import replace

import numpy as np

from convserve.engine import ops
from convserve.engine.ops import Op, Shape

IMAGE_OPS = (ops.Conv, ops.ConvTranspose, ops.BatchNorm, ops.Pool, ops.Resize)
"""The ops that need their input as [batch, channels, ...], and so cannot be lifted."""


def uses_first_axis(op: Op, shape: Shape) -> bool:
    """Whether an op would work along the first axis of such an input. If so, it must be lifted."""
    match op:
        case ops.Concat(axis) | ops.Softmax(axis) | ops.LayerNorm(axis=axis) | ops.Reduce(axes=(axis, *_)):
            return axis == 0
        case ops.Transpose(order):
            return order[0] != 0
        case ops.Pad(widths):
            return any(widths[0])
        case ops.Arithmetic(constant=np.ndarray() as array) | ops.Constant(array):
            return len(array) != 1
        case ops.Linear():
            return len(shape) == 1
        case ops.MatMul():
            return len(shape) == 2
    return False


def lifted(op: Op) -> Op:
    """The same op for tensors with an extra leading axis. For the `IMAGE_OPS`, use `side_by_side`."""
    match op:
        case ops.Concat() | ops.Softmax() | ops.LayerNorm():
            return replace(op, axis=op.axis + 1)
        case ops.Reduce(axes=axes):
            return replace(op, axes=tuple(axis + 1 for axis in axes))
        case ops.Transpose(order):
            return ops.Transpose((0, *(axis + 1 for axis in order)))
        case ops.Slice(ranges):
            return ops.Slice((range(1), *ranges))
        case ops.Pad(widths):
            return replace(op, widths=((0, 0), *widths))
        case ops.Arithmetic(constant=np.ndarray() as constant):
            return replace(op, constant=constant[None])
        case ops.Constant(array):
            return ops.Constant(array[None])
    return op


def side_by_side(op: Op, count: int) -> Op:
    """Adapts one of the `IMAGE_OPS` to `count` images that are stacked along the channels of a single image."""
    match op:
        case ops.Conv() | ops.ConvTranspose():
            bias = None if op.bias is None else np.tile(op.bias, count)
            if isinstance(op, ops.Conv):
                scales = None if op.weight_scales is None else np.tile(op.weight_scales, count)
                op = replace(op, weight_scales=scales, uint8_weight_scales=None)
            return replace(
                op, weight=np.concatenate([op.weight] * count), bias=bias, groups=op.groups * count
            )
        case ops.BatchNorm():
            scale, bias, mean, variance = (np.tile(x, count) for x in (*op.parameters, *op.statistics))
            return ops.BatchNorm(scale, bias, mean, variance, op.epsilon)
    return op
