"""Moves transposes past elementwise ops, merges those that meet, and drops those that do nothing."""

from dataclasses import replace

import numpy as np

from convserve.engine.cuda.passes.rewriter import Rewriter
from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Activation, Arithmetic, Op, Transpose


def sink_transposes(graph: Graph) -> Graph:
    return Rewriter(graph).apply(_sink)


def _sink(node: Node, rewriter: Rewriter) -> Value | None:
    def before_transposing(value: Value) -> tuple[Value, tuple[int, ...]]:
        match rewriter.producer(value):
            case Node(Transpose(order), (source,)):
                return source, order
        return value, tuple(range(len(value.shape)))

    sources, orders = zip(*map(before_transposing, node.inputs), strict=True)
    unchanged = tuple(sorted(orders[0]))
    op: Op = node.op
    if isinstance(op, Transpose):
        order = tuple(orders[0][axis] for axis in op.order)
        return (
            sources[0]
            if order == unchanged
            else rewriter.emit(Transpose(order), *sources, layers=node.layers)
        )
    if isinstance(op, Activation | Arithmetic) and len(set(orders)) == 1 and orders[0] != unchanged:
        if isinstance(op, Arithmetic) and op.constant is not None:
            op = replace(op, constant=op.constant.transpose(np.argsort(orders[0])))
        return rewriter.emit(Transpose(orders[0]), rewriter.emit(op, *sources, layers=node.layers))
    return None
