"""Tracks the batch axis through a file's tensors, and refuses any op that would mix samples.

A file's shapes describe whole batches. Our graph's describe one sample, with the batch as the first axis. So whatever
a file computes from the batch size is computed for each of `batch_sizes`, and must mean the same for one sample at
all of them.

A file may also move the batch to another axis, or merge windows into it. Such a tensor is `Displaced`: the graph
stores it with an extra leading axis, and `lifting` adjusts the ops on it. In a file exported at batch 1, every tensor
belongs to the one sample, so no axis counts as the batch and an op may use any of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from convserve.engine import ops
from convserve.engine.errors import ModelError, require
from convserve.engine.graph import Value
from convserve.engine.ops import Op, Shape
from convserve.engine.tracer import Tracer
from convserve.models.formats.importer.lifting import IMAGE_OPS, lifted, side_by_side, uses_first_axis
from convserve.models.formats.importer.operands import BatchDependent, Sizes, bounded, floats, integers
from convserve.models.formats.importer.program import Constant

MIXES_BATCH = "it mixes or moves the batch axis"


@dataclass(frozen=True, eq=False, kw_only=True)
class Displaced(Value):
    """A file's tensor whose first axis is not just the batch. Its `shape` is the file's for one sample."""

    source: Value
    """The graph's value, which has the same elements in the same order."""
    axis: int | None
    """The axis that grows with the batch, one sample after another. None in a file exported at batch 1."""


class BatchTracer:
    def __init__(self, batch_sizes: tuple[int, ...]) -> None:
        self.tracer = Tracer()
        self.batch_sizes = batch_sizes
        self.layer = ""
        """The name under which ops are recorded."""
        self._lifted: dict[Value, Value] = {}

    def apply(self, op: Op, *inputs: Value) -> Value:
        """Records an op whose axes are numbered as in the file. Reshapes must use `view` or `reshape` instead."""
        axis, *others = map(self.batch_axis, inputs)
        require(all(other == axis for other in others), MIXES_BATCH)
        if not any(isinstance(x, Displaced) for x in inputs) and not uses_first_axis(op, inputs[0].shape):
            return self._record(op, *inputs)
        if isinstance(op, IMAGE_OPS):
            require(not axis, MIXES_BATCH)
            (x,) = inputs
            shape = x.shape[0], *op.output_shape((1, *x.shape[1:]))[1:]
            images = self._stored(x, (1, prod(x.shape[:2]), *x.shape[2:]))
            return self._placed(self._record(side_by_side(op, x.shape[0]), images), shape, axis)
        if isinstance(op, ops.Transpose) and axis is not None:
            axis = op.order.index(axis)
        y = self._record(lifted(op), *map(self._lift, inputs))
        return self._placed(y, y.shape[1:], axis)

    def output(self, name: str, x: Value) -> Value:
        """The graph's value for a file's output. If a batch-1 file has dropped the batch axis, it is put back."""
        if not isinstance(x, Displaced):
            return x
        require(x.axis is None, f"output {name} has the batch axis moved, or mixed with another")
        self.layer = name
        return self._lift(x)

    # Shapes and constants

    def batch_axis(self, x: Value) -> int | None:
        return None if self.batch_sizes == (1,) else x.axis if isinstance(x, Displaced) else 0

    def axis(self, x: Value, axis: int) -> int:
        """Makes a negative axis positive. Refuses the batch axis."""
        rank = len(x.shape)
        require(-rank <= axis < rank, f"axis {axis} lies outside a tensor of {rank} axes")
        require(axis % rank != self.batch_axis(x), MIXES_BATCH)
        return axis % rank

    def fold(self, function: Callable[..., Any], *operands: Sizes | None) -> list[Sizes]:
        """Calls `function` on constants at load, once for each batch size if any of them depends on it."""
        varies = any(isinstance(operand, BatchDependent) for operand in operands)
        runs = []
        for probe in range(len(self.batch_sizes) if varies else 1):
            result = function(*(x.arrays[probe] if isinstance(x, BatchDependent) else x for x in operands))
            runs.append([np.asarray(array) for array in (result if isinstance(result, list) else [result])])
        return [_merged(arrays) for arrays in zip(*runs, strict=True)]

    def shape(self, x: Value) -> Sizes:
        axis = self.batch_axis(x)
        return _merged([np.array(_batched(x.shape, axis, batch), np.int64) for batch in self.batch_sizes])

    def shapes(self, x: Value, function: Callable[..., Sequence[int]], *operands: Sizes) -> list[Shape]:
        """What `function(x's shape, *operands)` gives at each batch size."""
        shapes = []
        for batch, *arrays in zip(
            self.batch_sizes, *map(self._probes, (self.shape(x), *operands)), strict=True
        ):
            shape, *lists = map(integers, arrays)
            try:
                shapes.append(tuple(function(tuple(shape), *lists)))
            except ModelError as error:
                raise ModelError(f"at batch size {batch}, {error}") from None
        return shapes

    def sample_shape(self, shapes: Sequence[Shape], axis: int | None) -> Shape:
        """One sample's shape, from the shapes at each batch size. Only `axis` may grow with the batch."""
        sample = tuple(n // self.batch_sizes[0] if i == axis else n for i, n in enumerate(shapes[0]))
        require(list(shapes) == [_batched(sample, axis, batch) for batch in self.batch_sizes], MIXES_BATCH)
        return bounded(sample)

    def sample(self, x: Sizes, like: Value) -> Constant:
        """One sample of a constant that is broadcast against `like`. A file may have repeated it for the batch."""
        rank, axis = len(like.shape), self.batch_axis(like)
        arrays = [array.reshape((1,) * (rank - array.ndim) + array.shape) for array in self._probes(x)]
        if axis is None or (arrays[0].shape[axis] == 1 and not isinstance(x, BatchDependent)):
            return floats(arrays[0])
        first = arrays[0].take(range(like.shape[axis]), axis, mode="clip")
        require(
            all(
                np.array_equal(array, np.concatenate([first] * batch, axis))
                for batch, array in zip(self.batch_sizes, arrays, strict=True)
            ),
            "its constant depends on the batch size"
            if isinstance(x, BatchDependent)
            else "its constant differs from one sample of the batch to the next",
        )
        return floats(first)

    # Reshaping

    def view(self, x: Value, shape: Shape) -> Value:
        """Reshapes the axes after the batch's. `shape` is one sample's."""
        axis = self.batch_axis(x)
        require(axis is None or shape[: axis + 1] == x.shape[: axis + 1], MIXES_BATCH)
        return self._placed(x, shape, axis)

    def reshape(self, x: Value, function: Callable[..., Sequence[int]], *operands: Sizes) -> Value:
        """Reshapes to `function(x's shape, *operands)`, which is for the whole batch."""
        shapes, axis = self.shapes(x, function, *operands), self.batch_axis(x)
        if axis is not None:  # samples stay apart only if the axes before the batch keep their total size
            before, new = prod(x.shape[:axis]), shapes[-1]
            axis = next((i for i, n in enumerate(new) if prod(new[:i]) == before and n > 1), None)
            require(axis is not None, MIXES_BATCH)
        return self._placed(x, self.sample_shape(shapes, axis), axis)

    def with_rank(self, x: Value, rank: int) -> Value:
        """Adds axes in front, as broadcasting does."""
        axis, added = self.batch_axis(x), rank - len(x.shape)
        return self._placed(x, (1,) * added + x.shape, None if axis is None else axis + added)

    def _placed(self, x: Value, shape: Shape, axis: int | None) -> Value:
        """Reinterprets the elements of `x` as a file's tensor with this shape and batch axis."""
        if shape[:1] == (1,) and not axis:
            return self._stored(x, shape)
        if isinstance(x, Displaced) and (x.shape, x.axis) == (shape, axis):
            return x
        require(prod(shape) == prod(x.shape), f"{list(x.shape)} cannot be reshaped to {list(shape)}")
        return Displaced(x.name, shape, source=x.source if isinstance(x, Displaced) else x, axis=axis)

    def _stored(self, x: Value, shape: Shape) -> Value:
        """The graph's value that has the elements of `x` in this shape."""
        x = x.source if isinstance(x, Displaced) else x
        return x if shape == x.shape else self._record(ops.Reshape(shape), x)

    def _lift(self, x: Value) -> Value:
        """`x` with an extra leading axis. It is cached, since a pattern like x · sigmoid(x) must see one value."""
        if x not in self._lifted:
            self._lifted[x] = self._stored(x, (1, *x.shape))
        return self._lifted[x]

    def _record(self, op: Op, *inputs: Value) -> Value:
        bounded(op.output_shape(*(value.shape for value in inputs)))
        return self.tracer.apply(self.layer, op, *inputs)

    def _probes(self, x: Sizes) -> Sequence[Constant]:
        return x.arrays if isinstance(x, BatchDependent) else [x] * len(self.batch_sizes)


def _batched(shape: Shape, axis: int | None, batch: int) -> Shape:
    return tuple(size * batch if index == axis else size for index, size in enumerate(shape))


def _merged(arrays: Sequence[Constant]) -> Sizes:
    alike = all(np.array_equal(array, arrays[0]) for array in arrays[1:])
    return arrays[0] if alike else BatchDependent(tuple(arrays))
