"""Converters for the ONNX operators that read shapes or move data."""

from functools import partial
from math import prod
from typing import Literal

import numpy as np

from convserve.engine.errors import ModelError, require
from convserve.engine.graph import Value
from convserve.engine.ops import Shape
from convserve.models.formats.importer.batch import MIXES_BATCH
from convserve.models.formats.importer.builder import Builder
from convserve.models.formats.importer.operands import (
    Ints,
    Sizes,
    image_size,
    integers,
    integers_or,
    pair,
    reshaped,
    unsqueezed,
)
from convserve.models.formats.importer.program import Constant, Program

_MAX_COPIES = 256
_MAX_RUNS = 16


def shape(b: Builder, x: Value, *, start: int = 0, end: int | None = None) -> list[Sizes]:
    return b.fold(lambda sizes: sizes[start:end], b.shape(x))


def size(b: Builder, x: Value) -> list[Sizes]:
    return b.fold(np.prod, b.shape(x))


def reshape(b: Builder, x: Value, target: Sizes, *, allowzero: int = 0) -> Value:
    return b.reshape(x, partial(reshaped, zero_copies=not allowzero), target)


def flatten(b: Builder, x: Value, *, axis: int = 1) -> Value:
    return b.reshape(x, lambda shape: (prod(shape[:axis]), prod(shape[axis:])))


def squeeze(b: Builder, x: Value, along: Constant | None = None, *, axes: Ints = ()) -> Value:
    def squeezed(shape: Shape) -> Shape:
        return np.broadcast_to(0, shape).squeeze(tuple(integers_or(along, axes)) or None).shape

    return b.reshape(x, squeezed)


def unsqueeze(b: Builder, x: Value, along: Constant | None = None, *, axes: Ints = ()) -> Value:
    return b.reshape(x, partial(unsqueezed, axes=integers_or(along, axes)))


def transpose(b: Builder, x: Value, *, perm: Ints = ()) -> Value:
    return b.transpose(x, perm or range(len(x.shape))[::-1])


def depth_to_space(b: Builder, x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    """torch's pixel shuffle. The mode says whether a block's place or the depth varies slowest in the channels."""
    (height, width), depth = image_size(x), x.shape[1] // blocksize**2
    if mode == "DCR":
        parts, order = (blocksize, blocksize, depth), (0, 3, 4, 1, 5, 2)
    else:
        parts, order = (depth, blocksize, blocksize), (0, 1, 4, 2, 5, 3)
    y = b.transpose(b.view(x, (x.shape[0], *parts, height, width)), order)
    return b.view(y, (x.shape[0], depth, height * blocksize, width * blocksize))


def expand(b: Builder, x: Value, target: Sizes) -> Value:
    return b.expand(x, target)


def tile(b: Builder, x: Value, repeats: Constant) -> Value:
    require(
        repeats.size == len(x.shape) and repeats.min() > 0,
        f"it repeats {list(x.shape)} by {integers(repeats)}",
    )
    for axis, count in enumerate(integers(repeats)):
        require(count <= _MAX_COPIES, f"it makes {count} copies, of at most {_MAX_COPIES}")
        x = b.concat([x] * count, axis)
    return x


def concat(b: Builder, *inputs: Value | Sizes, axis: int) -> Value:
    return b.concat(b.computed(inputs), axis)


def slice_(
    b: Builder,
    x: Value,
    starts: Constant,
    ends: Constant,
    axes: Constant | None = None,
    steps: Constant | None = None,
) -> Value:
    cuts = map(slice, integers(starts), integers(ends), integers_or(steps, [1] * starts.size))
    return b.slice(x, dict(zip(integers_or(axes, range(starts.size)), cuts, strict=True)))


def split(
    b: Builder,
    x: Value,
    sizes: Constant | None = None,
    *,
    axis: int = 0,
    num_outputs: int = 1,
    split: Ints = (),
) -> list[Value]:
    length = x.shape[b.axis(x, axis)]
    step = -(-length // num_outputs)
    even = [min(step, length - start) for start in range(0, length, step)]
    return b.split(x, axis, integers_or(sizes, split) or even)


def gather(b: Builder, x: Value, indices: Sizes, *, axis: int = 0) -> Value:
    if len(x.shape) == 1 and (b.batch_axis(x) == 0 or _counts_up(indices, x.shape[0])):
        return _unflatten(b, x, indices)
    if not isinstance(indices, Constant):
        raise ModelError("its indices depend on the batch size")
    axis = b.axis(x, axis)
    picked = [range(x.shape[axis])[index] for index in integers(indices)]
    runs = _runs(picked, 1)
    if len(runs) > _MAX_RUNS and picked[1] > picked[0]:  # as in torch's `unfold`
        runs = _runs(picked, picked[1] - picked[0])
    require(len(runs) <= _MAX_RUNS, "its indices are scattered")
    y = b.concat([b.slice(x, {axis: slice(run.start, run.stop, run.step)}) for run in runs], axis)
    return b.reshape(y, lambda shape: (*shape[:axis], *indices.shape, *shape[axis + 1 :]))


def _runs(indices: list[int], step: int) -> list[range]:
    """The indices as ranges that rise by `step`."""
    runs: list[range] = []
    for index in indices:
        start = runs.pop().start if runs and runs[-1].stop == index else index
        runs.append(range(start, index + step, step))
    return runs


def _counts_up(indices: Sizes, count: int) -> bool:
    return isinstance(indices, Constant) and np.array_equal(indices.ravel(), np.arange(count))


def _unflatten(b: Builder, x: Value, indices: Sizes) -> Value:
    """Converts torch's `as_strided` after a global pool, a Gather of all elements in order, to a reshape."""

    def shape_of(order: Constant) -> Constant:
        require(_counts_up(order, order.size), MIXES_BATCH)
        return np.array(order.shape)

    return b.reshape(x, reshaped, *b.fold(shape_of, indices))


def pad(
    b: Builder,
    x: Value,
    pads: Constant,
    value: Constant | None = None,
    axes: Constant | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Value:
    widths = [pair(integers(both)) for both in pads.reshape(2, -1).T]
    by_axis = dict(zip(integers_or(axes, range(len(x.shape))), widths, strict=True))
    return b.pad(x, by_axis, mode, float(value.item()) if value is not None and value.size else 0.0)


def if_(b: Builder, condition: Constant, *, then_branch: Program, else_branch: Program) -> Program:
    """Picks the branch of an If whose condition is known at load, which is how torch exports `squeeze`."""
    return then_branch if condition.item() else else_branch
