"""Splits a batch norm that uses its batch's statistics in two: a reduction, and a node that applies its result.

Such a norm cannot be folded into the convolution before it. That convolution's raw output may overflow or underflow
fp16, or vary by less than fp16 resolves. So it is stored standardised by the moving statistics, which folds into the
weights for free, and the two kernels undo that in fp32.
"""

import numpy as np

from convserve.engine.cuda.ops import Affine, BatchUnit, Elementwise, ResNetUnit, StoredMoments, StoredNorm
from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import BatchNorm, Conv, ConvTranspose, Moments
from convserve.engine.rewriter import Rewriter


def lower_batch_norms(graph: Graph) -> Graph:
    measured: dict[Value, tuple[Affine, Value, Value]] = {}  # a value's stored form, and its moments

    def lower(node: Node, rewriter: Rewriter) -> Value | None:
        if not isinstance(node.op, BatchNorm | Moments) or not node.op.mixes_samples:
            return None
        (x,) = node.inputs
        if x not in measured:
            restore, stored = _stored(x, rewriter)
            if isinstance(node.op, Moments):
                measured[x] = restore, stored, node.output
                return rewriter.emit(StoredMoments(restore), stored, layers=node.layers)
            measured[x] = restore, stored, rewriter.emit(StoredMoments(restore), stored, layers=node.layers)
        restore, stored, moments = measured[x]
        if isinstance(node.op, Moments):
            return moments
        return rewriter.emit(BatchUnit(StoredNorm(node.op, restore)), stored, moments, layers=node.layers)

    return Rewriter(graph).apply(lower)


def _stored(x: Value, rewriter: Rewriter) -> tuple[Affine, Value]:
    """Returns the affine that restores `x` from its stored form, and that stored value."""
    graph = rewriter.original
    readers = [node.op for node in graph.readers[x]]
    norm = next((op for op in readers if isinstance(op, BatchNorm)), None)
    convolved = (node := graph.producers.get(x)) and isinstance(node.op, Conv | ConvTranspose | ResNetUnit)
    if norm and convolved and all(op.mixes_samples for op in readers) and x not in graph.results.values():
        deviation = np.sqrt(norm.variance + np.float32(norm.epsilon))
        standardize = Elementwise(epilogue=(Affine(1 / deviation, -norm.mean / deviation),))
        return Affine(deviation, norm.mean), rewriter.emit(standardize, x)
    return Affine(np.ones(x.shape[1], np.float32), np.zeros(x.shape[1], np.float32)), x
