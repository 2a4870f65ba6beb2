"""Stores a rounded value as bytes wherever its producer can write them and all its readers can read them.

Any other stays a float. An integer unit that needs such a value gets a copy in bytes.
"""

from dataclasses import replace

from convserve.engine.cuda.ops import Cast, Elementwise, Gather, Ingest, ResNetUnit
from convserve.engine.cuda.roundings import rounded_values
from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Pool, Quantize, Reduce

# The ops whose kernels convert from and to any type as they load and store.
_POOLS_AND_MOVES = (Pool, Reduce, Gather)
_CONVERTING = (Elementwise, *_POOLS_AND_MOVES)


def store_bytes(graph: Graph) -> Graph:
    if not (rounded := rounded_values(graph)):
        return graph
    stored = {
        y: replace(y, dtype="uint8", quantization=rounding, original=y.traced)
        for y, rounding in rounded.items()
        if y.dtype == "float16"
        and y not in graph.results.values()
        and isinstance(graph.producers[y].op, (Ingest, ResNetUnit, *_CONVERTING))
        and all(_reads_bytes(reader, y) for reader in graph.readers[y])
    }
    return _copy_for_integer_units(_round_while_storing(graph.with_values(stored)), rounded)


def _multiplied(node: Node, unit: ResNetUnit) -> tuple[Value, ...]:
    """All of a unit's inputs but its residual."""
    return node.inputs[:-1] if unit.residual else node.inputs


def _reads_bytes(node: Node, x: Value) -> bool:
    if isinstance(unit := node.op, ResNetUnit):
        return unit.integer or (node.compute_type == "fp16" and x not in _multiplied(node, unit))
    return isinstance(node.op, _CONVERTING)


def _round_while_storing(graph: Graph) -> Graph:
    """A pool or a move has no epilogue, but by writing bytes it does the work of a `Quantize` after it."""
    nodes = {node.output: node for node in graph.nodes}
    for node in graph.nodes:
        match node:
            case Node(Elementwise(None, False, (Quantize(),)), (x,), y) if y.quantization:
                if graph.sole_reader(x) and isinstance(nodes[x].op, _POOLS_AND_MOVES) and not x.quantization:
                    before = nodes.pop(x)
                    nodes[y] = replace(before, output=y, layers=before.layers + node.layers)
    return replace(graph, nodes=tuple(nodes.values()))


def _copy_for_integer_units(graph: Graph, rounded: dict[Value, Quantize]) -> Graph:
    nodes: list[Node] = []
    copies: dict[Value, Value] = {}
    for node in graph.nodes:
        if isinstance(unit := node.op, ResNetUnit) and unit.integer:
            for x in _multiplied(node, unit):
                if not x.quantization and x not in copies:
                    copies[x] = Value(f"{x.name}:uint8", x.shape, "uint8", quantization=rounded[x])
                    nodes.append(Node(Cast(), (x,), copies[x], layers=()))
            node = replace(node, inputs=tuple(copies.get(x, x) for x in node.inputs))
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))
