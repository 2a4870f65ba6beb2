"""Moves each `Quantize` up to the node that computes its values, past max-pools, concatenations and other moves.

There it fuses into an epilogue, and the moves work on 8-bit data. Redundant ones are dropped: exporters repeat a
`Quantize` for each reader and after each move.
"""

from dataclasses import replace

from convserve.engine.cuda.ops import Ingest
from convserve.engine.cuda.roundings import only_picks, rounding_of
from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Quantize
from convserve.engine.rewriter import Rewriter


def hoist_roundings(graph: Graph) -> Graph:
    if not any(isinstance(node.op, Quantize) for node in graph.nodes):
        return graph
    return _hoist(_drop_repeats(graph))


def _drop_repeats(graph: Graph) -> Graph:
    known: dict[Value, Quantize] = {}
    rounded: dict[tuple[Value, Quantize], Value] = {}

    def drop(node: Node, rewriter: Rewriter) -> Value | None:
        if isinstance(rounding := node.op, Quantize):
            (x,) = node.inputs
            same = x if known.get(x) == rounding else rounded.setdefault((x, rounding), node.output)
            if same is not node.output:
                return same
        if found := rounding_of(node, known):
            known[node.output] = found
        return None

    return Rewriter(graph).apply(drop)


def _hoist(graph: Graph) -> Graph:
    def hoist(node: Node, rewriter: Rewriter) -> Value | None:
        if not isinstance(rounding := node.op, Quantize):
            return None

        def is_rounded(x: Value) -> bool:
            producer = rewriter.producer(x)
            return producer is not None and producer.op == rounding

        def rounded(x: Value, layers: tuple[str, ...]) -> Value:
            match rewriter.absorbable(x):
                case Node(Ingest(rounding=None) as ingest, inputs):
                    return rewriter.emit(replace(ingest, rounding=rounding), *inputs, layers=layers)
                # Stop at a value that has other readers, since quantising it would take a launch of its own.
                case Node(op, inputs) as move if only_picks(op) and all(
                    is_rounded(part) or rewriter.absorbable(part) for part in inputs
                ):
                    parts = [part if is_rounded(part) else rounded(part, ()) for part in inputs]
                    return rewriter.emit(op, *parts, layers=move.layers + layers, name=f"{x.name}:rounded")
            return rewriter.emit(rounding, x, layers=layers, name=f"{x.name}:rounded")

        return rounded(node.inputs[0], node.layers)

    return Rewriter(graph).apply(hoist)
