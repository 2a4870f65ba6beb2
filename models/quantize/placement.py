"""Decides which layers can run in int8, and where their `Quantize` nodes go.

An int8 layer's input is rounded to eight bits. So is a convolution's output, after its ReLU if it has one, because
onnxruntime's integer convolution writes only integers. Every reader of a rounded value reads the rounded form. In a
ResNet, both inputs of each residual sum and its output are thus in eight bits, with no rule of their own.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from math import prod

from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import (
    Activation,
    Conv,
    Linear,
    Op,
    Pool,
    Quantize,
    Reshape,
    Resize,
    Slice,
    Transpose,
)

_MIN_INPUT_CHANNELS = 8


def weighted_layers(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if isinstance(node.op, Conv | Linear)]


def output_layers(graph: Graph) -> list[Node]:
    """The last convolutions and matrix products: those that give the logits, boxes or embeddings."""
    feeds_a_layer: set[Value] = set()
    for node in reversed(graph.nodes):
        if node.macs or node.output in feeds_a_layer:
            feeds_a_layer.update(node.inputs)
    return [node for node in graph.nodes if node.macs and node.output not in feeds_a_layer]


def always_float(graph: Graph) -> dict[Node, str]:
    """The layers that stay in float whatever the photos show, each with its kind.

    They hold few of the MACs, and rounding them changes answers most.
    """
    last = set(output_layers(graph))

    def kind(node: Node, weight_shape: tuple[int, ...]) -> str | None:
        if node in last:
            return "output layer"
        if prod(node.output.shape) == weight_shape[0]:
            return "after a global pool"
        if weight_shape[1] < _MIN_INPUT_CHANNELS:
            return "depthwise" if isinstance(node.op, Conv) and node.op.groups > 1 else "few input channels"
        return None

    kinds = {node: kind(node, node.op.parameters[0].shape) for node in weighted_layers(graph)}
    return {node: kind for node, kind in kinds.items() if kind}


def int8_candidates(graph: Graph) -> list[Node]:
    """The layers that run in int8 unless they change the answers too much."""
    excluded = always_float(graph)
    return [layer for layer in weighted_layers(graph) if layer not in excluded]


def rounded_values(graph: Graph, layers: Iterable[Node]) -> set[Value]:
    """The values that are rounded to eight bits when these layers run in int8."""
    values = set()
    for layer in layers:
        values.add(layer.inputs[0])
        if isinstance(layer.op, Conv):
            reader = graph.sole_reader(layer.output)
            values.add(reader.output if reader and _clips(reader.op) else layer.output)
    return values


def place(graph: Graph, layers: Mapping[Node, Op], roundings: Mapping[Value, Quantize]) -> Graph:
    """The graph with each of `layers` replaced by its int8 form, and with the `Quantize` nodes that those need."""
    wanted = rounded_values(graph, layers)
    nodes: list[Node] = []
    rounded: dict[Value, Node] = {}

    def round_if_wanted(value: Value, producer: Node | None) -> None:
        if value in wanted:
            # Values that were only moved are on their input's grid already, so they keep its scale.
            moved = producer and _only_moves(producer.op) and rounded.get(producer.inputs[0])
            output = Value(f"{value.name}.quantize", value.shape)
            rounded[value] = Node(moved.op if moved else roundings[value], (value,), output, (output.name,))
            nodes.append(rounded[value])

    for value in graph.inputs:
        round_if_wanted(value, None)
    for node in graph.nodes:
        inputs = tuple(rounded[x].output if x in rounded else x for x in node.inputs)
        nodes.append(replace(node, op=layers.get(node, node.op), inputs=inputs))
        round_if_wanted(node.output, node)
    return Graph(graph.inputs, tuple(nodes), graph.outputs).ending_at(graph.outputs)


def _clips(op: Op) -> bool:
    """Whether it is an activation that the clipping in a `Quantize` can replace."""
    return isinstance(op, Activation) and op.function in ("ReLU", "Clip")


def _only_moves(op: Op) -> bool:
    match op:
        case Pool("Max") | Resize(mode="nearest") | Reshape() | Slice() | Transpose():
            return True
    return False
