"""Keeps an fp16 overflow visible in a quantised graph, where 8-bit values cannot carry the NaN that marks it.

A kernel that has to quantise a NaN sets its sample's flag. The flags are one more result of the fused graph, and the
host then writes NaN into that sample's other results. The host also checks input tensors itself, so that the first
layer can write bytes directly. Photos need no such check.
"""

from collections.abc import Mapping
from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convserve.engine.cuda.layout import LARGEST
from convserve.engine.cuda.ops import Ingest
from convserve.engine.graph import Graph
from convserve.engine.ops import Array
from convserve.engine.selections import INVALID_PIXEL

OVERFLOW_FLAGS = "overflow flags"
"""The name of that result, which has 0 or NaN for each sample. Only a graph that needs it has it."""


def input_limits(graph: Graph) -> dict[str, float]:
    """The largest magnitude that each input of a fused graph can have. Empty if the graph stores no bytes.

    An input that the model quantises first has no limit, because it saturates before it is narrowed to fp16.
    """
    if not any(value.quantization for value in graph.producers):
        return {}
    return {
        node.inputs[0].name: inf if node.op.rounding else LARGEST
        for node in graph.nodes
        if isinstance(node.op, Ingest)
    }


def apply_flags(results: dict[str, NDArray[Any]]) -> None:
    """Removes the flags from a batch's results, if present, and marks each flagged sample's results as invalid."""
    if OVERFLOW_FLAGS in results:
        _invalidate(results, np.isnan(results.pop(OVERFLOW_FLAGS)[:, 0]))


def apply_input_limits(
    results: Mapping[str, NDArray[Any]], inputs: Mapping[str, Array], limits: Mapping[str, float]
) -> None:
    """Marks a sample's results as invalid if one of its inputs holds NaN or exceeds its limit."""
    for name, limit in limits.items():
        rows = np.asarray(inputs[name], np.float32).reshape(len(inputs[name]), -1)
        _invalidate(results, ~((rows.max(1) <= limit) & (rows.min(1) >= -limit)))


def _invalidate(results: Mapping[str, NDArray[Any]], samples: NDArray[np.bool_]) -> None:
    if samples.any():
        for array in results.values():
            array[samples] = np.nan if array.dtype.kind == "f" else INVALID_PIXEL
