"""An error measure on which fp16's rounding scores low, and a fault in any single channel scores high."""

import numpy as np
from numpy.typing import NDArray

from convserve.engine.ops import Array

TOLERANCE = 5e-2
"""The largest error that passes. fp16 typically costs 1e-3, and a wrong kernel about 1."""
FLOOR = 0.1
"""A sample's error is relative to the expected root mean square, or to this if that is nearly zero."""
CHANNEL_FLOOR = 2.0**-14
"""The least scale that a channel's error is measured against. Below it, fp16 loses precision."""
CHANNEL_WEIGHT = 0.25
"""The worst of a thousand logits is off by several times their average, so a channel's error counts for less."""
FEW_VALUES = 16

Doubles = NDArray[np.float64]


class Yardstick:
    """Measures one output's error, relative to the size of its expected values on several samples.

    Nothing says which axis holds the channels, so each index of every axis is judged as one.
    """

    def __init__(self, expected: Array, by_channel: bool = True, floor: float = FLOOR) -> None:
        self._expected = expected
        finite = np.where(np.isfinite(expected), expected, 0).astype(np.float64)
        self._scale = max(float(np.sqrt(_rows(finite**2, 0).mean(1).max())), floor)
        self._channels = [self._scales(finite, axis) for axis in range(1, finite.ndim) if by_channel]

    def errors(self, batch: Array, samples: NDArray[np.intp]) -> Doubles:
        """Each row's error. A row that repeats an earlier one of its sample, as most do, costs only a comparison."""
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
        """What each channel's error is divided by: its root mean square, raised where that understates rounding."""
        channels = _rows(expected, axis).reshape(expected.shape[axis], len(expected), -1)
        size, spread = np.sqrt((channels**2).mean(2).max(1)), channels.std((1, 2))
        # Large terms may cancel, as in a logit near zero. Such a channel still varies as much as the others,
        # and if it has few values, it is among the smallest by chance.
        if (live := spread > 0).any():
            size = np.maximum(size, spread / np.median(spread[live] / size[live]))
        if channels.shape[2] < FEW_VALUES:
            size = np.maximum(size, np.quantile(size, 0.1, method="lower"))
        # A channel that a ReLU has mostly zeroed was larger before it, and so was its rounding error.
        mostly_zero = (channels == 0).mean((1, 2)) > 0.5
        return np.asarray(np.maximum(size, np.where(mostly_zero, self._scale, CHANNEL_FLOOR)))


def _rows(array: Doubles, axis: int) -> Doubles:
    """A row for each index of `axis`."""
    return np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)
