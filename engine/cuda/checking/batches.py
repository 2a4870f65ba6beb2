"""The check for a graph that computes across its batch, such as a batch norm that uses batch statistics."""

from collections.abc import Mapping
from contextlib import closing
from typing import TYPE_CHECKING

import numpy as np

from convserve.engine.cpu.backend import CpuBackend
from convserve.engine.cuda import layout
from convserve.engine.cuda.checking.check import SAMPLES, Checker, CheckReport, Probes
from convserve.engine.cuda.checking.error_metric import TOLERANCE, ErrorMetric
from convserve.engine.graph import Graph, Value
from convserve.engine.ops import Array, BatchNorm
from convserve.engine.pictures import Normalization

if TYPE_CHECKING:
    from convserve.engine.cuda.backend import CudaBackend


def checker_for(graph: Graph, normalization: Normalization | None) -> Checker:
    return (BatchChecker if graph.mixes_samples else Checker)(graph, normalization)


class BatchChecker(Checker):
    """Compares each plan with the CPU's answer to the same whole batch."""

    _can_widen = False

    def __init__(self, graph: Graph, normalization: Normalization | None) -> None:
        self._graph, self.probes = graph, Probes(graph, normalization)

    def check(self, backend: "CudaBackend", batch_size: int, pictures: bool) -> CheckReport:
        graph, rows = self._graph, np.arange(batch_size)
        seeds = (rows % SAMPLES).tolist()
        with closing(CpuBackend(graph, None, batch_size)) as cpu:
            expected = cpu.run(self.probes.tensors(seeds))
        actual: Mapping[str, Array] = backend.run_for_check(self.probes.batch(seeds, pictures), graph.outputs)
        unstable = _after_few_values(graph, batch_size)
        errors = {
            name: float(ErrorMetric(expected[name]).errors(actual[name], rows).max())
            for name, value in graph.outputs.items()
            if value not in unstable
        }
        # Report only the first output that fails: each batch norm has an output, and later ones inherit the error.
        off = next((name for name, error in errors.items() if error > TOLERANCE), None)
        if off is None:
            return CheckReport(backend.device, {name: errors.get(name, 0.0) for name in graph.outputs})
        plan = f" for {'pictures' if pictures else 'tensors'} at batch {batch_size}"
        return CheckReport(backend.device, {off: errors[off]}, plan=plan)


def _after_few_values(graph: Graph, batch_size: int) -> set[Value]:
    """The values after a batch norm over very few numbers, whose tiny variance can magnify any rounding."""
    unstable: set[Value] = set()
    for node in graph.nodes:
        few = batch_size * layout.pixels(node.output.shape) < SAMPLES
        normalizes = isinstance(node.op, BatchNorm) and node.op.mixes_samples
        if (few and normalizes) or unstable.intersection(node.inputs):
            unstable.add(node.output)
    return unstable
