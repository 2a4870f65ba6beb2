"""Gives a value that is rounded after a ReLU a zero point of 0, where its file has another, as TensorRT's do.

The value is the same, since it uses no level below its zero point. Its padding is then zero bytes, which is all that
Hopper's copy engine can pad with.
"""

from convserve.engine.cuda.roundings import only_picks
from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import RELU, Activation, Concat, Quantize
from convserve.engine.rewriter import Rewriter


def zero_relu_offsets(graph: Graph) -> Graph:
    # The parts of a concatenation must keep the zero point that they share.
    joined: set[Value] = set()
    for node in reversed(graph.nodes):
        if isinstance(node.op, Concat) or (only_picks(node.op) and node.output in joined):
            joined.update(node.inputs)

    def shift(node: Node, rewriter: Rewriter) -> Value | None:
        match node.op, rewriter.absorbable(node.inputs[0]):
            case Quantize(scale, zero_point), Node(op, (x,)) as relu if (
                op == RELU and zero_point and node.output not in joined
            ):
                clip = Activation("Clip", 0.0, (255 - zero_point) * scale)
                clipped = rewriter.emit(clip, x, layers=relu.layers)
                return rewriter.emit(Quantize(scale, 0), clipped, layers=node.layers)
        return None

    return Rewriter(graph).apply(shift)
