"""Keeps an overflow of fp16 visible in a quantised graph, where the NaN that stands for it cannot pass through bytes.

A kernel that would store a NaN as a byte sets its sample's flag instead. The flags are one more result of the fused
graph, and the host puts the NaN back into that sample's other results.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from convserve.engine.selections import SPOILT

OVERFLOW_FLAGS = "overflow flags"
"""The name of that result, which has 0 or NaN for each sample. Only a graph that needs it has it."""


def apply_flags(results: dict[str, NDArray[Any]]) -> None:
    """Takes the flags out of a batch's results, if they are there, and spoils each flagged sample's in place."""
    if OVERFLOW_FLAGS in results and (flagged := np.isnan(results.pop(OVERFLOW_FLAGS)[:, 0])).any():
        for array in results.values():
            array[flagged] = np.nan if array.dtype.kind == "f" else SPOILT
