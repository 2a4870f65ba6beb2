"""Fuses a squeeze-excite gate's multiplication into the next convolution's loads, so the product is never stored."""

from dataclasses import replace

from convserve.engine.cuda.layout import pixels
from convserve.engine.cuda.ops import Elementwise, ResNetUnit
from convserve.engine.graph import Node, Value
from convserve.engine.ops import Arithmetic
from convserve.engine.rewriter import Rewriter, graph_pass


@graph_pass
def fuse_gates(node: Node, rewriter: Rewriter) -> Value | None:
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
