"""Finds a classifier's head in its graph, for embeddings and class activation maps."""

from dataclasses import dataclass

import numpy as np

from convserve.engine.graph import Graph, Node
from convserve.engine.ops import (
    Activation,
    Arithmetic,
    Array,
    Conv,
    DynamicQuantize,
    Linear,
    Op,
    Pool,
    Quantize,
    Reduce,
    Reshape,
    Softmax,
)


@dataclass(frozen=True)
class Head:
    pool: Node
    """The global pool through which everything reaches the output."""
    weight: Array | None
    """The classifier's [classes, channels] matrix, if one linear layer is all that follows the pool."""


def find_head(graph: Graph, output: str | None = None) -> Head | None:
    """The head before the named output, or else before the first."""
    needed = {graph.outputs[output or next(iter(graph.outputs))]}
    after_pool: list[Op] = []
    for node in reversed(graph.nodes):
        if node.output not in needed:
            continue
        if isinstance(node.op, Pool | Reduce) and _pools_globally(node):
            # If other values bypass it, it is a squeeze-and-excite gate and not a head.
            return Head(node, _sole_weight(after_pool)) if len(needed) == 1 else None
        needed = needed - {node.output} | set(node.inputs)
        after_pool.insert(0, node.op)
    return None


@np.errstate(invalid="ignore")  # features that overflowed give a map of NaN, which fails their photo alone
def activation_maps(features: Array, weights: Array) -> Array:
    """Each position's share of one class's logit (Zhou et al., 2016), stretched to [0, 1].

    A negative share is evidence against the class, and counts as 0. This makes the map equal to Grad-CAM there.
    Takes [batch, channels, height, width], and that class's row of the head's weight for each image.
    """
    return stretched(np.einsum("nchw,nc->nhw", features, weights).clip(min=0))


def stretched(maps: Array) -> Array:
    """Rescales each map in the last two axes to [0, 1]. A constant map becomes all 0."""
    maps = maps - maps.min(axis=(-2, -1), keepdims=True)
    maps /= np.maximum(maps.max(axis=(-2, -1), keepdims=True), np.finfo(np.float32).tiny)
    return np.ascontiguousarray(maps, np.float32)


def _pools_globally(node: Node) -> bool:
    shape = node.input_shapes[0]
    return len(shape) == 4 and node.output.shape == (*shape[:2], 1, 1)


def _sole_weight(ops: list[Op]) -> Array | None:
    ops = [op for op in ops if not _keeps_the_map(op)]
    if ops and (isinstance(ops[-1], Softmax) or ops[-1] == Activation("Sigmoid")):
        ops.pop()
    match ops:
        case [Linear(weight=weight)]:
            return weight
        case [Conv(weight=weight, groups=1)] if weight.shape[2:] == (1, 1):
            return weight[:, :, 0, 0]
    return None


def _keeps_the_map(op: Op) -> bool:
    """Whether an op after the pool leaves a heat map as it is.

    A bias is no position's share of the logit, so it is not in the map. A positive scale, such as dropout's, changes
    no share's sign, and stretching to [0, 1] undoes it.
    """
    if isinstance(op, Arithmetic) and op.constant is not None:
        scales = op.operator == "Mul" and op.constant.size == 1 and op.constant.item() > 0
        return scales or op.operator == "Add"
    return isinstance(op, Reshape | Quantize | DynamicQuantize)
