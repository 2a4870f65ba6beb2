"""Stores values in fp32 in two places where fp16 is never enough.

One is the arithmetic after the last convolution, with the moves and softmaxes that follow it: a detector's coordinates
reach 640, where fp16 resolves only half a pixel. The other is the path from a mask or a pad beyond fp16's range, such
as -1e9, to the maximum or softmax that consumes it.
"""

import numpy as np

from convserve.engine.cuda.masks import beyond_fp16, maskable, takes_maximum
from convserve.engine.cuda.ops import Depthwise, Elementwise, Gather, ResNetUnit, TransposedUnit, YoloHead
from convserve.engine.cuda.passes.assign_types import stored_in_fp32
from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Arithmetic, Op, Softmax
from convserve.engine.rewriter import Rewriter


def widen_values(graph: Graph) -> Graph:
    before_convolution, before_maximum, fp16_only = _before_convolutions(graph), maskable(graph), set[Value]()
    for node in reversed(graph.nodes):
        op, y = node.op, node.output
        # A gather that changed the type could not become a view.
        reads_float32 = (
            y not in fp16_only if isinstance(op, Gather) else op.reads_float32 or takes_maximum(op)
        )
        if not reads_float32:
            fp16_only.update(node.inputs)

    after_convolution, wide = set[Value](), set[Value]()
    for node in graph.nodes:
        op, y = node.op, node.output
        if _convolves(op) or after_convolution.intersection(node.inputs):
            after_convolution.add(y)
        if isinstance(op, YoloHead):
            wide.add(y)
        if y in fp16_only or not isinstance(op, Elementwise | Gather | Softmax):
            continue
        from_wide = any(x in wide or x.dtype == "float32" for x in node.inputs)
        decodes = y not in before_convolution and (
            from_wide or (isinstance(op, Elementwise) and y in after_convolution)
        )
        if decodes or (y in before_maximum and (from_wide or _masks(node))):
            wide.add(y)
    return stored_in_fp32(graph, wide)


def continues_decoding(node: Node, term: Value, rewriter: Rewriter) -> bool:
    """Whether a sum is part of the fp32 arithmetic after the last convolution, and so must stay unfused."""
    match rewriter.producer(term):
        case Node(Elementwise(Arithmetic())):
            return node.output not in _before_convolutions(rewriter.original)
    return False


def _before_convolutions(graph: Graph) -> set[Value]:
    values: set[Value] = set()
    for node in reversed(graph.nodes):
        if _convolves(node.op) or node.output in values:
            values.update(node.inputs)
    return values


def _convolves(op: Op) -> bool:
    return isinstance(op, ResNetUnit | Depthwise | TransposedUnit)


def _masks(node: Node) -> bool:
    """Whether the node introduces a finite constant that is too large for fp16."""
    match node.op:
        case Gather(fill=constant) | Elementwise(Arithmetic(constant=np.ndarray() as constant)):
            return beyond_fp16(np.nan_to_num(constant, posinf=0, neginf=0))
    return False
