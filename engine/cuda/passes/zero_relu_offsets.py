"""Changes the zero point of a `Quantize` after a ReLU to 0, if the file has another, as TensorRT's exports do.

The values don't change, since a ReLU uses no level below the zero point. Padding is then zero bytes, which is the only
padding that Hopper's TMA can produce.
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
