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


class Fp32Rerun:
    """One network's backends in fp32, for each input size, which are opened when a sample first needs them.

    They run one sample at a time, which takes the least memory and only one plan. They have their own arena and lane,
    so neither opening nor running them makes another batch wait.
    """

    def __init__(self, graphs: Sequence[Graph], open_backends: Callable[[], Sequence["CudaBackend"]]) -> None:
        self._open_backends = open_backends
        self._masks = [_masks_by_scores(graph) for graph in graphs]
        self._backends: Sequence[CudaBackend] = ()
        self._opening = ForkSafeLock()

    def repair(self, size_index: int, batch: "Batch", results: dict[str, Array]) -> dict[str, Array]:
        """Replaces each row that has NaN with its fp32 result. If the model gives NaN in fp32 too, the NaN stays."""
        names = [name for name in results if name != DECODE_FAILED]
        masks = self._masks[size_index]
        # A mask shows any NaN in the scores that it was made from, so skip those scores, which are much larger.
        rows = _rows_with_nan([results[name] for name in names if masks.get(name) not in results])
        if DECODE_FAILED in results:
            rows = [row for row in rows if not results[DECODE_FAILED][row]]
        if not rows:
            return results
        try:
            backend = self._backend(size_index)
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
        return self._backends[0].device_bytes if self._backends else 0

    def close(self) -> None:
        for backend in self._backends:
            backend.close()

    def _backend(self, size_index: int) -> "CudaBackend":
        with self._opening:
            if not self._backends:
                self._backends = self._open_backends()
                log.warning(
                    "an input may have overflowed fp16. Such inputs are run again in fp32, one at a "
                    "time; if they are common, --precision fp32 is faster"
                )
        return self._backends[size_index]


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
