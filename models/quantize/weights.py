"""Rounds a layer's weights to integers, so that its output changes as little as it can.

A layer's inputs are correlated, above all those of neighbouring pixels. So the error from rounding one weight can
largely be made up by the weights that are not rounded yet. This is GPTQ (Frantar et al., 2022), applied to
separate blocks of input channels, which bounds its time and memory.
"""

from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from convserve.engine.cpu.saturation import LARGEST_SAFE_WEIGHT
from convserve.engine.ops import Array, Conv, Linear

_MAX_BLOCK = 576
"""The most weights of one filter that compensate for each other's errors: 64 channels of a 3×3 convolution."""
_POSITIONS = 196
"""How many of a photo's positions are sampled."""
_DAMPING = 0.1
"""The share of the mean variance that is added to each input's, so that nothing relies on a chance correlation."""
_CHUNK = 32
"""Errors are passed on to the rest of a block after this many weights, in one matrix product."""


class InputStatistics:
    """The means of the inputs that one output of a layer reads, and their covariance within each block."""

    def __init__(self, op: Conv | Linear) -> None:
        self._op, self._random = op, np.random.default_rng(0)
        channels, taps = op.weight.shape[1], op.weight[0, 0].size
        fitting = [n for n in range(1, channels + 1) if channels % n == 0 and n * taps <= _MAX_BLOCK]
        self._width = max(fitting, default=1) * taps
        self.groups = op.groups if isinstance(op, Conv) else 1
        blocks = self.groups * channels * taps // self._width
        self._count = 0
        self._sums = np.zeros((blocks, self._width))
        self._products = np.zeros((blocks, self._width, self._width), np.float32)

    def add(self, x: Array) -> None:
        """Takes the layer's input for one photo."""
        samples = self._sample(x[0])
        blocks = np.ascontiguousarray(samples.reshape(len(samples), -1, self._width).swapaxes(0, 1))
        self._count += len(samples)
        self._sums += blocks.sum(axis=1)
        self._products += blocks.swapaxes(1, 2) @ blocks

    def means(self) -> Array:
        """[groups, weights of a filter]."""
        return (self._sums / self._count).astype(np.float32).reshape(self.groups, -1)

    def covariance(self) -> Array:
        """[blocks, width, width], damped."""
        means = self._sums / self._count
        covariance = self._products / self._count - means[:, :, None] * means[:, None, :]
        # The second term covers the rounding of sums in float32, where inputs hardly vary around their means.
        damping = _DAMPING * np.einsum("bii->bi", covariance).mean() + 1e-4 * means**2
        return np.asarray(covariance + np.eye(self._width) * damping.clip(min=1e-20)[:, None])

    def _sample(self, x: Array) -> Array:
        """A row for each of some positions, with its inputs in the order of a filter's weights."""
        if isinstance(self._op, Linear):
            patches = x.reshape(1, -1, x.shape[-1])
        else:
            window = self._op.window
            top, left, bottom, right = window.padding
            spans = sliding_window_view(
                np.pad(x, [(0, 0), (top, bottom), (left, right)]), window.span, (1, 2)
            )
            taps = spans[
                :, :: window.stride[0], :: window.stride[1], :: window.dilation[0], :: window.dilation[1]
            ]
            patches = np.moveaxis(taps, 0, 2)
        height, width = patches.shape[:2]
        chosen = self._random.choice(height * width, min(height * width, _POSITIONS), replace=False)
        return patches[np.divmod(chosen, width)].reshape(len(chosen), -1)


def round_weights(op: Conv | Linear, inputs: InputStatistics) -> Conv | Linear:
    """The layer with one scale for each output channel, and a bias that keeps the mean of each channel as it was.

    Its integers stay within ±64. With larger ones, x86 processors without VNNI saturate their 16-bit sums, and
    onnxruntime and OpenVINO give wrong answers there without a warning.
    """
    filters = op.weight.reshape(len(op.weight), -1)
    largest = np.abs(filters).max(axis=1)
    # A near-zero filter gets a coarser scale, so that its bias still fits the kernels' 32-bit sums.
    scales = np.maximum(largest, largest.max() / 1024 or 1) / np.float32(LARGEST_SAFE_WEIGHT)
    covariance = inputs.covariance()
    width = covariance.shape[-1]
    by_group = (filters / scales[:, None]).reshape(inputs.groups, len(filters) // inputs.groups, -1, width)
    blocks = by_group.transpose(0, 2, 3, 1)
    integers = _round_with_feedback(blocks.reshape(len(covariance), width, -1).copy(), covariance)
    rounded = integers.reshape(blocks.shape).transpose(0, 3, 1, 2).reshape(filters.shape) * scales[:, None]
    lost = (filters - rounded).reshape(inputs.groups, -1, filters.shape[1])
    bias = np.einsum("gfi,gi->gf", lost, inputs.means()).ravel() + (0 if op.bias is None else op.bias)
    return replace(op, weight=rounded.reshape(op.weight.shape), bias=bias, weight_scales=scales)


def _round_with_feedback(weights: Array, covariance: Array) -> Array:
    """Rounds [blocks, inputs, filters] in place, an input at a time, and passes each error on to the later inputs."""
    factor = np.linalg.cholesky(np.linalg.inv(covariance))
    feedback = (factor / np.einsum("bii->bi", factor)[:, None, :]).astype(np.float32)
    for start in range(0, weights.shape[1], _CHUNK):
        stop = min(start + _CHUNK, weights.shape[1])
        errors = np.empty_like(weights[:, start:stop])
        for index in range(start, stop):
            owed = feedback[:, index : index + 1, start:index] @ errors[:, : index - start]
            wanted = weights[:, index] - owed[:, 0]
            weights[:, index] = np.rint(wanted).clip(-LARGEST_SAFE_WEIGHT, LARGEST_SAFE_WEIGHT)
            errors[:, index - start] = wanted - weights[:, index]
        weights[:, stop:] -= feedback[:, stop:, start:stop] @ errors
    return weights
