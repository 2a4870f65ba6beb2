"""Reruns a sample in fp32 if it overflows fp16.

The kernels turn an overflow into NaN, which reaches that sample's results and no other's. So a batch in which nothing
overflows pays only for one pass over its results, on the host.

In a quantised graph, uint8 cannot hold NaN, so flags report an overflow (overflow_flags.py).
"""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from convserve.engine.errors import ModelError
from convserve.engine.forking import ForkSafeLock
from convserve.engine.graph import Graph
from convserve.engine.ops import Array, Reshape, Transpose
from convserve.engine.pictures import DECODE_FAILED
from convserve.engine.selections import INVALID_PIXEL, Mask

if TYPE_CHECKING:
    from convserve.engine.cuda.backend import Batch, CudaBackend

log = logging.getLogger(__name__)


class Fp32Network:
    """One network in fp32, which is opened when a sample first needs it.

    It runs one sample at a time, which takes the least memory and only one plan. It has its own arena and lane, so
    neither opening nor running it makes another batch wait.
    """

    def __init__(
        self,
        graphs: Sequence[Graph],
        open_backends: Callable[[], Sequence["CudaBackend"]],
        open_later_size: Callable[["CudaBackend", Graph], "CudaBackend"],
    ) -> None:
        """`open_backends` opens `graphs`, the start-up sizes. `open_later_size` opens another beside the first."""
        self.graphs, self._open_backends, self._open_later_size = graphs, open_backends, open_later_size
        self.backends: Sequence[CudaBackend] = ()
        self._opening = ForkSafeLock()

    def open_at(self, graph: Graph) -> "CudaBackend":
        with self._opening:
            if not self.backends:
                self.backends = self._open_backends()
                log.warning(
                    "an input may have overflowed fp16. Such inputs are run again in fp32, one at a "
                    "time; if they are common, --precision fp32 is faster"
                )
        if graph in self.graphs:
            return self.backends[self.graphs.index(graph)]
        return self._open_later_size(self.backends[0], graph)


class Fp32Rerun:
    """Repairs the batches of one input size. Closing that of a start-up size closes the whole `network`."""

    def __init__(self, graph: Graph, network: Fp32Network) -> None:
        self._graph, self._network = graph, network
        self._masks = _masks_by_scores(graph)
        self._backend: CudaBackend | None = None
        self._opening = ForkSafeLock()

    def open(self) -> "CudaBackend":
        with self._opening:
            self._backend = self._backend or self._network.open_at(self._graph)
            return self._backend

    def rows_to_repair(self, results: Mapping[str, Array]) -> list[int]:
        # A mask shows any NaN in the scores that it was made from, so skip those scores, which are much larger.
        names = [name for name in results if name != DECODE_FAILED and self._masks.get(name) not in results]
        rows = _rows_with_nan([results[name] for name in names])
        return [row for row in rows if DECODE_FAILED not in results or not results[DECODE_FAILED][row]]

    def repair(self, batch: "Batch", results: dict[str, Array], rows: Sequence[int]) -> dict[str, Array]:
        """Replaces the rows with their fp32 results. If the model gives NaN in fp32 too, the NaN stays."""
        names = [name for name in results if name != DECODE_FAILED]
        try:
            backend = self.open()
            answers = [backend.results(_one_row(batch, row), names) for row in rows]
        except ModelError as error:  # such as a lack of memory, which must not fail the rest of the batch
            log.error("an input may have overflowed fp16, and cannot be run again in fp32: %s", error)
            return results
        repaired = {
            name: array.astype(np.float32 if array.dtype == np.float16 else array.dtype)
            for name, array in results.items()
        }
        for row, answer in zip(rows, answers, strict=True):
            for name, array in answer.items():
                repaired[name][row] = array[0]
        return repaired

    @property
    def device_bytes(self) -> int:
        return sum(backend.device_bytes for backend in self._network.backends[:1])

    @property
    def own_bytes(self) -> int:
        return self._backend.own_bytes if self._backend else 0

    def close(self) -> None:
        if self._graph in self._network.graphs:
            for backend in self._network.backends:
                backend.close()
        elif self._backend:
            self._backend.close()


def _masks_by_scores(graph: Graph) -> dict[str, str]:
    """Maps the name of each result that a mask is computed from, in any axis order, to that mask's name."""
    masks = {
        node.inputs[0]: name
        for name, value in graph.results.items()
        if (node := graph.producers.get(value)) and isinstance(node.op, Mask)
    }
    for node in graph.nodes:
        if isinstance(node.op, Reshape | Transpose) and node.inputs[0] in masks:
            masks[node.output] = masks[node.inputs[0]]
    return {name: masks[value] for name, value in graph.results.items() if value in masks}


def _rows_with_nan(arrays: Collection[Array]) -> list[int]:
    rows: set[int] = set()
    for array in arrays:
        if _has_nan(array):
            rows.update(row for row in range(len(array)) if _has_nan(array[row : row + 1]))
    return sorted(rows)


def _has_nan(array: Array) -> bool:
    """`max` propagates NaN and allocates nothing. In a mask, INVALID_PIXEL stands for NaN."""
    largest = array.max()
    return bool(largest == INVALID_PIXEL if array.dtype == np.uint8 else largest != largest)


def _one_row(batch: "Batch", row: int) -> "Batch":
    if isinstance(batch, Mapping):
        return {name: tensor[row : row + 1] for name, tensor in batch.items()}
    return [batch[row]]
