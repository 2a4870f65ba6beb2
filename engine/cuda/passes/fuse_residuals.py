"""Moves an addition into the kernel that makes one of its terms, or both if both are convolutions."""

from dataclasses import replace

from convserve.engine.cuda.ops import Elementwise, ResNetUnit
from convserve.engine.cuda.passes.rewriter import Rewriter
from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Arithmetic


def fuse_residuals(graph: Graph) -> Graph:
    return Rewriter(graph).apply(_fuse)


def _fuse(node: Node, rewriter: Rewriter) -> Value | None:
    match node:
        case Node(Elementwise(Arithmetic("Add")), (a, b)) if a.shape == b.shape:
            pass
        case _:
            return None

    match rewriter.absorbable(a), rewriter.absorbable(b):
        case (
            Node(ResNetUnit(residual=False, shortcut=None) as unit, (x,)) as main,
            Node(ResNetUnit(residual=False, shortcut=None) as other, (z,)) as side,
        ):
            # The shortcut is the one that reaches further back, whichever way round the sum was written.
            if rewriter.position(z) > rewriter.position(x):
                unit, x, main, other, z, side = other, z, side, unit, x, main
            fused = replace(unit, shortcut=other.conv)
            return rewriter.emit(fused, x, z, layers=main.layers + side.layers + node.layers)

    for term, z in (a, b), (b, a):
        match rewriter.absorbable(term):
            case Node(
                (ResNetUnit(residual=False, shortcut=None) | Elementwise(Arithmetic(), residual=False)) as op
            ) as first:
                return rewriter.emit(
                    replace(op, residual=True), *first.inputs, z, layers=first.layers + node.layers
                )
    return None
