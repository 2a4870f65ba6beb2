"""Graph rewrites that save copies and arithmetic which onnxruntime's own optimiser leaves in.

onnxruntime runs convolutions in a layout with blocked channels. To slice channels it converts the tensor to the plain
layout and back, and to concatenate it copies. Both run on one thread while the other cores wait.
"""

from dataclasses import replace
from itertools import accumulate, pairwise
from math import prod

from convserve.engine.cpu.affine_passes import fold_affines
from convserve.engine.cpu.integer_passes import prepare_integer_layers
from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Activation, Arithmetic, Concat, Conv, Resize, Slice
from convserve.engine.rewriter import Rewriter
from convserve.engine.window import Window


def optimize(graph: Graph) -> Graph:
    graph = fold_affines(prepare_integer_layers(graph))
    for rule in (_slice_filters, _convolve_before_enlarging):
        graph = Rewriter(graph).apply(rule)
    return graph


def _slice_filters(node: Node, rewriter: Rewriter) -> Value | None:
    """Where a convolution and its activation are only split, as in YOLO's blocks, each part gets its own."""
    channels = _sliced_channels(node)
    if channels is None or not _is_only_split(node.inputs[0], rewriter.original):
        return None
    activation = rewriter.producer(node.inputs[0])
    if not (activation and isinstance(activation.op, Activation)):
        return None
    match rewriter.absorbable(activation.inputs[0]):
        case Node(Conv(weight, bias, window, groups=1, weight_scales=None), (x,)):
            part = Conv(weight[channels], None if bias is None else bias[channels], window)
            return rewriter.emit(activation.op, rewriter.emit(part, x), layers=node.layers)
    return None


def _sliced_channels(node: Node) -> slice | None:
    """The channels that a node keeps, if it is a slice of consecutive channels and nothing else."""
    if not isinstance(node.op, Slice):
        return None
    _, channels, *others = node.op.ranges
    whole = others == [range(size) for size in node.inputs[0].shape[2:]]
    return slice(channels.start, channels.stop) if whole and channels.step == 1 else None


def _is_only_split(value: Value, graph: Graph) -> bool:
    """Whether the value is read only by channel slices, which together take no more channels than it has."""
    readers = graph.readers[value]
    return (
        value not in graph.results.values()
        and all(map(_sliced_channels, readers))
        and sum(reader.output.shape[1] for reader in readers) <= value.shape[1]
    )


def _convolve_before_enlarging(node: Node, rewriter: Rewriter) -> Value | None:
    """Splits a 1×1 convolution of a concatenation with an upsampled part, as in a feature pyramid.

    Each part gets its own convolution, and the results are added. Nothing is concatenated, and the upsampled part is
    convolved while it is still small.
    """
    conv, concat = node.op, rewriter.producer(node.inputs[0])
    if not (isinstance(conv, Conv) and conv.window == Window((1, 1)) and conv.groups == 1):
        return None
    if not (concat and concat.op == Concat(1)) or conv.weight_scales is not None:
        return None
    enlargements = [_enlargement(part, rewriter) for part in concat.inputs]
    if not any(enlargements):
        return None
    bounds = pairwise(accumulate((part.shape[1] for part in concat.inputs), initial=0))
    terms = []
    for part, enlargement, (start, stop) in zip(concat.inputs, enlargements, bounds, strict=True):
        share = replace(conv, weight=conv.weight[:, start:stop], bias=None if start else conv.bias)
        if enlargement:
            terms.append(rewriter.emit(enlargement.op, rewriter.emit(share, *enlargement.inputs)))
        else:
            terms.append(rewriter.emit(share, part))
    total, *others = terms
    for term in others:
        total = rewriter.emit(Arithmetic("Add"), total, term, layers=node.layers)
    return total


def _enlargement(value: Value, rewriter: Rewriter) -> Node | None:
    """The value's producer, if that is a nearest-neighbour upsampling."""
    match node := rewriter.producer(value):
        case Node(Resize(size, "nearest"), (x,)) if prod(size) > prod(x.shape[2:]):
            return node
    return None
