"""Expands `DynamicQuantize` into simpler ops, for backends and files that cannot quantise each sample separately."""

import numpy as np

from convserve.engine.graph import Node, Value
from convserve.engine.ops import Arithmetic, DynamicQuantize, Operator, Quantize, Reduce
from convserve.engine.rewriter import Rewriter, graph_pass

_TO_BYTE = Quantize(1.0, 0)
_NARROWEST_RANGE = 2**-14
"""Keeps a tensor of zeros from being divided by zero. It is fp16's smallest normal number."""


@graph_pass
def expand_dynamic_quantization(node: Node, rewriter: Rewriter) -> Value | None:
    if not isinstance(node.op, DynamicQuantize):
        return None
    (x,) = node.inputs

    def apply(operator: Operator, a: Value, b: Value | float) -> Value:
        if isinstance(b, Value):
            return rewriter.emit(Arithmetic(operator), a, b, name=node.name)
        constant = np.full([1] * len(x.shape), b, np.float32)
        return rewriter.emit(Arithmetic(operator, constant), a, name=node.name)

    def largest(value: Value) -> Value:
        """The sample's largest element, or zero if that is larger."""
        every_axis = Reduce("Max", tuple(range(1, len(x.shape))))
        return apply("Max", rewriter.emit(every_axis, value, name=node.name), 0)

    def to_level(fraction: Value, zero_point: Value | None = None) -> Value:
        level = apply("Mul", fraction, 255)
        return rewriter.emit(_TO_BYTE, apply("Add", level, zero_point) if zero_point else level)

    below = largest(apply("Mul", x, -1))
    width = apply("Max", apply("Add", largest(x), below), _NARROWEST_RANGE)
    zero_point = to_level(apply("Div", below, width))
    steps = apply("Sub", to_level(apply("Div", x, width), zero_point), zero_point)
    return rewriter.emit(Arithmetic("Mul"), apply("Div", steps, 255), width, layers=node.layers)
