"""Turns a transformer's patch embedding into a pointwise convolution, of an input that is ingested as patches.

As an ordinary convolution, each of its many taps would take a whole GEMM step for only three channels.
"""

from dataclasses import replace

from convserve.engine.cuda.ops import POINTWISE, Ingest
from convserve.engine.graph import Node, Value
from convserve.engine.ops import Conv
from convserve.engine.rewriter import Rewriter, graph_pass
from convserve.engine.window import Window

LARGEST_STEM_STRIDE = 4


@graph_pass
def ingest_patches(node: Node, rewriter: Rewriter) -> Value | None:
    match node.op, rewriter.absorbable(node.inputs[0]):
        case Conv(weight, _, window, 1) as conv, Node(Ingest() as ingest, (x,)) if (
            window == Window(window.size, window.size) and min(window.size) > LARGEST_STEM_STRIDE
        ):
            pointwise = replace(conv, weight=weight.reshape(len(weight), -1, 1, 1), window=POINTWISE)
            return rewriter.emit(
                pointwise, rewriter.emit(replace(ingest, patch=window.size), x), layers=node.layers
            )
    return None
