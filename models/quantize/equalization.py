"""Scales down a tensor's outlier channels, without changing what the network computes.

All channels of an activation share one scale, so a single wide channel makes the steps coarse for the others. ReLU,
pooling and sums commute with a positive factor for each channel. The convolutions that write such a tensor can thus
divide a channel by a factor, if those that read it multiply by the same (Nagel et al., 2019). The factor is the square
root of the channel's excess, which splits that evenly between the activation and the weights (Xiao et al., 2022).
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Activation, Arithmetic, Array, Conv, Pool


def scalable_groups(graph: Graph) -> list[set[Value]]:
    """The sets of tensors whose channels can be scaled together, such as one stage's residual stream.

    Only convolutions write and read them. Outputs and pooled embeddings are thus in none, and keep their values.
    """
    groups: dict[Value, set[Value]] = {}
    for node in graph.nodes:
        joined = {node.output}
        if _commutes(node):
            joined = joined.union(*(groups.get(value, {value}) for value in node.inputs))
        groups |= dict.fromkeys(joined, joined)

    def is_scalable(value: Value) -> bool:
        if value in graph.inputs or value in graph.results.values():
            return False
        nodes = graph.producers[value], *graph.readers[value]
        return all(isinstance(node.op, Conv) or _commutes(node) for node in nodes)

    distinct = {id(group): group for group in groups.values()}
    return [group for group in distinct.values() if all(map(is_scalable, group))]


def equalize(graph: Graph, peaks: Mapping[Value, Array]) -> Graph:
    """The graph with the outlier channels of some tensors scaled down.

    `peaks` has [photos, channels] for each of those tensors: the largest magnitudes.
    """
    factors: defaultdict[Value, Array] = defaultdict(lambda: np.ones(1, np.float32))
    for group in scalable_groups(graph):
        if excesses := [_excess(peaks[value]) for value in group if value in peaks]:
            factors |= dict.fromkeys(group, np.sqrt(np.max(excesses, axis=0)))

    def scaled(node: Node) -> Node:
        if not isinstance(conv := node.op, Conv):
            return node
        outputs = factors[node.output]
        inputs = np.broadcast_to(factors[node.inputs[0]], node.inputs[0].shape[1]).reshape(conv.groups, -1)
        by_filter = inputs.repeat(len(conv.weight) // conv.groups, axis=0) / outputs[:, None]
        bias = None if conv.bias is None else conv.bias / outputs
        return replace(node, op=replace(conv, weight=conv.weight * by_filter[..., None, None], bias=bias))

    return replace(graph, nodes=tuple(map(scaled, graph.nodes)))


def _commutes(node: Node) -> bool:
    """Whether scaling a channel of each input by a positive factor scales that channel of the output by the same."""
    match node.op:
        case Activation("ReLU" | "LeakyReLU") | Arithmetic("Add", None):
            return len(set(node.input_shapes)) == 1
        case Pool():
            return node.output.shape[2:] != (1, 1)
    return False


def _excess(peaks: Array) -> Array:
    """Each channel's range on a typical photo, over an ordinary channel's on any photo. It is at least 1.

    Channels that only some photos excite are left alone, since other photos will excite others just as much.
    """
    ordinary = np.median(peaks.max(axis=0))
    return np.asarray(np.maximum(np.median(peaks, axis=0) / (ordinary or np.inf), 1))
