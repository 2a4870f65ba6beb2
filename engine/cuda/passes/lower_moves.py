"""Rewrites each op that only rearranges data as a `Gather`, and merges consecutive ones."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convserve.engine import ops
from convserve.engine.cuda.coordinates import nearest_indices
from convserve.engine.cuda.indexing import Axis, IndexMap, simplified, strides
from convserve.engine.cuda.ops import MAX_GATHER_AXES, Gather
from convserve.engine.graph import Node, Value
from convserve.engine.ops import Op, Shape
from convserve.engine.rewriter import Rewriter, graph_pass


@graph_pass
def lower_moves(node: Node, rewriter: Rewriter) -> Value | None:
    if not (gather := as_gather(node.op, node.inputs[0].shape, node.output.shape)):
        return None
    match rewriter.absorbable(node.inputs[0]):
        case Node(Gather() as inner) as first if len(node.inputs) == 1 and inner.fill == gather.fill:
            maps = simplified(gather.maps + inner.maps)
            if sum(len(each.axes) for each in maps) <= MAX_GATHER_AXES:
                merged = replace(inner, shape=gather.shape, maps=maps)
                return rewriter.emit(merged, *first.inputs, layers=first.layers + node.layers)
    return rewriter.emit(gather, *node.inputs, layers=node.layers)


def as_gather(op: Op, source: Shape, shape: Shape) -> Gather | None:
    apart = strides(source)
    match op:
        case Gather():
            return op
        case ops.Reshape():
            return Gather(shape)
        case ops.Concat(axis):
            return Gather(shape, axis=axis)
        case ops.Transpose(order):
            return _gather(shape, (Axis(source[axis], apart[axis]) for axis in order))
        case ops.Slice(ranges):
            sliced = list(zip(ranges, apart, strict=True))
            start = sum(kept.start * stride for kept, stride in sliced)
            return _gather(shape, (Axis(len(kept), kept.step * stride) for kept, stride in sliced), start)
        case ops.Pad(widths, "constant", value):
            start = -sum(before * stride for (before, _), stride in zip(widths, apart, strict=True))
            return _gather(shape, map(Axis, shape, apart, widths), start, value)
        case ops.Pad(widths, mode):
            padded = zip(source, widths, strict=True)
            return _by_lines(source, [np.pad(np.arange(n), w, mode) if any(w) else None for n, w in padded])
        case ops.Resize(mode="nearest"):
            return _by_lines(source, [None, None, *(nearest_indices(op, i, source[2 + i]) for i in (0, 1))])
    return None


def broadcast(source: Shape, shape: Shape) -> Gather:
    return _gather(
        shape, (Axis(n, s * (m > 1)) for m, n, s in zip(source, shape, strides(source), strict=True))
    )


def _by_lines(source: Shape, lines: Sequence[NDArray[Any] | None]) -> Gather:
    """A gather that picks the given indices along each axis, or the whole axis for None."""
    axes = [
        Axis(size, stride) if picked is None else Axis(len(picked), stride, lines=tuple(picked.tolist()))
        for size, stride, picked in zip(source, strides(source), lines, strict=True)
    ]
    return _gather(tuple(axis.size for axis in axes), axes)


def _gather(shape: Shape, axes: Iterable[Axis], offset: int = 0, fill: float = 0.0) -> Gather:
    return Gather(shape, simplified([IndexMap.of(axes, offset)]), fill=fill)
