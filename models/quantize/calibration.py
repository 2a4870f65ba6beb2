"""Measures a float network's activations on photos, and builds its int8 version for any choice of layers."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from convserve.engine.cpu.backend import CpuBackend
from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import RELU, Activation, Arithmetic, Array, Conv, Linear
from convserve.engine.pictures import Normalization, Picture
from convserve.models.quantize.equalization import equalize
from convserve.models.quantize.placement import int8_candidates, place, rounded_values
from convserve.models.quantize.progress import progress
from convserve.models.quantize.ranges import Histogram
from convserve.models.quantize.weights import InputStatistics, round_weights

_FLAT_BELOW = {"Hardswish": -3.0, "GELU": -4.0, "GELUTanh": -4.0, "SiLU": -8.0, "Mish": -8.0}
"""Below these inputs, each activation function is within 0.003 of zero."""


class Calibration:
    """The ranges of a graph's activations and its rounded weights. Its batch norms must be folded already."""

    def __init__(self, graph: Graph, normalization: Normalization, pictures: Sequence[Picture]) -> None:
        self.normalization, self._pictures = normalization, pictures
        self.graph = self._equalized(graph)
        """The float graph that the int8 forms are made from."""
        self.layers = int8_candidates(self.graph)

        histograms = {value: Histogram() for value in rounded_values(self.graph, self.layers)}
        ops = {layer: layer.op for layer in self.layers if isinstance(layer.op, Conv | Linear)}
        inputs = {layer: InputStatistics(op) for layer, op in ops.items()}
        for arrays in self._observe(self.graph, histograms, "Calibrating"):
            for value, histogram in histograms.items():
                histogram.add(self._without_flat_part(value, arrays))
            for layer, statistics in inputs.items():
                statistics.add(arrays[layer.inputs[0]])
        self._roundings = {value: each.best_rounding() for value, each in histograms.items()}
        self._int8_ops = {
            layer: round_weights(ops[layer], inputs.pop(layer))
            for layer in progress(self.layers, "Rounding weights", "layer")
        }

    def quantized(self, layers: Collection[Node]) -> Graph:
        """The graph with these of `self.layers` in int8."""
        return place(self.graph, {layer: self._int8_ops[layer] for layer in layers}, self._roundings)

    def _equalized(self, graph: Graph) -> Graph:
        layers = [layer for layer in int8_candidates(graph) if isinstance(layer.op, Conv)]
        peaks: dict[Value, list[Array]] = {layer.inputs[0]: [] for layer in layers}
        for arrays in self._observe(graph, peaks, "Measuring channels") if peaks else ():
            for value, rows in peaks.items():
                rows.append(np.abs(arrays[value]).max(axis=(0, 2, 3)))
        return equalize(graph, {value: np.stack(rows) for value, rows in peaks.items()})

    def _observe(self, graph: Graph, values: Collection[Value], step: str) -> Iterator[dict[Value, Array]]:
        """Yields the values for each photo in turn."""
        named = {str(index): value for index, value in enumerate(values)}
        backend = CpuBackend(graph.ending_at(named), self.normalization, 1)
        for picture in progress(self._pictures, step, "photo"):
            yield {named[name]: array for name, array in backend.run_pictures([picture]).items()}

    def _without_flat_part(self, value: Value, arrays: Mapping[Value, Array]) -> Array:
        """Clamps a tensor at the level below which its activation function is flat, so no range is wasted there."""
        reader = self.graph.sole_reader(value)
        match reader:
            case Node(Activation(function)) if function in _FLAT_BELOW:
                return np.maximum(arrays[value], np.float32(_FLAT_BELOW[function]))
            case Node(Arithmetic("Add"), (a, b), total) if (other := b if a is value else a) in arrays:
                after = self.graph.sole_reader(total)
                if after and after.op == RELU and other.shape == value.shape:
                    return np.maximum(arrays[value], -np.maximum(arrays[other], 0))
        return arrays[value]
