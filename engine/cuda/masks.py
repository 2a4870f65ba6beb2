"""Recognises masks: constants beyond fp16's range, such as -1e9, that hide values from a maximum or a softmax."""

import numpy as np
from numpy.typing import ArrayLike

from convserve.engine import ops
from convserve.engine.cuda.layout import LARGEST
from convserve.engine.cuda.ops import Elementwise, Gather
from convserve.engine.graph import Graph, Value

_PASS_ON = (ops.Arithmetic, ops.Transpose, ops.Reshape, ops.Slice, ops.Concat, ops.Pad, Elementwise, Gather)


def beyond_fp16(constant: ArrayLike | None) -> bool:
    return constant is not None and bool((np.abs(constant) > LARGEST).any())


def takes_maximum(op: ops.Op) -> bool:
    return isinstance(op, ops.Softmax) or (isinstance(op, ops.Pool | ops.Reduce) and op.kind == "Max")


def maskable(graph: Graph) -> set[Value]:
    """The values that reach a maximum or a softmax through nothing but arithmetic and moves."""
    values: set[Value] = set()
    for node in reversed(graph.nodes):
        if takes_maximum(node.op) or (isinstance(node.op, _PASS_ON) and node.output in values):
            values.update(node.inputs)
    return values
