"""Keeps an fp16 overflow visible in a quantised graph, where 8-bit values cannot carry the NaN that marks it.

A kernel that has to quantise a NaN sets its sample's flag. The flags are one more result of the fused graph, and the
host then writes NaN into that sample's other results.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from convserve.engine.selections import INVALID_PIXEL

OVERFLOW_FLAGS = "overflow flags"
"""The name of that result, which has 0 or NaN for each sample. Only a graph that needs it has it."""


def apply_flags(results: dict[str, NDArray[Any]]) -> None:
    """Removes the flags from a batch's results, if present, and marks each flagged sample's results as invalid."""
    if OVERFLOW_FLAGS in results and (flagged := np.isnan(results.pop(OVERFLOW_FLAGS)[:, 0])).any():
        for array in results.values():
            array[flagged] = np.nan if array.dtype.kind == "f" else INVALID_PIXEL
