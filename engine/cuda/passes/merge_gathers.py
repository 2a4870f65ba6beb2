"""Makes a run of data movements one gather, and a gather that moves nothing in memory a view."""

import numpy as np

from convserve.engine.cuda import layout
from convserve.engine.cuda.ops import Gather, View
from convserve.engine.cuda.passes.rewriter import Rewriter
from convserve.engine.graph import Graph, Node, Value


def merge_gathers(graph: Graph) -> Graph:
    return Rewriter(Rewriter(graph).apply(_merge)).apply(_as_view)


def _merge(node: Node, rewriter: Rewriter) -> Value | None:
    match node, rewriter.absorbable(node.inputs[0]):
        case Node(Gather(outer, fill), (_,)), Node(Gather(inner, inner_fill)) as first if fill == inner_fill:
            merged = Gather(np.where(outer < 0, outer, inner.reshape(-1)[outer]), fill)
            return rewriter.emit(merged, *first.inputs, layers=first.layers + node.layers)
    return None


def _as_view(node: Node, rewriter: Rewriter) -> Value | None:
    match node:
        case Node(Gather(origins), (x,)) if (
            layout.channels(origins.shape) == layout.channels(x.shape)
            and layout.pixels(origins.shape) == layout.pixels(x.shape)
            and np.array_equal(origins.reshape(-1), np.arange(origins.size))
        ):
            return rewriter.emit(View(origins.shape), x, layers=node.layers)
    return None
