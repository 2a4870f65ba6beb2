"""Has a convolution apply a squeeze-excite gate as it reads its input, which saves writing the product."""

from dataclasses import replace

from convserve.engine.cuda.layout import pixels
from convserve.engine.cuda.ops import Elementwise, ResNetUnit
from convserve.engine.cuda.passes.rewriter import Rewriter
from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Arithmetic


def fuse_gates(graph: Graph) -> Graph:
    return Rewriter(graph).apply(_fuse)


def _fuse(node: Node, rewriter: Rewriter) -> Value | None:
    match node.op, rewriter.absorbable(node.inputs[0]):
        case (
            ResNetUnit(shortcut=None) as unit,
            Node(Elementwise(Arithmetic("Mul"), residual=False, epilogue=()), (a, b)) as product,
        ):
            gate, x = sorted((a, b), key=lambda value: pixels(value.shape))
            if pixels(gate.shape) == 1:
                gated = replace(unit, gated=True)
                return rewriter.emit(gated, x, gate, *node.inputs[1:], layers=product.layers + node.layers)
    return None
