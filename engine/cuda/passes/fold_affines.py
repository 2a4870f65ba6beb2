"""Folds a batch norm, or any other per-channel scale and shift, into the convolution before it."""

from dataclasses import replace

import numpy as np

from convserve.engine.cuda.ops import Affine, Depthwise, Elementwise, ResNetUnit, TransposedUnit
from convserve.engine.graph import Node, Value
from convserve.engine.rewriter import Rewriter, graph_pass


@graph_pass
def fold_affines(node: Node, rewriter: Rewriter) -> Value | None:
    match node.op, rewriter.absorbable(node.inputs[0]):
        case Elementwise(epilogue=(Affine(scale, shift),)), Node(
            (ResNetUnit() | Depthwise() | TransposedUnit()) as op
        ) as first:
            weight = op.conv.weight * scale[:, None, None, None]
            bias = shift if op.conv.bias is None else op.conv.bias * scale + shift
            if (scales := op.conv.weight_scales) is not None:
                scales = scales * np.where(
                    scale == 0, np.float32(1), scale
                )  # any scale suits weights of zero
            folded = replace(op, conv=replace(op.conv, weight=weight, bias=bias, weight_scales=scales))
            return rewriter.emit(folded, *first.inputs, layers=first.layers + node.layers)
    return None
