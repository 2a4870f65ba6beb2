"""Records ops for converters, and holds the rule that no op may mix or move the batch.

A file speaks of whole batches and our graph of one sample. So whatever a file computes from the batch size is
computed for each of `Builder.batch_sizes`, and has to mean the same for a sample at all of them.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any, Literal

import numpy as np

from convserve.engine import ops
from convserve.engine.errors import ModelError
from convserve.engine.graph import Value
from convserve.engine.ops import Op, Shape, require
from convserve.engine.tracer import Tracer
from convserve.engine.window import Pair
from convserve.models.importer.operands import (
    MAX_ELEMENTS,
    BatchDependent,
    Sizes,
    bounded,
    floats,
    image_size,
    integers,
)
from convserve.models.importer.program import Constant
from convserve.models.importer.untrained import Resample, Standardize

MIXES_BATCH = "it mixes or moves the batch axis"


class Builder:
    def __init__(self, batch_sizes: tuple[int, ...], trained: Collection[Constant] = ()) -> None:
        self.tracer = Tracer()
        self.batch_sizes = batch_sizes
        self.layer = ""
        """The name under which ops are recorded."""
        self._trained = {array.ctypes.data for array in trained}

    def apply(self, op: Op, *inputs: Value) -> Value:
        bounded(op.output_shape(*(value.shape for value in inputs)))
        return self.tracer.apply(self.layer, op, *inputs)

    # Shapes and the batch

    def fold(self, function: Callable[..., Any], *operands: Sizes | None) -> list[Sizes]:
        """Computes at load, from constants, the array or list of arrays that `function` returns."""
        varies = any(isinstance(operand, BatchDependent) for operand in operands)
        runs = []
        for probe in range(len(self.batch_sizes) if varies else 1):
            result = function(*(x.arrays[probe] if isinstance(x, BatchDependent) else x for x in operands))
            runs.append([np.asarray(array) for array in (result if isinstance(result, list) else [result])])
        return [_merged(arrays) for arrays in zip(*runs, strict=True)]

    def shape(self, x: Value) -> Sizes:
        return _merged([np.array([batch, *x.shape[1:]], np.int64) for batch in self.batch_sizes])

    def sample_shape(self, x: Value, function: Callable[..., Sequence[int]], *operands: Sizes) -> Shape:
        """One sample of the shape that `function(x's shape, *operands)` gives for a batch."""

        def for_batch(shape: Constant, *arrays: Constant) -> Constant:
            try:
                return np.array(function(tuple(integers(shape)), *map(integers, arrays)))
            except ModelError as error:
                raise ModelError(f"at batch size {shape[0]}, {error}") from None

        (shapes,) = self.fold(for_batch, self.shape(x), *operands)
        arrays = shapes.arrays if isinstance(shapes, BatchDependent) else [shapes] * len(self.batch_sizes)
        sample = integers(arrays[0])[1:]
        for batch, array in zip(self.batch_sizes, arrays, strict=True):
            require(integers(array) == [batch, *sample], MIXES_BATCH)
        return 1, *sample

    def axis(self, x: Value, axis: int) -> int:
        """The same axis, counted from the front. It may not be the batch."""
        rank = len(x.shape)
        require(-rank <= axis < rank, f"axis {axis} lies outside a tensor of {rank} axes")
        require(axis % rank > 0, MIXES_BATCH)
        return axis % rank

    # Moving data

    def view(self, x: Value, shape: Shape) -> Value:
        return x if shape == x.shape else self.apply(ops.Reshape(shape), x)

    def reshape(self, x: Value, function: Callable[..., Sequence[int]], *operands: Sizes) -> Value:
        return self.view(x, self.sample_shape(x, function, *operands))

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        require(order[0] in (0, -len(x.shape)), MIXES_BATCH)
        order = (0, *(self.axis(x, axis) for axis in order[1:]))
        return x if order == tuple(range(len(x.shape))) else self.apply(ops.Transpose(order), x)

    def concat(self, inputs: Sequence[Value], axis: int) -> Value:
        return inputs[0] if len(inputs) == 1 else self.apply(ops.Concat(self.axis(inputs[0], axis)), *inputs)

    def slice(self, x: Value, cuts: dict[int, slice]) -> Value:
        ranges = [range(size) for size in x.shape]
        for axis, cut in cuts.items():
            if axis in (0, -len(x.shape)):
                whole = range(self.batch_sizes[0] if len(self.batch_sizes) == 1 else MAX_ELEMENTS)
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
        """A negative width crops."""
        widths = {self.axis(x, axis): both for axis, both in widths.items() if both != (0, 0)}
        cuts = {axis: slice(max(-start, 0), min(end, 0) or None) for axis, (start, end) in widths.items()}
        x = self.slice(x, cuts)
        every = [widths.get(axis, (0, 0)) for axis in range(len(x.shape))]
        outwards = tuple((max(start, 0), max(end, 0)) for start, end in every)
        return self.apply(ops.Pad(outwards, mode, value), x) if any(map(any, outwards)) else x

    def expand(self, x: Value, target: Sizes) -> Value:
        shape = bounded(self.sample_shape(x, np.broadcast_shapes, target))
        x = self._with_rank(x, len(shape))
        ones = np.ones([new // old for new, old in zip(shape, x.shape, strict=True)], np.float32)
        return x if shape == x.shape else self.apply(ops.Arithmetic("Mul", ones), x)

    # Computing

    def arithmetic(self, operator: ops.Operator, *operands: Value | Constant | float) -> Value:
        """Of two operands, broadcast as numpy does."""
        rank = max(len(x.shape) for x in operands if not isinstance(x, float | int))
        inputs = [self._with_rank(x, rank) for x in operands if isinstance(x, Value)]
        constants = [np.asarray(x, np.float32) for x in operands if not isinstance(x, Value)]
        require(len(operands) == 2 and bool(inputs), "it takes two operands, of which one is computed")
        if not constants:
            return self.apply(ops.Arithmetic(operator), *inputs)
        constant = constants[0].reshape((1,) * (rank - constants[0].ndim) + constants[0].shape)
        require(len(constant) == 1, "its constant differs from one sample of the batch to the next")
        first = not isinstance(operands[0], Value) and operator not in ("Add", "Mul")
        # Where the format does not say, a lone number is taken for a literal and a tensor for a weight.
        trained = constant.size > 1 or operator == "PReLU" or constant.ctypes.data in self._trained
        return self.apply(ops.Arithmetic(operator, constant, first, trained), *inputs)

    def scale(self, x: Value, factor: float, offset: float = 0.0) -> Value:
        x = x if factor == 1 else self.arithmetic("Mul", x, factor)
        return x if offset == 0 else self.arithmetic("Add", x, offset)

    def clip(self, x: Value, low: float, high: float) -> Value:
        # Exporters write an open end as the largest float.
        low, high = (bound if abs(bound) < 3e38 else bound * np.inf for bound in (low, high))
        op = ops.RELU if (low, high) == (0, np.inf) else ops.Activation("Clip", min(low, high), high)
        return self.apply(op, x)

    def matmul(self, x: Value, weight: Constant) -> Value:
        """`x @ weight`."""
        if weight.ndim == 1:
            return self.view(self.matmul(x, weight[:, None]), x.shape[:-1])
        if prod(weight.shape[:-2]) != 1:
            raise ModelError(f"its weight has shape {list(weight.shape)}, and is no single matrix")
        self.axis(x, -1)
        x = self._with_rank(x, max(len(x.shape), weight.ndim))
        return self.apply(ops.Linear(floats(weight).reshape(weight.shape[-2:]).T, None), x)

    def resample(self, x: Value, rows: Constant, columns: Constant) -> Value:
        """Each matrix, [new size, old size], mixes an image along one axis."""
        for matrix in (columns, rows):
            x = self.transpose(self.apply(Resample(floats(matrix), None), x), (0, 1, 3, 2))
        return x

    def layer_norm(
        self, x: Value, axis: int, scale: Constant | None, bias: Constant | None, epsilon: float
    ) -> Value:
        """Over `axis` and all the axes after it, as one. The weights are flat."""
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
        """No axes means all of them."""
        require(bool(axes), MIXES_BATCH)
        inner = tuple(sorted({self.axis(x, axis) for axis in axes}))
        y = self.apply(ops.Reduce("Max" if kind == "Max" else "Avg", inner), x)
        if kind == "Sum":
            y = self.scale(y, prod(x.shape[axis] for axis in inner))
        kept = tuple(size for axis, size in enumerate(y.shape) if keep or axis not in inner)
        return self.view(y, kept)

    def _with_rank(self, x: Value, rank: int) -> Value:
        """Broadcasting puts new axes in front, which leaves the batch first only if it is always 1."""
        require(len(x.shape) == rank or self.batch_sizes == (1,), MIXES_BATCH)
        return self.view(x, (1,) * (rank - len(x.shape)) + x.shape)


def _merged(arrays: Sequence[Constant]) -> Sizes:
    alike = all(np.array_equal(array, arrays[0]) for array in arrays[1:])
    return arrays[0] if alike else BatchDependent(tuple(arrays))
