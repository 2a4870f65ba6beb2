"""Chooses the range of an activation: the one that gives the least squared error in eight bits."""

import numpy as np

from convserve.engine.ops import Array, Quantize

_BINS = 1 << 16
_BIN_VALUES = (np.arange(_BINS, dtype=np.uint32) << 16).view(np.float32)
_SHRINKS = np.geomspace(1, 1 / 32, 61)
"""The shares of the largest value that are tried as the end of a range."""


class Histogram:
    """Counts float32 values by their upper 16 bits, so that its bins cover any range to 1% without a first pass."""

    def __init__(self) -> None:
        self._counts = np.zeros(_BINS, np.int64)

    def add(self, values: Array) -> None:
        self._counts += np.bincount((values.view(np.uint32) >> 16).ravel(), minlength=_BINS)

    def best_rounding(self) -> Quantize:
        """Clipping rare large values makes the steps finer for all others."""
        seen = (self._counts > 0) & np.isfinite(_BIN_VALUES)
        values, counts = _BIN_VALUES[seen].astype(np.float64), self._counts[seen]
        lowest, highest = values.min(initial=0), values.max(initial=0)
        if highest - lowest < 255 * np.finfo(np.float32).tiny:
            return Quantize(1.0, 0)

        def squared_error(low: float, high: float) -> float:
            inside = values.clip(low, high)
            # Rounding leaves an error of step² / 12 on average, but never more than the value itself.
            rounding = np.minimum(inside**2, ((high - low) / 255) ** 2 / 12)
            return float(counts @ ((values - inside) ** 2 + rounding))

        low, high = lowest, highest
        for _ in range(2):  # each end in turn
            high = min(highest * _SHRINKS, key=lambda end: squared_error(low, end))
            low = min(lowest * _SHRINKS, key=lambda end: squared_error(end, high))
        scale = float(np.float32((high - low) / 255))
        return Quantize(scale, round(-low / scale))
