"""Compares a GPU's results with the CPU backend's, which shares no pass and no kernel with it."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from math import prod
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from convserve.engine.cpu import CpuBackend
from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Activation, Array, Reshape, Shape, Softmax
from convserve.engine.pictures import Normalization, Picture

if TYPE_CHECKING:
    from convserve.engine.cuda.backend import Batch, CudaBackend

TOLERANCE = 5e-2
"""fp16 typically costs 1e-3, and a wrong kernel about 1."""
FLOOR = 0.1
"""Errors are relative to the expected values' root mean square, or to this if they are nearly zero."""

_LOGITS = "logits of "


@dataclass(frozen=True)
class CheckReport:
    device: str
    errors: Mapping[str, float]
    """For each output, before any final softmax or sigmoid. Infinite if a value is not finite."""
    first_layer_off: str | None = None

    @property
    def passed(self) -> bool:
        return max(self.errors.values()) <= TOLERANCE

    def __str__(self) -> str:
        errors = ", ".join(
            f"{name!r} {'is not finite' if np.isinf(error) else f'differs by {error:.1e}'}"
            for name, error in self.errors.items()
        )
        where = f"; the first layer that is off is {self.first_layer_off!r}" if self.first_layer_off else ""
        verdict = "agrees" if self.passed else "disagrees"
        return f"{self.device} {verdict} with the CPU: output {errors} (the limit is {TOLERANCE:.0e}){where}."


def with_logits(graph: Graph) -> Graph:
    """Keeps what each output was before a final softmax or sigmoid, which would hide an error or magnify it."""

    def logits(output: Value, value: Value) -> Value:
        match graph.producers.get(value):
            case Node(Softmax() | Activation("Sigmoid"), (before,)):
                return before
            case Node(Reshape(), (before,)):
                return logits(output, before)
        return output

    extras = {_LOGITS + name: logits(value, value) for name, value in graph.outputs.items()}
    return replace(graph, extras={**graph.extras, **extras})


def probe(graph: Graph, normalization: Normalization | None, copies: int = 1) -> "Batch":
    """Copies of a sample that is like a photo. On white noise, many networks answer next to nothing."""
    if normalization:
        return [
            Picture((255 * _scene(graph.inputs[0].shape)[0]).astype(np.uint8).transpose(1, 2, 0))
        ] * copies
    return {
        value.name: (2 * _scene(value.shape) - 1).astype(np.float32).repeat(copies, 0)
        for value in graph.inputs
    }


def _scene(shape: Shape) -> NDArray[np.float64]:
    """Values in [0, 1]: flat patches with sharp edges, at every scale, the large ones strongest."""
    random = np.random.default_rng(0)
    scene = np.zeros(shape)
    for size in (1, 3, 8, 21, 55):
        patches = np.ix_(*(np.arange(n) // (size if axis > 1 else 1) for axis, n in enumerate(shape)))
        scene += size**0.5 * random.random(shape)[patches]
    return (scene - scene.min()) / (np.ptp(scene) or 1) if prod(shape) > 1 else random.random(shape)


def compare(
    graph: Graph, normalization: Normalization | None, backend: "CudaBackend", batch_size: int = 1
) -> CheckReport:
    """`graph` is what the backend was given, from `with_logits`."""
    sample, batch = probe(graph, normalization), probe(graph, normalization, batch_size)

    def errors(values: Mapping[str, Value], actual: Mapping[str, Array]) -> dict[str, float]:
        with closing(CpuBackend(graph.ending_at(values), normalization, 1)) as cpu:
            expected = cpu.run(sample) if isinstance(sample, Mapping) else cpu.run_pictures(sample)
        return {name: _error(actual[name], expected[name]) for name in values}

    logits = {_LOGITS + name: graph.extras[_LOGITS + name] for name in graph.outputs}
    by_output = errors(logits, backend.results(batch, logits))
    result = CheckReport(backend.device, dict(zip(graph.outputs, by_output.values(), strict=True)))
    if result.passed:
        return result

    stored = {value: array for value, array in backend.activations(batch).items() if value in graph.producers}
    values = {value.name: value for value in stored}
    by_layer = errors(values, {value.name: array for value, array in stored.items()}) if stored else {}
    return replace(
        result, first_layer_off=next((n for n, error in by_layer.items() if error > TOLERANCE), None)
    )


def _error(actual: Array, expected: Array) -> float:
    """The worst sample's."""
    if not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return float("inf")
    difference, size = (
        np.sqrt(np.square(x, dtype=np.float64).reshape(len(x), -1).mean(1).max())
        for x in (actual - expected, expected)
    )
    return float(difference / max(size, FLOOR))
