"""Fuses an addition into the kernel that computes one term, or both terms if they are convolutions or batch norms."""

from dataclasses import replace

from convserve.engine.cuda.ops import BatchUnit, Elementwise, ResNetUnit
from convserve.engine.cuda.passes.widen_values import continues_decoding
from convserve.engine.graph import Node, Value
from convserve.engine.ops import Arithmetic
from convserve.engine.rewriter import Rewriter, graph_pass


@graph_pass
def fuse_residuals(node: Node, rewriter: Rewriter) -> Value | None:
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
            # The shortcut is the branch with the earlier input, whichever way round the sum was written.
            if rewriter.position(z) > rewriter.position(x):
                unit, x, main, other, z, side = other, z, side, unit, x, main
            fused = replace(unit, shortcut=other.conv)
            return rewriter.emit(fused, x, z, layers=main.layers + side.layers + node.layers)
        case (
            Node(BatchUnit(residual=False, shortcut=None) as ending) as main,
            Node(BatchUnit(norm, residual=False, shortcut=None)) as side,
        ):
            layers = main.layers + side.layers + node.layers
            return rewriter.emit(replace(ending, shortcut=norm), *main.inputs, *side.inputs, layers=layers)

    for term, z in (a, b), (b, a):
        match rewriter.absorbable(term):
            case Node(ResNetUnit()) if continues_decoding(node, z, rewriter):
                continue
            case Node(
                (
                    ResNetUnit(residual=False, shortcut=None)
                    | BatchUnit(residual=False, shortcut=None)
                    | Elementwise(Arithmetic(), residual=False)
                ) as op
            ) as first:
                summing = replace(op, residual=True)
                return rewriter.emit(summing, *first.inputs, z, layers=first.layers + node.layers)
    return None
