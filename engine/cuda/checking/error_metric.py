"""The check's error metric: small for fp16's rounding noise, and large for a fault in even a single channel."""

import numpy as np
from numpy.typing import NDArray

from convserve.engine.ops import Array

TOLERANCE = 5e-2
"""The largest error that passes. fp16's rounding typically gives 1e-3, and a broken kernel about 1."""
FLOOR = 0.1
"""A sample's error is divided by the RMS of the expected values, or by this if that is smaller."""
CHANNEL_FLOOR = 2.0**-14
"""The same floor for one channel's error. It is fp16's smallest normal number."""
CHANNEL_WEIGHT = 0.25
"""The worst of a thousand logits is off by several times their average, so a channel's error counts for less."""
FEW_VALUES = 16

Doubles = NDArray[np.float64]


class ErrorMetric:
    """Measures one output's error, relative to the RMS of its expected values over several samples.

    The channel axis is unknown, so every index of every axis is treated as a channel.
    """

    def __init__(self, expected: Array, by_channel: bool = True, floor: float = FLOOR) -> None:
        self._expected = expected
        finite = np.where(np.isfinite(expected), expected, 0).astype(np.float64)
        self._scale = max(float(np.sqrt(_rows(finite**2, 0).mean(1).max())), floor)
        self._channels = [self._scales(finite, axis) for axis in range(1, finite.ndim) if by_channel]

    def errors(self, batch: Array, samples: NDArray[np.intp]) -> Doubles:
        """Each row's error. Most rows equal an earlier row of the same sample, and reuse its error."""
        errors, latest = np.empty(len(batch)), dict[int, int]()
        for row, sample in enumerate(samples.tolist()):
            repeats = sample in latest and np.array_equal(batch[row], batch[latest[sample]])
            errors[row] = errors[latest[sample]] if repeats else self.error(batch[row], sample)
            latest[sample] = row
        return errors

    def error(self, actual: Array, sample: int) -> float:
        """The larger of the whole sample's error and its worst channel's. Infinite if a value is NaN."""
        expected = self._expected[sample]
        with np.errstate(invalid="ignore"):  # equal infinities agree
            squares = np.where(actual == expected, 0, np.square(actual - expected, dtype=np.float64))
        errors = [np.sqrt(squares.mean()) / self._scale]
        for axis, scales in enumerate(self._channels):
            errors.append(CHANNEL_WEIGHT * (np.sqrt(_rows(squares, axis).mean(1)) / scales).max())
        return float(np.inf if np.isnan(errors[0]) else max(errors))

    def _scales(self, expected: Doubles, axis: int) -> Doubles:
        """What each channel's error is divided by: its RMS, raised where that would exaggerate rounding noise."""
        channels = _rows(expected, axis).reshape(expected.shape[axis], len(expected), -1)
        size, spread = np.sqrt((channels**2).mean(2).max(1)), channels.std((1, 2))
        # A channel can be small because large terms cancel, as in a logit near zero, so also scale by how much it
        # varies. A channel with few values can be small by chance, so floor it at the 10th percentile.
        if (live := spread > 0).any():
            size = np.maximum(size, spread / np.median(spread[live] / size[live]))
        if channels.shape[2] < FEW_VALUES:
            size = np.maximum(size, np.quantile(size, 0.1, method="lower"))
        # A channel that a ReLU has mostly zeroed was larger before it, and so was its rounding error.
        mostly_zero = (channels == 0).mean((1, 2)) > 0.5
        return np.asarray(np.maximum(size, np.where(mostly_zero, self._scale, CHANNEL_FLOOR)))


def _rows(array: Doubles, axis: int) -> Doubles:
    """Reshapes the array to a matrix with one row for each index of `axis`."""
    return np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)
