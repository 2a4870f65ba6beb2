"""What the last layers of a graph reveal about an output: that it is a probability, or a vector of unit length."""

from functools import cache

from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import (
    Activation,
    Arithmetic,
    Concat,
    Reduce,
    Reshape,
    Resize,
    Slice,
    Softmax,
    Transpose,
)
from convserve.models.checkpoint import Scores


def final_function(graph: Graph, output: Value) -> Scores | None:
    """The softmax or sigmoid in which an output ends, if there is one."""
    match (node := _last_computation(graph, output)) and node.op:
        case Softmax(log=False):
            return "softmax"
        case Activation("Sigmoid"):
            return "sigmoid"
    return None


def is_probability(graph: Graph, output: Value) -> bool:
    """Whether an output is a softmax or a sigmoid, or a mean of several, as in an ensemble."""

    @cache
    def bound(value: Value, depth: int) -> float:
        """The most that a value can be, if it is made of probabilities alone. Otherwise infinity."""
        if final_function(graph, value):
            return 1
        if (node := _last_computation(graph, value)) is None or depth == 64:
            return float("inf")
        match node.op:
            case Activation("Exp"):
                before = _last_computation(graph, node.inputs[0])
                if before and isinstance(before.op, Softmax) and before.op.log:
                    return 1
            case Arithmetic("Add", None):
                return sum(bound(x, depth + 1) for x in node.inputs)
            case Arithmetic("Max", None) | Reduce() | Concat() | Resize():
                return max(bound(x, depth + 1) for x in node.inputs)
            case Arithmetic("Mul", factor) if factor is not None and factor.min() > 0:
                return bound(node.inputs[0], depth + 1) * float(factor.max())
            case Arithmetic("Div", divisor, False) if divisor is not None and divisor.min() > 0:
                return bound(node.inputs[0], depth + 1) / float(divisor.min())
        return float("inf")

    return bound(output, 0) <= 1.001


def is_normalized(graph: Graph, output: Value) -> bool:
    """Whether an output is a value divided by a square root, as an embedding is by its length."""
    node = _last_computation(graph, output)
    if not (node and isinstance(node.op, Arithmetic) and node.op.operator == "Div" and len(node.inputs) == 2):
        return False
    length = node.inputs[1]
    while node := _last_computation(graph, length):
        match node.op:
            case Activation("Sqrt") | Arithmetic("Pow"):
                return True
            case Activation("Clip") | Arithmetic("Add" | "Max" | "Mul") | Concat():
                length = node.inputs[0]  # past whatever keeps it from zero, or broadcasts it
            case _:
                break
    return False


def _last_computation(graph: Graph, value: Value) -> Node | None:
    node = graph.producers.get(value)
    while node and isinstance(node.op, Reshape | Slice | Transpose):
        node = graph.producers.get(node.inputs[0])
    return node
