"""Bounds the magnitudes of a fused graph's values, to tell which of them could overflow fp16."""

from collections.abc import Mapping
from math import inf

from convserve.engine.cuda.layout import LARGEST
from convserve.engine.cuda.ops import Elementwise, Gather, Ingest, Residual, ResNetUnit
from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Activation, Arithmetic, Pool, Quantize, Reduce

_NEVER_GROW = ("ReLU", "SiLU", "GELU", "GELUTanh", "Hardswish", "Mish", "Abs")
_WITHIN_ONE = ("Sigmoid", "Hardsigmoid", "Tanh")


def may_overflow(graph: Graph) -> set[Value]:
    """The fp16 values that could be too large for that type, although the graph's inputs are not."""
    bounds: dict[Value, float] = dict.fromkeys(graph.inputs, LARGEST)
    found = set()
    for node in graph.nodes:
        y = node.output
        bounds[y] = _bound(node, bounds)
        if y.dtype == "float16" and bounds[y] > LARGEST:
            found.add(y)
            bounds[y] = LARGEST  # anything larger has become NaN
    return found


def _bound(node: Node, bounds: Mapping[Value, float]) -> float:
    """The largest magnitude that the node's output can have, given those of its inputs."""
    inputs = [bounds[x] for x in node.inputs]
    match node.op:
        case Ingest(rounding=Quantize(scale)):
            bound = 255 * scale
        case Gather(fill=fill):
            bound = max(abs(fill), *inputs)
        case Ingest() | Pool() | Reduce() | Elementwise(None):
            bound = inputs[0]
        case Elementwise(Arithmetic("Add" | "Sub", None)):
            bound = sum(inputs)
        case Elementwise(Arithmetic("Mul", None), residual=False):
            bound = inputs[0] * inputs[1]
        case _:
            bound = inf
    for step in getattr(node.op, "epilogue", ()):
        match step:
            case Quantize(scale):
                bound = 255 * scale
            case Residual():
                bound += inf if isinstance(node.op, ResNetUnit) and node.op.shortcut else inputs[-1]
            case Activation("Clip", low, high):
                bound = max(abs(low), abs(high))
            case Activation(function) if function in _WITHIN_ONE:
                bound = 1
            case Activation(function) if function in _NEVER_GROW:
                pass
            case _:
                bound = inf
    return bound
