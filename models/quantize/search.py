"""Finds the layers whose quantisation costs the most accuracy for their MACs, and keeps the fewest in float."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from convserve.engine.cpu.backend import CpuBackend
from convserve.engine.graph import Graph, Node
from convserve.engine.ops import Array
from convserve.engine.pictures import Picture
from convserve.models.quantize.calibration import Calibration
from convserve.models.quantize.placement import output_layers
from convserve.models.quantize.progress import progress


def choices_of_layers(
    calibration: Calibration,
    pictures: Sequence[Picture],
    disagreement: Callable[[Graph], float],
    allowed: float,
) -> Iterator[list[Node]]:
    """Yields the layers to run in int8: all of them if that looks good enough, and then a more careful choice.

    Args:
        pictures: a few, since each layer is tried alone on all of them.
        disagreement: estimates it for a graph.
        allowed: the most disagreement that the proof will accept.
    """
    layers = calibration.layers
    with_all = disagreement(calibration.quantized(layers))
    if with_all <= allowed:
        yield layers

    # A choice that only just passes on these photos may fail on others, so the search aims well inside the bound.
    target = min(with_all, allowed) * 2 / 3
    errors = _errors_alone(calibration, pictures)
    worst_first = sorted(layers, key=lambda layer: errors[layer] / layer.macs, reverse=True)

    def suffices(left_out: int) -> bool:
        return disagreement(calibration.quantized(worst_first[left_out:])) <= target

    yield worst_first[bisect_left(range(len(layers)), True, lo=1, key=suffices) :]


def _errors_alone(calibration: Calibration, pictures: Sequence[Picture]) -> dict[Node, float]:
    """For each layer alone in int8, the squared error that reaches the output layers, relative to their variance.

    The model's own outputs would not do: a detector's boxes, in pixels, would outweigh its scores.
    """
    ends = {str(index): layer.output for index, layer in enumerate(output_layers(calibration.graph))}

    def run(graph: Graph) -> list[Array]:
        backend = CpuBackend(graph.ending_at(ends), calibration.normalization, 1)
        runs = [backend.run_pictures([picture]) for picture in pictures]
        return [np.concatenate([each[name] for each in runs]) for name in ends]

    expected = run(calibration.graph)
    variances = [float(array.var()) or 1 for array in expected]
    errors = {}
    for layer in progress(calibration.layers, "Ranking layers", "layer"):
        arrays = zip(run(calibration.quantized([layer])), expected, variances, strict=True)
        errors[layer] = sum(float(np.square(a - b).mean()) / variance for a, b, variance in arrays)
    return errors
