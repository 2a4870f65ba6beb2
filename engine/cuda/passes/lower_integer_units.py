"""Chooses which quantised convolutions run in int8, and fuses their projection shortcuts.

The others compute in float, on the dequantised weights and inputs.
"""

from dataclasses import replace

from convserve.engine.cuda.layout import channels
from convserve.engine.cuda.ops import POINTWISE, Depthwise, ResNetUnit
from convserve.engine.cuda.roundings import rounded_values
from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Conv, Quantize
from convserve.engine.rewriter import Rewriter

FEWEST_CHANNELS = 16
"""With fewer input channels, most of each mma would be padding. Such a layer is a stem, and has its own fp16 kernel."""
MOST_PRODUCTS = 2**31 // (255 * 128)
"""The most products in one output's sum. More could overflow int32."""


def lower_integer_units(graph: Graph) -> Graph:
    if not (rounded := rounded_values(graph)):
        return graph

    def suits(conv: Conv, x: Value) -> bool:
        return (
            conv.weight_scales is not None
            and x in rounded
            and channels(x.shape) >= FEWEST_CHANNELS
            and conv.weight[0].size <= MOST_PRODUCTS
        )

    def lower(node: Node, rewriter: Rewriter) -> Value | None:
        unit, x, z = node.op, node.inputs[0], node.inputs[-1]
        if not isinstance(unit, ResNetUnit) or unit.gated or node.compute_type == "fp32":
            return None
        if not suits(unit.conv, x) or (unit.shortcut and not suits(unit.shortcut, z)):
            return None
        if unit.conv.window == POINTWISE and _adjoins_depthwise(node, graph):
            return None
        unit = replace(unit, integer=True)
        match rewriter.absorbable(z) if unit.residual else None:
            case Node(ResNetUnit(integer=True, epilogue=() | (Quantize(),)) as other, (source,)) as side:
                unit = replace(unit, residual=False, shortcut=other.conv, shortcut_rounding=rounded.get(z))
                return rewriter.emit(unit, x, source, layers=side.layers + node.layers)
        return rewriter.emit(unit, *node.inputs, layers=node.layers)

    return Rewriter(graph).apply(lower)


def _adjoins_depthwise(node: Node, graph: Graph) -> bool:
    """Such a layer stays in fp16, so that it can fuse into `inverted_residual` and never store its hidden tensor."""
    neighbours = graph.producers.get(node.inputs[0]), graph.sole_reader(node.output)
    return any(other and isinstance(other.op, Depthwise) for other in neighbours)
