"""Stores a quantised value as uint8 wherever its producer can write that type and all its readers can read it.

Any other stays a float, and an int8 convolution that reads it gets a uint8 copy. If an fp16 overflow could reach a
value, only the elementwise kernel may quantise it, since no other sets overflow flags (overflow_flags.py).
"""

from dataclasses import replace

import numpy as np

from convserve.engine.cuda.magnitudes import may_overflow
from convserve.engine.cuda.ops import Cast, Elementwise, Gather, Ingest, ResNetUnit
from convserve.engine.cuda.overflow_flags import OVERFLOW_FLAGS
from convserve.engine.cuda.roundings import rounded_values
from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Constant, Pool, Quantize, Reduce

# The ops whose kernels convert from and to any type as they load and store.
_POOLS_AND_MOVES = (Pool, Reduce, Gather)
_CONVERTING = (Elementwise, *_POOLS_AND_MOVES)


def store_bytes(graph: Graph) -> Graph:
    if not (rounded := rounded_values(graph)):
        return graph
    stored: dict[Value, Value] = {}
    overflowing, may_be_nan = may_overflow(graph), set[Value]()
    for node in graph.nodes:
        y = node.output
        # An int8 convolution's operands will be uint8, so only its residual can bring in a NaN.
        reads_nan = not may_be_nan.isdisjoint(node.inputs[len(_integer_operands(node)) :])
        writers = Elementwise if reads_nan else (Ingest, ResNetUnit, *_CONVERTING)
        if y in rounded and isinstance(node.op, writers) and _is_read_as_bytes(y, graph, rounded):
            stored[y] = replace(y, dtype="uint8", quantization=rounded[y], original=y.traced)
        elif reads_nan or y in overflowing:
            may_be_nan.add(y)
    graph = _round_while_storing(graph.with_values(stored), may_be_nan)
    return _flag_overflows(_copy_for_integer_units(graph, rounded), may_be_nan)


def _integer_operands(node: Node) -> tuple[Value, ...]:
    """The inputs that must be uint8: all the inputs of an int8 convolution, except its residual."""
    if not (isinstance(unit := node.op, ResNetUnit) and unit.integer):
        return ()
    return node.inputs[:-1] if unit.residual else node.inputs


def _is_read_as_bytes(x: Value, graph: Graph, rounded: dict[Value, Quantize]) -> bool:
    multiplied = any(x in _integer_operands(node) for node in graph.readers[x])

    def can_read(node: Node) -> bool:
        if isinstance(unit := node.op, ResNetUnit):
            as_residual = unit.residual and x not in node.inputs[:-1]
            return unit.integer or (as_residual and node.compute_type == "fp16")
        if isinstance(node.op, Gather) and len(node.inputs) > 1 and node.output not in rounded:
            return multiplied  # as floats, parts with different scales can still be joined without a copy
        return isinstance(node.op, _CONVERTING)

    return x.dtype == "float16" and x not in graph.results.values() and all(map(can_read, graph.readers[x]))


def _round_while_storing(graph: Graph, may_be_nan: set[Value]) -> Graph:
    """Fuses a `Quantize` into the pool or gather before it, which has no epilogue but can store uint8."""
    nodes = {node.output: node for node in graph.nodes}
    for node in graph.nodes:
        match node:
            case Node(Elementwise(None, False, (Quantize(),)), (x,), y) if (
                y.quantization and not x.quantization
            ):
                if graph.sole_reader(x) and isinstance(nodes[x].op, _POOLS_AND_MOVES) and x not in may_be_nan:
                    before = nodes.pop(x)
                    nodes[y] = replace(before, output=y, layers=before.layers + node.layers)
    return replace(graph, nodes=tuple(nodes.values()))


def _copy_for_integer_units(graph: Graph, rounded: dict[Value, Quantize]) -> Graph:
    nodes: list[Node] = []
    copies: dict[Value, Value] = {}
    for node in graph.nodes:
        for x in _integer_operands(node):
            if not x.quantization and x not in copies:
                copies[x] = Value(f"{x.name}:uint8", x.shape, "uint8", quantization=rounded[x])
                nodes.append(Node(Cast(), (x,), copies[x], layers=()))
        if isinstance(node.op, ResNetUnit) and node.op.integer:
            node = replace(node, inputs=tuple(copies.get(x, x) for x in node.inputs))
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _flag_overflows(graph: Graph, may_be_nan: set[Value]) -> Graph:
    """Adds the flags as an input of each node that could quantise a NaN, and a first node that clears them."""
    flags = Value(OVERFLOW_FLAGS, (1, 1))
    nodes = [
        replace(node, op=replace(node.op, flags_overflows=True), inputs=(*node.inputs, flags))
        if isinstance(node.op, Elementwise)
        and node.output.quantization
        and may_be_nan.intersection(node.inputs)
        else node
        for node in graph.nodes
    ]
    if not any(flags in node.inputs for node in nodes):
        return graph
    clear = Node(Constant(np.zeros(flags.shape, np.float32)), graph.inputs[:1], flags, layers=())
    return replace(graph, nodes=(clear, *nodes), extras={**graph.extras, OVERFLOW_FLAGS: flags})
