"""Inserts an `Ingest` node after each input, which the first convolution's kernel (stem.cu) can then fuse."""

from convserve.engine.cuda.ops import Ingest
from convserve.engine.graph import Graph
from convserve.engine.rewriter import Rewriter


def ingest_inputs(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)
    for value in graph.inputs:
        rewriter.substitute(value, rewriter.emit(Ingest(), value))
    return rewriter.apply(lambda node, rewriter: None)
