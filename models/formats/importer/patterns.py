"""Puts back together the layers that an exporter spelled out, so that summaries show them and kernels fuse them.

A rule looks at one node and the nodes before it, and may return another way to compute it. Nodes that become unused
are dropped afterwards, so a rule need not check whether they have other readers.
"""

from dataclasses import replace

import numpy as np

from convserve.engine import ops
from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Activation, Arithmetic, Array, Conv, LayerNorm, Linear, Operator, Reduce
from convserve.engine.rewriter import Rewriter
from convserve.models.formats.importer.activations import spelled_activation
from convserve.models.formats.importer.attention import restore_attention


def restore_layers(graph: Graph) -> Graph:
    # Order matters: expansions hide the operands that later rules match, and `_bias` completes a layer norm.
    for rule in (_broadcast, _activation, _layer_norm, _bias, _padding, restore_attention, _shared_rounding):
        graph = Rewriter(graph).apply(rule)
    return graph


def _broadcast(node: Node, rewriter: Rewriter) -> Value | None:
    """Removes the expansion from `x * gate.expand_as(x)`. The builder records it as a product with ones."""
    if isinstance(node.op, Arithmetic) and len(node.inputs) == 2:
        for kept, expanded in ((0, 1), (1, 0)):
            source, ones = _with_constant(rewriter.producer(node.inputs[expanded]), "Mul") or (None, None)
            if source and np.all(ones == 1) and node.inputs[kept].shape == node.output.shape:
                inputs = (node.inputs[0], source) if expanded else (source, node.inputs[1])
                if source.shape != node.inputs[expanded].shape:
                    return rewriter.emit(node.op, *inputs, layers=node.layers)
    return None


def _activation(node: Node, rewriter: Rewriter) -> Value | None:
    # Match in the original graph, where the start of a long spelling has not been replaced as a shorter one.
    found = spelled_activation(rewriter.original, rewriter.original.producers[node.output])
    return rewriter.emit(*found, layers=node.layers) if found else None


def _layer_norm(node: Node, rewriter: Rewriter) -> Value | None:
    """Matches scale * (x - mean) / sqrt(mean((x - mean)²) + epsilon), whose squares would overflow in fp16."""

    made_by = rewriter.producer

    def centring(value: Value) -> tuple[Value, Reduce] | None:
        match made_by(value):
            case Node(Arithmetic("Sub"), (x, mean)):
                match made_by(mean):
                    case Node(Reduce("Avg", [_]) as average, (same,)) if same is x:
                        return x, average
        return None

    def squared(value: Value) -> Value | None:
        match made_by(value):
            case Node(Arithmetic("Mul"), (a, b)) if a is b:
                return a
        base, power = _with_constant(made_by(value), "Pow") or (None, None)
        return base if np.all(power == 2) else None

    if not (scaled := _with_constant(node, "Mul")):
        return None
    match made_by(scaled[0]):
        case Node(Arithmetic("Div"), (centred, deviation)) if found := centring(centred):
            x, average = found
        case _:
            return None
    match made_by(deviation):
        case Node(Activation("Sqrt"), (padded,)) if shifted := _with_constant(made_by(padded), "Add"):
            variance, epsilon = shifted
        case _:
            return None
    match made_by(variance):
        case Node(op, (square,)) if op == average and (base := squared(square)) and centring(base) == found:
            scale = _along(scaled[1], average.axes[0], x)
            if scale is not None and epsilon.size == 1:
                norm = LayerNorm(scale, None, average.axes[0], epsilon.item())
                return rewriter.emit(norm, x, layers=node.layers)
    return None


def _bias(node: Node, rewriter: Rewriter) -> Value | None:
    x, constant = _with_constant(node, "Add") or (None, None)
    if x is None or constant is None or not (layer := rewriter.absorbable(x)):
        return None
    op = layer.op
    if not isinstance(op, Conv | ops.ConvTranspose | Linear | LayerNorm) or op.bias is not None:
        return None
    axis = op.axis if isinstance(op, LayerNorm) else len(x.shape) - 1 if isinstance(op, Linear) else 1
    bias = _along(constant, axis, x)
    return None if bias is None else rewriter.amend(layer, replace(op, bias=bias))


def _padding(node: Node, rewriter: Rewriter) -> Value | None:
    match node.op, rewriter.producer(node.inputs[0]):
        case Conv() as conv, Node(
            ops.Pad(((0, 0), (0, 0), (top, bottom), (left, right)), "constant", 0), (x,)
        ):
            own = conv.window.padding
            window = replace(
                conv.window, padding=(own[0] + top, own[1] + left, own[2] + bottom, own[3] + right)
            )
            return rewriter.emit(replace(conv, window=window), x, layers=node.layers)
    return None


def _shared_rounding(node: Node, rewriter: Rewriter) -> Value | None:
    """TensorRT's files quantise a tensor again for each of its readers. This merges equal `Quantize` nodes."""
    if not isinstance(node.op, ops.Quantize):
        return None
    source = rewriter.original.producers[node.output].inputs[0]
    first = next(reader for reader in rewriter.original.readers[source] if reader.op == node.op)
    return first.output if first.output is not node.output else None


def _with_constant(node: Node | None, operator: Operator) -> tuple[Value, Array] | None:
    """(x, constant), if the node computes `x operator constant`."""
    match node:
        case Node(Arithmetic(found, constant, False), (x,)) if found == operator and constant is not None:
            return x, constant
    return None


def _along(constant: Array, axis: int, x: Value) -> Array | None:
    """The constant as a vector, if it holds one number for each index of that axis of `x`."""
    return constant.reshape(-1) if constant.size == constant.shape[axis] == x.shape[axis] else None
