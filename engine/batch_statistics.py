"""Runs a graph's batch norms on each batch's own statistics, and keeps their moving averages."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from math import prod

import numpy as np
from numpy.typing import NDArray

from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Array, BatchNorm, Moments

Statistics = NDArray[np.float64]
"""The channels' means, and in a second row their variances."""


def batch_norms(graph: Graph) -> dict[str, BatchNorm]:
    """By the layer's name, in the order in which they run."""
    return {node.name: node.op for node in graph.nodes if isinstance(node.op, BatchNorm)}


def measuring(graph: Graph) -> Graph:
    """The graph with `use_global_stats=False`, whose outputs are each batch norm's `Moments`, under its name."""
    nodes, outputs = [], {}
    for node in graph.nodes:
        if isinstance(node.op, BatchNorm):
            op = Moments()
            outputs[node.name] = Value(f"{node.name} moments", op.output_shape(*node.input_shapes), op.dtype)
            nodes.append(Node(op, node.inputs, outputs[node.name], node.layers))
            node = replace(node, op=replace(node.op, use_global_stats=False))
        nodes.append(node)
    return Graph(graph.inputs, tuple(nodes), outputs).ending_at(outputs)


def smallest_batch(graph: Graph) -> int:
    """The fewest samples that give every batch norm two values for each channel, and so a variance."""
    lone = (prod(node.output.shape[2:]) == 1 for node in graph.nodes if isinstance(node.op, BatchNorm))
    return 2 if any(lone) else 1


@dataclass(frozen=True)
class Drift:
    """How far the batches' statistics lie from one layer's own, averaged over its channels."""

    layer: str
    channels: int
    mean_shift: float
    """The distance between the means, in the layer's own standard deviations."""
    spread_factor: float
    """The larger standard deviation over the smaller, as a geometric mean. 1 if they are equal."""


class MovingStatistics:
    """moving = momentum × moving + (1 − momentum) × batch, with the unbiased variance, from the graph's own onwards.

    Layers that a file stores as one, with the same `stored_as`, update one average in turn.
    """

    def __init__(self, graph: Graph, momentum: float) -> None:
        self._momentum, self._norms = momentum, batch_norms(graph)
        self._keys: dict[str, Hashable] = {name: op.stored_as or name for name, op in self._norms.items()}
        self._moving = {self._keys[name]: np.array(op.statistics, float) for name, op in self._norms.items()}
        self._totals = {name: np.zeros_like(self[name]) for name in self._norms}
        self.samples = self.batches = 0

    def __getitem__(self, layer: str) -> Statistics:
        return self._moving[self._keys[layer]]

    def update(self, graph: Graph, outputs: Mapping[str, Array]) -> None:
        """Takes in one batch, by the outputs of a `measuring` graph. It has at least the `smallest_batch`."""
        for name in self._norms:
            samples, batch = len(outputs[name]), outputs[name][0].T.astype(float)
            count = samples * prod(graph.producers[graph.outputs[name]].inputs[0].shape[2:])
            batch[1] *= count / (count - 1)
            self._moving[self._keys[name]] = self._momentum * self[name] + (1 - self._momentum) * batch
            self._totals[name] += samples * batch
        self.samples += samples
        self.batches += 1

    def drift(self) -> list[Drift]:
        """Of the batches so far, each weighted by its size. The momentum plays no part."""
        drifts = []
        for name, op in self._norms.items():
            mean, variance = self._totals[name] / self.samples
            own, seen = (np.sqrt(x + op.epsilon) for x in (op.variance, variance))
            shift, factor = np.abs(mean - op.mean) / own, np.abs(np.log(seen / own))
            drifts.append(Drift(name, len(mean), float(shift.mean()), float(np.exp(factor.mean()))))
        return drifts
