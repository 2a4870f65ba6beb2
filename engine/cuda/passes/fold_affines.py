"""Folds a batch norm, or any other per-channel scale and shift, into the convolution before it."""

from dataclasses import replace

from convserve.engine.cuda.ops import Affine, Depthwise, Elementwise, ResNetUnit
from convserve.engine.cuda.passes.rewriter import Rewriter
from convserve.engine.graph import Graph, Node, Value


def fold_affines(graph: Graph) -> Graph:
    return Rewriter(graph).apply(_fold)


def _fold(node: Node, rewriter: Rewriter) -> Value | None:
    match node.op, rewriter.absorbable(node.inputs[0]):
        case Elementwise(epilogue=(Affine(scale, shift),)), Node((ResNetUnit() | Depthwise()) as op) as first:
            weight = op.conv.weight * scale[:, None, None, None]
            bias = shift if op.conv.bias is None else op.conv.bias * scale + shift
            folded = replace(op, conv=replace(op.conv, weight=weight, bias=bias))
            return rewriter.emit(folded, *first.inputs, layers=first.layers + node.layers)
    return None
