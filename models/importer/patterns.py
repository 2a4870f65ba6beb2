"""Restores the layers that an exporter spelled out, so that they read as written and fuse.

A rule looks at one node and what leads to it, and may offer another way to compute it. Nodes that nothing
needs any more are then dropped, so a rule need not ask who else reads them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import (
    Activation,
    Arithmetic,
    Array,
    Conv,
    ConvTranspose,
    LayerNorm,
    Linear,
    Op,
    Operator,
    Pad,
    Reduce,
)
from convserve.models.importer.activations import spelled_activation


@dataclass(frozen=True)
class Replacement:
    op: Op
    inputs: tuple[Value, ...]
    name: str


Rule = Callable[[Graph, Node], Replacement | None]


def restore_layers(graph: Graph) -> Graph:
    # Expansions hide the operands that the other rules look for, and a layer norm's bias is a bias like any.
    for rule in (_broadcast, _activation, _layer_norm, _bias, _padding):
        graph = _rewrite(graph, rule)
    return graph


def _rewrite(graph: Graph, rule: Rule) -> Graph:
    values = {value: value for value in graph.inputs}
    nodes = []
    for node in graph.nodes:
        new = rule(graph, node) or Replacement(node.op, node.inputs, node.name)
        values[node.output] = Value(new.name, node.output.shape)
        nodes.append(Node(new.op, tuple(values[x] for x in new.inputs), values[node.output], (new.name,)))
    outputs = {name: values[value] for name, value in graph.outputs.items()}
    return Graph(graph.inputs, tuple(nodes), outputs).ending_at(outputs)


def _broadcast(graph: Graph, node: Node) -> Replacement | None:
    """`x * gate.expand_as(x)` needs no expansion, which the builder writes as a product with ones."""
    if isinstance(node.op, Arithmetic) and len(node.inputs) == 2:
        for kept, expanded in ((0, 1), (1, 0)):
            source, ones = _with_constant(graph, node.inputs[expanded], "Mul") or (None, None)
            if source and np.all(ones == 1) and node.inputs[kept].shape == node.output.shape:
                inputs = (node.inputs[0], source) if expanded else (source, node.inputs[1])
                if source.shape != node.inputs[expanded].shape:
                    return Replacement(node.op, inputs, node.name)
    return None


def _activation(graph: Graph, node: Node) -> Replacement | None:
    found = spelled_activation(graph, node)
    return Replacement(found[0], (found[1],), node.name) if found else None


def _layer_norm(graph: Graph, node: Node) -> Replacement | None:
    """scale * (x - mean) / sqrt(mean((x - mean)²) + epsilon), whose squares would overflow in fp16."""

    def made_by(value: Value) -> tuple[Op | None, *tuple[Value, ...]]:
        producer = graph.producers.get(value)
        return (producer.op, *producer.inputs) if producer else (None,)

    def centring(value: Value) -> tuple[Value, Reduce] | None:
        match made_by(value):
            case Arithmetic("Sub"), x, mean:
                match made_by(mean):
                    case Reduce("Avg", [_]) as average, same if same is x:
                        return x, average
        return None

    def squared(value: Value) -> Value | None:
        match made_by(value):
            case Arithmetic("Mul"), a, b if a is b:
                return a
        base, power = _with_constant(graph, value, "Pow") or (None, None)
        return base if np.all(power == 2) else None

    if not (scaled := _with_constant(graph, node.output, "Mul")):
        return None
    match made_by(scaled[0]):
        case Arithmetic("Div"), centred, deviation if found := centring(centred):
            x, average = found
        case _:
            return None
    match made_by(deviation):
        case Activation("Sqrt"), padded if shifted := _with_constant(graph, padded, "Add"):
            variance, epsilon = shifted
        case _:
            return None
    match made_by(variance):
        case op, square if op == average and (base := squared(square)) and centring(base) == found:
            scale = _along(scaled[1], average.axes[0], x)
            if scale is not None and epsilon.size == 1:
                return Replacement(LayerNorm(scale, None, average.axes[0], epsilon.item()), (x,), node.name)
    return None


def _bias(graph: Graph, node: Node) -> Replacement | None:
    x, constant = _with_constant(graph, node.output, "Add") or (None, None)
    if x is None or constant is None or x not in graph.producers or not graph.sole_reader(x):
        return None
    layer = graph.producers[x]
    op = layer.op
    if not isinstance(op, Conv | ConvTranspose | Linear | LayerNorm) or op.bias is not None:
        return None
    axis = op.axis if isinstance(op, LayerNorm) else len(x.shape) - 1 if isinstance(op, Linear) else 1
    bias = _along(constant, axis, x)
    return None if bias is None else Replacement(replace(op, bias=bias), layer.inputs, layer.name)


def _padding(graph: Graph, node: Node) -> Replacement | None:
    pad = graph.producers.get(node.inputs[0])
    if pad and isinstance(node.op, Conv):
        match pad.op:
            case Pad(((0, 0), (0, 0), (top, bottom), (left, right)), "constant", 0):
                own = node.op.window.padding
                padding = own[0] + top, own[1] + left, own[2] + bottom, own[3] + right
                op = replace(node.op, window=replace(node.op.window, padding=padding))
                return Replacement(op, pad.inputs, node.name)
    return None


def _with_constant(graph: Graph, value: Value, operator: Operator) -> tuple[Value, Array] | None:
    """(x, constant), if `value` is `x operator constant`."""
    if node := graph.producers.get(value):
        match node.op:
            case Arithmetic(found, constant, False) if found == operator and constant is not None:
                return node.inputs[0], constant
    return None


def _along(constant: Array, axis: int, x: Value) -> Array | None:
    """The constant as a vector, if it holds one number for each index of that axis of `x`."""
    return constant.reshape(-1) if constant.size == constant.shape[axis] == x.shape[axis] else None
