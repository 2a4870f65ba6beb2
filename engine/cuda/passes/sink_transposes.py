"""Moves transposes past elementwise ops, merges those that meet, and drops those that do nothing."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from convserve.engine.graph import Node, Value
from convserve.engine.ops import Activation, Arithmetic, Concat, Constant, Op, Quantize, Transpose
from convserve.engine.rewriter import Rewriter, graph_pass


@graph_pass
def sink_transposes(node: Node, rewriter: Rewriter) -> Value | None:
    def before_transposing(value: Value) -> tuple[Value, tuple[int, ...]]:
        match rewriter.producer(value):
            case Node(Transpose(order), (source,)):
                return source, order
        return value, tuple(range(len(value.shape)))

    def already_undone(value: Value, order: tuple[int, ...]) -> Value | None:
        """`value` with the transpose `order` undone, if an earlier node computed that, as a ViT's first norm does."""
        undoing = Transpose(tuple(np.argsort(order).tolist()))
        readers = rewriter.original.readers[value]
        return next((x.output for x in readers if x.op == undoing and rewriter.producer(x.output)), None)

    sources, orders = zip(*map(before_transposing, node.inputs), strict=True)
    unchanged = tuple(sorted(orders[0]))
    if isinstance(node.op, Arithmetic) and len(set(orders)) == 2 and unchanged in orders:
        plain = orders.index(unchanged)
        if undone := already_undone(sources[plain], orders[1 - plain]):
            sources = (sources[0], undone) if plain else (undone, sources[1])
            orders = (orders[1 - plain],)
    op: Op = node.op
    if isinstance(op, Transpose):
        order = tuple(orders[0][axis] for axis in op.order)
        source: Value = sources[0]
        return source if order == unchanged else rewriter.emit(Transpose(order), source, layers=node.layers)
    if isinstance(op, Concat):
        return _join_tokens(node, op, sources, orders, rewriter)
    if (
        isinstance(op, Activation | Arithmetic | Quantize)
        and len(set(orders)) == 1
        and orders[0] != unchanged
    ):
        if isinstance(op, Arithmetic) and op.constant is not None:
            op = replace(op, constant=op.constant.transpose(np.argsort(orders[0])))
        return rewriter.emit(Transpose(orders[0]), rewriter.emit(op, *sources, layers=node.layers))
    return None


def _join_tokens(
    node: Node, op: Concat, sources: Sequence[Value], orders: Sequence[tuple[int, ...]], rewriter: Rewriter
) -> Value | None:
    """Moves a transpose past a concatenation with constants, such as a class token."""
    constants = [
        made if (made := rewriter.producer(x)) and isinstance(made.op, Constant) else None
        for x in node.inputs
    ]
    computed = {order for order, constant in zip(orders, constants, strict=True) if not constant}
    if not any(constants) or len(computed) != 1 or (order := computed.pop()) == tuple(sorted(order)):
        return None

    def undone(source: Value, constant: Node | None) -> Value:
        match constant:
            case Node(Constant(array), inputs, _, layers):
                return rewriter.emit(Constant(array.transpose(np.argsort(order))), *inputs, layers=layers)
        return source

    joined = rewriter.emit(Concat(order[op.axis]), *map(undone, sources, constants), layers=node.layers)
    return rewriter.emit(Transpose(order), joined)
