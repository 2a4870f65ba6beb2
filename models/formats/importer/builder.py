"""The operations that converters build graphs from, shared by all file formats."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise, product
from math import prod
from typing import Literal

import numpy as np

from convserve.engine import ops
from convserve.engine.errors import ModelError, require
from convserve.engine.graph import Value
from convserve.engine.ops import Array, Op, Shape
from convserve.engine.window import Pair
from convserve.models.formats.importer.batch import MIXES_BATCH, BatchTracer
from convserve.models.formats.importer.operands import (
    MAX_ELEMENTS,
    MAX_STORED,
    BatchDependent,
    Sizes,
    bounded,
    floats,
    image_size,
)
from convserve.models.formats.importer.program import Constant, OpCall
from convserve.models.formats.importer.untrained import Resample, Standardize


class Builder(BatchTracer):
    call: OpCall
    """The call that is being converted."""

    def __init__(self, batch_sizes: tuple[int, ...], trained: Collection[Constant] = ()) -> None:
        super().__init__(batch_sizes)
        self._trained = {array.ctypes.data for array in trained}
        self._dequantized: dict[int, tuple[Array, Array]] = {}
        """Dequantised weights and their scales, keyed by address, which a transpose or reshape doesn't change."""

    def note_weight_scales(self, weight: Array, scales: Array) -> None:
        """Remembers that a constant was dequantised, so that a layer with this weight becomes a quantised layer."""
        self._dequantized[weight.ctypes.data] = weight, scales

    def apply(self, op: Op, *inputs: Value) -> Value:
        if isinstance(op, ops.Conv | ops.Linear) and (noted := self._dequantized.get(op.weight.ctypes.data)):
            op = _with_weight_scales(op, noted[1])
        return super().apply(op, *inputs)

    def computed(self, operands: Sequence[Value | Sizes]) -> list[Value]:
        """Brings the operands to the same rank, and turns the constants among them into `Constant` nodes."""
        rank = max(map(_rank, operands))
        ranked = [self.with_rank(x, rank) if isinstance(x, Value) else x for x in operands]
        like = next(x for x in ranked if isinstance(x, Value))
        return [
            x if isinstance(x, Value) else self.apply(ops.Constant(self.sample(x, like)), like)
            for x in ranked
        ]

    # Moving data

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        axes = range(len(x.shape))
        order = tuple(axes[axis] for axis in order)
        return x if order == tuple(axes) else self.apply(ops.Transpose(order), x)

    def concat(self, inputs: Sequence[Value], axis: int) -> Value:
        return inputs[0] if len(inputs) == 1 else self.apply(ops.Concat(self.axis(inputs[0], axis)), *inputs)

    def slice(self, x: Value, cuts: dict[int, slice]) -> Value:
        ranges = [range(size) for size in x.shape]
        for axis, cut in cuts.items():
            if self.batch_axis(x) in (axis, axis + len(x.shape)):
                whole = range(
                    self.batch_sizes[0] * x.shape[axis] if len(self.batch_sizes) == 1 else MAX_ELEMENTS
                )
                require(whole[cut] == whole, MIXES_BATCH)
            else:
                ranges[self.axis(x, axis)] = ranges[axis][cut]
        whole_tensor = ranges == [range(size) for size in x.shape]
        return x if whole_tensor else self.apply(ops.Slice(tuple(ranges)), x)

    def split(self, x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
        length = x.shape[self.axis(x, axis)]
        require(sum(sizes) == length and min(sizes) > 0, f"{length} cannot be split into {list(sizes)}")
        return [self.slice(x, {axis: slice(*bounds)}) for bounds in pairwise([0, *accumulate(sizes)])]

    def pad(
        self,
        x: Value,
        widths: dict[int, Pair],
        mode: Literal["constant", "reflect", "edge", "wrap"],
        value: float,
    ) -> Value:
        """Pads the axes in `widths` at their start and end. A negative width crops."""
        widths = {self.axis(x, axis): both for axis, both in widths.items() if both != (0, 0)}
        cuts = {axis: slice(max(-start, 0), min(end, 0) or None) for axis, (start, end) in widths.items()}
        x = self.slice(x, cuts)
        every = [widths.get(axis, (0, 0)) for axis in range(len(x.shape))]
        outwards = tuple((max(start, 0), max(end, 0)) for start, end in every)
        return self.apply(ops.Pad(outwards, mode, value), x) if any(map(any, outwards)) else x

    def expand(self, x: Value, target: Sizes) -> Value:
        shapes = self.shapes(x, np.broadcast_shapes, target)
        x = self.with_rank(x, len(shapes[0]))
        return self._broadcast(x, self.sample_shape(shapes, self.batch_axis(x)))

    def _broadcast(self, x: Value, shape: Shape) -> Value:
        copies = [new // old for new, old in zip(shape, x.shape, strict=True)]
        ones = np.ones(bounded(copies, MAX_STORED), np.float32)
        return x if shape == x.shape else self.apply(ops.Arithmetic("Mul", ones), x)

    # Computing

    def arithmetic(self, operator: ops.Operator, *operands: Value | Sizes | float) -> Value:
        """Applies an operator to two operands, broadcast as numpy does."""
        operands = tuple(np.asarray(x) if isinstance(x, float | int) else x for x in operands)
        rank = max(map(_rank, operands))
        inputs = [self.with_rank(x, rank) for x in operands if isinstance(x, Value)]
        require(len(operands) == 2 and bool(inputs), "it takes two operands, of which one is computed")
        if len(inputs) == 2:
            return self.apply(ops.Arithmetic(operator), *inputs)
        (constant,) = (self.sample(x, inputs[0]) for x in operands if isinstance(x, Sizes))
        first = not isinstance(operands[0], Value) and operator not in ("Add", "Mul")
        # Unless the format says which constants are trained, a scalar counts as a literal and a tensor as a weight.
        trained = constant.size > 1 or operator == "PReLU" or constant.ctypes.data in self._trained
        return self.apply(ops.Arithmetic(operator, constant, first, trained), *inputs)

    def scale(self, x: Value, factor: float, offset: float = 0.0) -> Value:
        x = x if factor == 1 else self.arithmetic("Mul", x, factor)
        return x if offset == 0 else self.arithmetic("Add", x, offset)

    def clip(self, x: Value, low: float, high: float) -> Value:
        # Exporters write a missing bound as the largest float.
        low, high = (bound if abs(bound) < 3e38 else bound * np.inf for bound in (low, high))
        op = ops.RELU if (low, high) == (0, np.inf) else ops.Activation("Clip", min(low, high), high)
        return self.apply(op, x)

    def matmul(self, x: Value, weight: Constant) -> Value:
        """`x @ weight`."""
        if weight.ndim == 1:
            return self.view(self.matmul(x, weight[:, None]), x.shape[:-1])
        if prod(weight.shape[:-2]) != 1:
            raise ModelError(f"its weight has shape {list(weight.shape)}, which is not a single matrix")
        self.axis(x, -1)
        x = self.with_rank(x, max(len(x.shape), weight.ndim))
        return self.apply(ops.Linear(floats(weight).reshape(weight.shape[-2:]).T, None), x)

    def product(self, a: Value | Sizes, b: Value | Sizes) -> Value:
        """`a @ b` for each sample, where neither operand is a layer's weight. The leading axes broadcast."""
        require(min(_rank(a), _rank(b)) > 1, "one of its operands is a vector, not a single matrix")
        matrices = self.computed([a, b])
        for x, axis in product(matrices, (-2, -1)):
            self.axis(x, axis)
        heads = np.broadcast_shapes(*(x.shape[:-2] for x in matrices))
        return self.apply(ops.MatMul(), *(self._broadcast(x, (*heads, *x.shape[-2:])) for x in matrices))

    def resample(self, x: Value, rows: Constant, columns: Constant) -> Value:
        """Resizes an image by a matrix for each axis, of shape [new size, old size]."""
        for matrix in (columns, rows):
            x = self.transpose(self.apply(Resample(floats(matrix), None), x), (0, 1, 3, 2))
        return x

    def layer_norm(
        self, x: Value, axis: int, scale: Constant | None, bias: Constant | None, epsilon: float
    ) -> Value:
        """Normalises over `axis` and all the axes after it together. The weights are flat."""
        axis = self.axis(x, axis)
        size = prod(x.shape[axis:])
        kind, weight = (Standardize, np.ones(size)) if scale is None else (ops.LayerNorm, scale)
        op = kind(floats(weight), None if bias is None else floats(bias), axis, epsilon)
        return self.view(self.apply(op, self.view(x, (*x.shape[:axis], size))), x.shape)

    def pool(self, x: Value, op: ops.Pool) -> Value:
        window = op.window
        covers_image = window.size == window.span == image_size(x) and not any(window.padding)
        return self.apply(ops.Reduce(op.kind, (2, 3)) if covers_image else op, x)

    def reduce(self, kind: Literal["Max", "Avg", "Sum"], x: Value, axes: Sequence[int], keep: bool) -> Value:
        """Reduces over `axes`. An empty list means every axis."""
        inner = tuple(sorted({self.axis(x, axis) for axis in axes or range(len(x.shape))}))
        y = self.apply(ops.Reduce("Max" if kind == "Max" else "Avg", inner), x)
        if kind == "Sum":
            y = self.scale(y, prod(x.shape[axis] for axis in inner))
        return (
            y
            if keep
            else self.reshape(y, lambda shape: [n for axis, n in enumerate(shape) if axis not in inner])
        )


def _with_weight_scales(op: ops.Conv | ops.Linear, scales: Array) -> Op:
    """The layer as a quantised one, if its weights are eight-bit values times a scale for each output channel."""
    if scales.size not in (1, len(op.weight)) or not (scales > 0).all():
        return op
    scales = np.resize(scales, len(op.weight))
    steps = op.weight_steps(scales)
    if not np.array_equal(steps.T * scales, op.weight.T):
        return op
    lowest, highest = steps.min(initial=0), steps.max(initial=0)
    if lowest >= -128 and highest <= 127:
        return replace(op, weight_scales=scales)
    return replace(op, uint8_weight_scales=scales) if highest - lowest <= 255 else op


def _rank(x: Value | Sizes | float) -> int:
    return (
        len(x.shape) if isinstance(x, Value) else np.ndim(x.arrays[0] if isinstance(x, BatchDependent) else x)
    )
