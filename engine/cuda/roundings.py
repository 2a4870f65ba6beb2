"""Finds the values that are already quantised to eight bits, so that storing them as uint8 loses nothing."""

from collections.abc import Mapping

from convserve.engine import ops
from convserve.engine.cuda.ops import Cast, Depthwise, Elementwise, Gather, Ingest, ResNetUnit
from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Op, Quantize


def only_picks(op: Op) -> bool:
    """Whether each output element is an input element or zero. Such an op commutes with quantisation."""
    match op:
        case ops.Reshape() | ops.Transpose() | ops.Slice() | ops.Concat() | Cast():
            return True
        case ops.Pool("Max") | ops.Reduce("Max") | ops.Resize(mode="nearest"):
            return True
        case ops.Pad(value=0) | Gather(fill=0):
            return True
    return False


def rounding_of(node: Node, known: Mapping[Value, Quantize]) -> Quantize | None:
    """The quantisation of the node's output, or None. `known` has those of the values before it."""
    match node.op:
        case Quantize() as rounding:
            return rounding
        case Ingest(rounding=last):
            return last
        case ResNetUnit(epilogue=steps) | Depthwise(epilogue=steps) | Elementwise(epilogue=steps) if steps:
            return steps[-1] if isinstance(steps[-1], Quantize) else None
    of_inputs = {known.get(x) for x in node.inputs}
    return of_inputs.pop() if only_picks(node.op) and len(of_inputs) == 1 else None


def rounded_values(graph: Graph) -> dict[Value, Quantize]:
    known: dict[Value, Quantize] = {}
    for node in graph.nodes:
        if rounding := rounding_of(node, known):
            known[node.output] = rounding
    return known
