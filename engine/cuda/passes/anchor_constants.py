"""Has a constant take its batch size from a value that is stored anyway, so that it keeps no move from merging."""

from convserve.engine.graph import Node, Value
from convserve.engine.ops import Constant, Reshape, Slice, Transpose
from convserve.engine.rewriter import Rewriter, graph_pass


@graph_pass
def anchor_constants(node: Node, rewriter: Rewriter) -> Value | None:
    if not isinstance(node.op, Constant):
        return None
    (x,) = node.inputs
    while (move := rewriter.producer(x)) and isinstance(move.op, Reshape | Slice | Transpose):
        (x,) = move.inputs
    return rewriter.emit(node.op, x, layers=node.layers)
