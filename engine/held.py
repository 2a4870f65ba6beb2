"""Results that stay on the device after a run, so that the caller can fetch only the parts that turn out to matter.

A detector's keypoints and mask prototypes take megabytes a photo, and the boxes that survive suppression need a few
kilobytes of them. Which boxes those are depends on each request's thresholds, so the graph cannot pick them itself.
"""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

from convserve.engine.ops import Array, Shape

EXTRA_COLUMNS = "detection:extra columns"
"""The extra [batch, channels, anchors] that every graph with held results has: keypoints, angles or mask weights."""

Indices = NDArray[np.intp]
Windows = NDArray[np.intp]
"""[windows, 4]: left, top, right and bottom, in a map's pixels. The last two are exclusive, and none is empty."""


class HeldResult(ABC):
    """One result of a batch. `samples` gives the batch's row for each thing that is asked for."""

    shape: Shape
    """Of one sample, with a batch axis of 1."""

    @abstractmethod
    def columns(self, samples: Indices, anchors: Indices) -> Array:
        """From a result [batch, channels, anchors], the channels of these anchors, as [anchors, channels]."""

    @abstractmethod
    def weighted_sums(self, samples: Indices, weights: Array, windows: Windows) -> Array:
        """From a result [batch, channels, height, width], each window's `weighted_sum`, flattened and joined."""


class HostResult(HeldResult):
    """A result that is in the host's memory already."""

    def __init__(self, array: Array) -> None:
        self._array, self.shape = array, (1, *array.shape[1:])

    def columns(self, samples: Indices, anchors: Indices) -> Array:
        return self._array[samples, :, anchors]

    def weighted_sums(self, samples: Indices, weights: Array, windows: Windows) -> Array:
        sums = [
            weighted_sum(self._array[sample], own, window).ravel()
            for sample, own, window in zip(samples, weights, windows, strict=True)
        ]
        return np.concatenate([np.zeros(0, np.float32), *sums])


def weighted_sum(maps: Array, weights: Array, window: Indices) -> Array:
    """A window of the sum of maps [channels, height, width], each times its weight."""
    left, top, right, bottom = window
    # Not a matrix product, which would copy the window, and wake BLAS threads that compete with the network's.
    summed: Array = np.einsum("c,cyx->yx", weights, maps[:, top:bottom, left:right])
    return summed


def areas(windows: Windows) -> Indices:
    return (windows[:, 2] - windows[:, 0]) * (windows[:, 3] - windows[:, 1])
