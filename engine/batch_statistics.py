"""Runs a graph's batch norms on each batch's own statistics, and keeps their moving averages."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from math import prod

import numpy as np
from numpy.typing import NDArray

from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Array, BatchNorm, Moments

Statistics = NDArray[np.float64]
"""[2, channels]: the means, then the variances."""


def batch_norms(graph: Graph) -> dict[str, BatchNorm]:
    """The graph's batch norms by layer name, in execution order."""
    return {node.name: node.op for node in graph.nodes if isinstance(node.op, BatchNorm)}


def measuring(graph: Graph) -> Graph:
    """A copy of the graph whose batch norms use each batch's statistics, and output those under their names."""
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
    """The smallest batch that gives every batch norm at least two values per channel, as a variance needs."""
    lone = (prod(node.output.shape[2:]) == 1 for node in graph.nodes if isinstance(node.op, BatchNorm))
    return 2 if any(lone) else 1


@dataclass(frozen=True)
class Drift:
    """How far the measured statistics are from those that a layer has stored, averaged over its channels."""

    layer: str
    channels: int
    mean_shift: float
    """The distance between the means, in units of the stored standard deviation."""
    spread_factor: float
    """The larger standard deviation over the smaller, as a geometric mean. 1 if they are equal."""


class MovingStatistics:
    """Updates each layer's stored statistics as moving = momentum × moving + (1 − momentum) × batch.

    The batch's variance is the unbiased one. Layers that share their statistics in the file (the same `stored_as`)
    update one average in turn.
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
        """Adds one batch, given the outputs of a `measuring` graph. The batch must be at least `smallest_batch`."""
        for name in self._norms:
            samples, batch = len(outputs[name]), outputs[name][0].T.astype(float)
            count = samples * prod(graph.producers[graph.outputs[name]].inputs[0].shape[2:])
            batch[1] *= count / (count - 1)
            self._moving[self._keys[name]] = self._momentum * self[name] + (1 - self._momentum) * batch
            self._totals[name] += samples * batch
        self.samples += samples
        self.batches += 1

    def drift(self) -> list[Drift]:
        """Each layer's drift over all batches so far, weighted by batch size. It does not depend on the momentum."""
        drifts = []
        for name, op in self._norms.items():
            mean, variance = self._totals[name] / self.samples
            own, seen = (np.sqrt(x + op.epsilon) for x in (op.variance, variance))
            shift, factor = np.abs(mean - op.mean) / own, np.abs(np.log(seen / own))
            drifts.append(Drift(name, len(mean), float(shift.mean()), float(np.exp(factor.mean()))))
        return drifts
