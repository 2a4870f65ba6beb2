"""Points each constant, which reads an input only for its batch size, at a value that is stored anyway.

Otherwise it would count as a second reader of a move's output, and stop that move from merging with the next.
"""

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
