"""For each op, how the gradient of its output becomes the gradient of one of its inputs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import product
from math import prod

import numpy as np

from convserve.engine import ops
from convserve.engine.errors import InputError
from convserve.engine.gradients.ops import DIFFERENTIABLE, ActivationGradient, LayerNormGradient
from convserve.engine.graph import Node, Value
from convserve.engine.ops import Arithmetic, Array, Shape
from convserve.engine.window import Window

Emit = Callable[..., Value]
"""Records an op and its inputs, and returns its output."""

_ADD, _SUB, _MUL = Arithmetic("Add"), Arithmetic("Sub"), Arithmetic("Mul")
_WHERE_POSITIVE = ActivationGradient(ops.RELU)


def input_gradient(emit: Emit, node: Node, index: int, dy: Value) -> Value:
    """The gradient of the node's input at `index`. Raises InputError for an op that has no rule."""
    x, y = node.inputs[index], node.output
    match op := node.op:
        case ops.Conv(weight, _, window, groups):
            return _spread(emit, dy, weight, window, groups, x.shape)
        case ops.Linear(weight):
            return emit(ops.Linear(weight.T, None), dy)
        case ops.BatchNorm(use_global_stats=True):
            gain = op.gain
            return emit(Arithmetic("Mul", gain.reshape(1, -1, *[1] * len(x.shape[2:]))), dy)
        case ops.LayerNorm():
            return _layer_norm(emit, op, dy, x)
        case ops.Activation(function) if function in DIFFERENTIABLE:
            # A ReLU's slope follows from its output, so its input need not be stored and it can stay fused.
            return emit(ActivationGradient(op), dy, y if op in (ops.RELU, ops.RELU6) else x)
        case Arithmetic(operator) if operator in ("Add", "Sub", "Mul", "Div"):
            return _sum_to(emit, _arithmetic(emit, node, op, index, dy), x.shape)
        case ops.Pool("Avg", window):
            shares = emit(Arithmetic("Div", op.divisors(x.shape)[None, None]), dy)
            return _spread_each(emit, shares, np.ones(window.size, np.float32), window, x.shape)
        case ops.Pool("Max", window):
            return _max_pool(emit, window, dy, x, y)
        case ops.Reduce("Avg", axes):
            pooled = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
            return emit(Arithmetic("Mul", np.full(pooled, 1 / prod(pooled), np.float32)), dy)
        case ops.Reduce("Max"):  # equal maxima share the gradient
            ones = emit(ops.Constant(np.ones(x.shape, np.float32)), x)
            maxima = emit(_SUB, ones, emit(_WHERE_POSITIVE, ones, emit(_SUB, y, x)))
            return emit(_MUL, maxima, emit(Arithmetic("Div"), dy, _sum_to(emit, maxima, y.shape)))
        case ops.Softmax(axis, log=False):
            weighted = emit(_MUL, dy, y)
            whole = _sum_to(emit, weighted, (*y.shape[:axis], 1, *y.shape[axis + 1 :]))
            return emit(_SUB, weighted, emit(_MUL, y, whole))
        case ops.Quantize(scale, zero_point):
            # The straight-through estimator: rounding passes the gradient on, and only clipping stops it.
            inside = ops.Activation("Clip", (-0.5 - zero_point) * scale, (255.5 - zero_point) * scale)
            return emit(ActivationGradient(inside), dy, x)
        case ops.DynamicQuantize():  # its range holds every element, so none is clipped
            return dy
        case ops.Reshape():
            return emit(ops.Reshape(x.shape), dy)
        case ops.Transpose(order):
            return emit(ops.Transpose(tuple(np.argsort(order).tolist())), dy)
        case ops.Concat(axis):
            start = sum(shape[axis] for shape in node.input_shapes[:index])
            return _cut(emit, dy, [start * (each == axis) for each in range(len(x.shape))], x.shape)
        case ops.Pad(widths, "constant"):
            return _cut(emit, dy, [before for before, _ in widths], x.shape)
        case ops.Slice(ranges) if all(kept.step == 1 for kept in ranges):
            margins = ((kept.start, size - kept.stop) for kept, size in zip(ranges, x.shape, strict=True))
            return emit(ops.Pad(tuple(margins)), dy)
    raise _no_rule(node)


def total(emit: Emit, terms: Sequence[Value]) -> Value:
    return reduce(lambda a, b: emit(_ADD, a, b), terms)


def _no_rule(node: Node) -> InputError:
    return InputError(f"gradients cannot pass through the layer {node.name} ({node.op.type})")


def _arithmetic(emit: Emit, node: Node, op: Arithmetic, index: int, dy: Value) -> Value:
    """The gradient of one operand, before it is summed over the axes along which that was broadcast."""
    is_second = index == 1 or (op.constant is not None and op.constant_first)
    others = node.inputs[:index] + node.inputs[index + 1 :]
    match op.operator, is_second:
        case ("Add", _) | ("Sub", False):
            return dy
        case "Sub", True:
            return _times(emit, dy, -1)
        case ("Mul", _) | ("Div", False):
            return emit(Arithmetic(op.operator, op.constant), dy, *others)
    return _times(emit, emit(Arithmetic("Div"), emit(_MUL, dy, node.output), node.inputs[index]), -1)


def _layer_norm(emit: Emit, op: ops.LayerNorm, dy: Value, x: Value) -> Value:
    order = list(range(len(x.shape)))
    order[1], order[op.axis] = op.axis, 1

    def swap(value: Value) -> Value:
        return value if op.axis == 1 else emit(ops.Transpose(tuple(order)), value)

    return swap(emit(LayerNormGradient(replace(op, axis=1)), swap(dy), swap(x)))


def _max_pool(emit: Emit, window: Window, dy: Value, x: Value, y: Value) -> Value:
    """Goes through the window's positions in order, and gives the whole gradient to the first maximum."""
    top, left = window.padding[:2]
    below, right = (max(extra, 0) for extra in _overhang(window, y.shape, x.shape))
    padded = emit(ops.Pad(((0, 0), (0, 0), (top, below), (left, right)), value=-np.inf), x)
    terms = []
    for tap in product(*map(range, window.size)):
        seen = emit(ops.Slice((range(1), range(x.shape[1]), *window.under(tap, y.shape[2:]))), padded)
        rest = emit(_WHERE_POSITIVE, dy, emit(_SUB, y, seen))
        only_this = np.zeros(window.size, np.float32)
        only_this[tap] = 1
        terms.append(_spread_each(emit, emit(_SUB, dy, rest), only_this, window, x.shape))
        dy = rest
    return total(emit, terms)


def _spread(emit: Emit, dy: Value, weight: Array, window: Window, groups: int, shape: Shape) -> Value:
    """A convolution's input gradient: sends each output's gradient back to the inputs under its window."""
    below, right = _overhang(window, dy.shape, shape)
    window = replace(window, padding=(*window.padding[:2], max(below, 0), max(right, 0)))
    return emit(ops.ConvTranspose(weight, None, window, groups, (max(-below, 0), max(-right, 0))), dy)


def _spread_each(emit: Emit, dy: Value, taps: Array, window: Window, shape: Shape) -> Value:
    """`_spread` with the same depthwise filter for every channel."""
    return _spread(emit, dy, np.tile(taps, (shape[1], 1, 1, 1)), window, shape[1], shape)


def _overhang(window: Window, output: Shape, image: Shape) -> list[int]:
    """How far the last window reaches below the image, and to its right. Negative if it stops short."""
    return [
        (output[2 + i] - 1) * window.stride[i] + window.span[i] - window.padding[i] - image[2 + i]
        for i in (0, 1)
    ]


def _sum_to(emit: Emit, value: Value, shape: Shape) -> Value:
    """Sums over the axes along which `shape` was broadcast."""
    axes = tuple(axis for axis, size in enumerate(shape) if size != value.shape[axis])
    if not axes:
        return value
    return _times(emit, emit(ops.Reduce("Avg", axes), value), prod(value.shape) // prod(shape))


def _times(emit: Emit, value: Value, factor: float) -> Value:
    return emit(Arithmetic("Mul", np.full([1] * len(value.shape), factor, np.float32)), value)


def _cut(emit: Emit, value: Value, starts: Sequence[int], shape: Shape) -> Value:
    return emit(ops.Slice(tuple(range(at, at + size) for at, size in zip(starts, shape, strict=True))), value)
