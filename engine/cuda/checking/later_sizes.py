"""The check for an input size that is opened after start-up, which a request is waiting for.

The start-up check has proved the network's passes, weights and types. What is new is each launch's geometry and place
in the arena, and one sample exercises all of that. So the CPU computes one sample, for the size's first plan. That
plan is then the reference for the others, which need several samples to expose a mix-up of rows.

Few samples give a noisy estimate of an output's scale. So this check only ever passes a plan: the full one refuses it.
"""

from typing import TYPE_CHECKING

import numpy as np

from convserve.engine.cuda.checking.check import SAMPLES, Checker
from convserve.engine.graph import Graph
from convserve.engine.ops import Array
from convserve.engine.pictures import Normalization

if TYPE_CHECKING:
    from convserve.engine.cuda.backend import CudaBackend


def require_at_later_size(
    graph: Graph,
    normalization: Normalization | None,
    limit: float,
    backend: "CudaBackend",
    batch_size: int,
    pictures: bool,
) -> None:
    """Raises CheckFailed unless the plan passes. `limit` is the start-up check's. Nothing is kept between calls."""
    is_first_plan = batch_size == 1 and pictures == (normalization is not None)
    quick = _QuickChecker(graph, normalization, min(batch_size, SAMPLES), None if is_first_plan else backend)
    if not quick.worst_error(backend, batch_size, pictures) <= limit:
        Checker(graph, normalization).require(backend, batch_size, pictures)


class _QuickChecker(Checker):
    """Takes the expected values from the first plan of `proven` or, without one, from the CPU."""

    def __init__(
        self, graph: Graph, normalization: Normalization | None, samples: int, proven: "CudaBackend | None"
    ) -> None:
        self._proven = proven
        super().__init__(graph, normalization, samples)

    def _reference(self, samples: int) -> dict[str, Array]:
        if not self._proven:
            return super()._reference(samples)
        batches = (self.probes.batch([sample], self._takes_pictures) for sample in range(samples))
        runs = [self._run_stages(self._proven, batch) for batch in batches]
        return {name: np.concatenate([run[name] for run in runs]) for name in self.logits}

    def _quantization_noise(self) -> float:
        return 0.0  # the start-up check's limit allows for it
