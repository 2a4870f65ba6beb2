"""Folds a per-channel scale, such as a batch norm's in a backward pass, into the transposed convolution after it."""

from dataclasses import replace

import numpy as np

from convserve.engine.cuda.layout import SMALLEST, pixels
from convserve.engine.graph import Node, Value
from convserve.engine.ops import Arithmetic, ConvTranspose
from convserve.engine.rewriter import Rewriter, graph_pass


@graph_pass
def fold_input_scales(node: Node, rewriter: Rewriter) -> Value | None:
    match node.op, rewriter.absorbable(node.inputs[0]):
        case ConvTranspose() as op, Node(Arithmetic("Mul", scale), (x,), y) as first if (
            scale is not None and pixels(scale.shape) == 1 and x.shape == y.shape
        ):
            weight = op.weight * scale.reshape(-1, 1, 1, 1)
            # A layer scale may be 1e-6. Loss scaling makes up for that in a gradient, but a weight would underflow.
            if np.abs(weight).mean() >= SMALLEST:
                return rewriter.emit(replace(op, weight=weight), x, layers=first.layers + node.layers)
    return None
