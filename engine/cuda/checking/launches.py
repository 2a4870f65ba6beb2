"""The check for plans that output gradients or inner layers: each launch is checked on the GPU's own inputs to it.

End to end, a correct gradient can differ from the CPU's by 10%, because rounding flips a few ReLUs. Here the CPU
recomputes each value from the values that the GPU stored, so the ReLUs agree and errors don't accumulate.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from convserve.engine.cpu.backend import CpuBackend
from convserve.engine.cuda.checking.check import SAMPLES, Checker, CheckReport, Probes
from convserve.engine.cuda.checking.error_metric import CHANNEL_FLOOR, FLOOR, TOLERANCE, ErrorMetric
from convserve.engine.gradients.backward import seeds_of
from convserve.engine.gradients.scaling import Tensors, run_scaled
from convserve.engine.graph import Graph, Value
from convserve.engine.ops import Array

if TYPE_CHECKING:
    from convserve.engine.cuda.backend import CudaBackend

TRIES = 3
"""A value fails only if it is wrong on this many samples. On one, its terms may cancel or overflow by chance."""


class LaunchChecker(Checker):
    """Checks every value that a plan stores. It supports tensor inputs only."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self.probes = graph, Probes(graph, None)
        self._seed_names = [seed.name for seed in seeds_of(graph)]
        self._gradients = graph.affected_by(seeds_of(graph))
        self._can_widen = not self._seed_names

    def check(self, backend: "CudaBackend", batch_size: int, pictures: bool) -> CheckReport:
        errors: dict[tuple[int, Value], float] = {}
        with ExitStack() as stack:
            cpu = None
            for row, inputs, stored in self._rows(backend, batch_size):
                names = {value: f"stored value {index}" for index, value in enumerate(stored)}
                cpu = cpu or stack.enter_context(closing(CpuBackend(_cut_at(self._graph, names), None, 1)))
                expected = cpu.run(inputs | {names[value]: x for value, x in stored.items()})
                for value, actual in stored.items():
                    floor = CHANNEL_FLOOR if value in self._gradients else FLOOR
                    error = ErrorMetric(expected[names[value]], False, floor).error(actual[0], 0)
                    errors[row, value] = min(error, errors.get((row, value), np.inf))
                if row == batch_size - 1 and max(errors.values()) <= TOLERANCE:
                    return CheckReport(
                        backend.device, dict.fromkeys(self._graph.outputs, max(errors.values()))
                    )
        off, error = next((value, error) for (_, value), error in errors.items() if error > TOLERANCE)
        plan = f" for tensors at batch {batch_size}"
        return CheckReport(backend.device, {off.name: error}, plan=plan, precision=backend.precision)

    def _rows(
        self, backend: "CudaBackend", batch_size: int
    ) -> Iterator[tuple[int, dict[str, Array], dict[Value, Array]]]:
        """For each try and each row: the row's index, its inputs, and the values that the GPU stored for it."""
        traced = {*self._graph.inputs, *self._graph.producers}
        for first in range(TRIES):
            inputs, outputs = self._run_for_check(
                backend, ((first + np.arange(batch_size)) % SAMPLES).tolist()
            )
            for row in range(batch_size):
                # Take the outputs from the captured CUDA graph, since that is what requests run.
                stored = backend.activations(inputs, row)
                stored |= {value: outputs[name][[row]] for name, value in self._graph.outputs.items()}
                known = {value: x for value, x in stored.items() if value in traced}
                yield row, {name: x[[row]] for name, x in inputs.items()}, known

    def _run_for_check(self, backend: "CudaBackend", samples: list[int]) -> tuple[Tensors, Tensors]:
        """The inputs and outputs of one run. The inputs are exact in fp16, and gradients are scaled as usual."""
        runs: list[tuple[Tensors, Tensors]] = []

        def run(inputs: Tensors) -> Tensors:
            exact = {name: x.astype(np.float16).astype(np.float32) for name, x in inputs.items()}
            runs.append((exact, backend.run_for_check(exact, self._graph.outputs)))
            return runs[-1][1]

        if self._seed_names:
            run_scaled(run, self.probes.tensors(samples), self._seed_names, self._graph.outputs)
        else:
            run(self.probes.tensors(samples))
        return runs[-1]


def _cut_at(graph: Graph, names: Mapping[Value, str]) -> Graph:
    """A graph that outputs these values, and whose nodes read each of them from an input of the same name instead."""
    fed = {value: replace(value, name=name) for value, name in names.items()}
    nodes = tuple(replace(node, inputs=tuple(fed.get(x, x) for x in node.inputs)) for node in graph.nodes)
    return Graph((*graph.inputs, *fed.values()), nodes, {name: value for value, name in names.items()})
