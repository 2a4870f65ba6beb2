"""Rounds a layer's weights to integers, and corrects its bias for the shift that this causes."""

from dataclasses import replace

import numpy as np

from convserve.engine.ops import Array, Conv, Linear

MAX_WEIGHT = 64
"""x86 processors without VNNI add two products of a byte and a weight in 16 bits, and saturate without a warning.

Weights up to 64 cannot overflow that, so the file gives the same answers on every processor and in every runtime.
"""


def quantize_weights(op: Conv | Linear, input_means: Array) -> Conv | Linear:
    """The layer with one scale for each output channel. `input_means` has the mean of each input channel."""
    rows = op.weight.reshape(len(op.weight), -1)
    largest = np.abs(rows).max(axis=1)
    scales = np.where(largest > 0, largest / MAX_WEIGHT, 1).astype(np.float32)
    weight = (np.rint(rows / scales[:, None]) * scales[:, None]).reshape(op.weight.shape)
    groups = op.groups if isinstance(op, Conv) else 1
    lost = (op.weight - weight).reshape(groups, -1, weight.shape[1], weight[0, 0].size).sum(axis=3)
    shift = np.einsum("goi,gi->go", lost, input_means.reshape(groups, -1)).ravel().astype(np.float32)
    return replace(
        op, weight=weight, bias=shift if op.bias is None else op.bias + shift, weight_scales=scales
    )
