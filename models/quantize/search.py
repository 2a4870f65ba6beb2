"""Finds the layers that hurt the answers most for their size, and leaves as few of them in float as it must."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import numpy as np

from convserve.engine.cpu.backend import CpuBackend
from convserve.engine.graph import Graph, Node
from convserve.engine.ops import Array
from convserve.engine.pictures import Normalization, Picture
from convserve.models.quantize.calibration import Calibration
from convserve.models.quantize.placement import output_layers
from convserve.models.quantize.progress import progress


def choose_layers(
    calibration: Calibration,
    normalization: Normalization,
    pictures: Sequence[Picture],
    is_close_enough: Callable[[Graph], bool],
) -> list[Node]:
    """The layers to run in int8. Each is tried alone on all of `pictures`, so those should be few."""
    layers = calibration.layers
    if is_close_enough(calibration.quantized(layers)):
        return layers
    errors = _errors_alone(calibration, normalization, pictures)
    worst_first = sorted(layers, key=lambda layer: errors[layer] / layer.macs, reverse=True)

    def suffices(left_out: int) -> bool:
        return is_close_enough(calibration.quantized(worst_first[left_out:]))

    return worst_first[bisect_left(range(len(layers)), True, lo=1, key=suffices) :]


def _errors_alone(
    calibration: Calibration, normalization: Normalization, pictures: Sequence[Picture]
) -> dict[Node, float]:
    """For each layer alone in int8, the squared error that reaches the output layers, relative to their variance.

    The model's own outputs would not do: a detector's boxes, in pixels, would outweigh its scores.
    """
    ends = {str(index): layer.output for index, layer in enumerate(output_layers(calibration.graph))}

    def run(graph: Graph) -> list[Array]:
        backend = CpuBackend(graph.ending_at(ends), normalization, 1)
        runs = [backend.run_pictures([picture]) for picture in pictures]
        return [np.concatenate([each[name] for each in runs]) for name in ends]

    expected = run(calibration.graph)
    variances = [float(array.var()) or 1 for array in expected]
    errors = {}
    for layer in progress(calibration.layers, "Ranking layers", "layer"):
        arrays = zip(run(calibration.quantized([layer])), expected, variances, strict=True)
        errors[layer] = sum(float(np.square(a - b).mean()) / variance for a, b, variance in arrays)
    return errors
