"""Appends the backward pass to a graph, by applying the rules from its outputs to its inputs."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial

from convserve.engine.errors import InputError
from convserve.engine.gradients.ops import FilterGradient
from convserve.engine.gradients.rules import input_gradient, total
from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Constant, Conv
from convserve.engine.tracer import Tracer

Target = Value | Node
"""What a gradient is taken for: a value, or the filter of a depthwise convolution's node."""

_SEED = ":seed"


def find_target(graph: Graph, name: str) -> Target:
    """Finds an input, a layer's output, or a depthwise filter (`LAYER.weight`). Raises InputError otherwise."""
    for node in graph.nodes:
        if name == f"{node.name}.weight" and node.op.parameters:
            if isinstance(node.op, Conv) and node.op.weight.shape[1] == 1:
                return node
            raise InputError(f"{name} has no gradient: of the weights, only depthwise filters do")
    return graph.find(name)


def seeds_of(graph: Graph) -> list[Value]:
    """The inputs that `differentiate` added, which take the gradients of the model's outputs."""
    return [value for value in graph.inputs if value.name.endswith(_SEED)]


def differentiate(graph: Graph, wrt: Mapping[str, Target]) -> Graph:
    """A graph that computes the targets' gradients, and the original's extras. A filter gets one for each sample.

    Its inputs are the original's, followed by the seeds: one gradient for each of the original's outputs, in order.
    Raises InputError if a target affects no output, or if an op on the way has no gradient rule.
    """
    values = {name: target.output if isinstance(target, Node) else target for name, target in wrt.items()}
    affected = graph.affected_by(values.values())

    tracer = Tracer.after(graph)
    terms: defaultdict[Value, list[Value]] = defaultdict(list)
    for name, value in graph.outputs.items():
        terms[value].append(tracer.input(name + _SEED, value.shape))

    gradients: dict[Value, Value] = {}
    for value in reversed([*graph.inputs, *graph.producers]):
        if value not in affected or not terms[value]:
            continue
        emit = partial(tracer.apply, f"{value.name}:gradient")
        gradients[value] = total(emit, terms[value])
        if (producer := graph.producers.get(value)) and not isinstance(producer.op, Constant):
            for index, x in enumerate(producer.inputs):
                if x in affected:
                    terms[x].append(input_gradient(emit, producer, index, gradients[value]))

    outputs = dict(graph.extras)
    for name, value in values.items():
        if value not in gradients:
            raise InputError(f"{name} does not affect {' or '.join(graph.outputs)}")
        outputs[name] = gradients[value]
        match wrt[name]:
            case Node(Conv() as conv, (x,)):
                outputs[name] = tracer.apply(f"{name}:gradient", FilterGradient(conv), outputs[name], x)
    return tracer.graph(outputs)
