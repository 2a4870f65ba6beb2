"""Lays weights out in the order in which the kernels read them. tiles.cuh gives the reasons."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convserve.engine.cuda.layout import CHUNK, LARGEST, ceil_div, round_up
from convserve.engine.ops import Array, Conv, ConvTranspose, Quantize

SLAB = 32
"""Output channels come in slabs, and every per-channel array is padded to whole ones."""
SLAB_CHUNKS = SLAB // CHUNK
SLAB_WEIGHTS = 16 * SLAB // CHUNK
"""The chunks of weights for one slab and one run of input channels: 16 in fp16, or 32 in int8."""

Halves = NDArray[np.float16]
Words = NDArray[np.uint16]
"""Weights for the tensor cores. Each element is one fp16 weight, or two int8 ones."""


def slabs(channels: int) -> int:
    return ceil_div(channels, SLAB)


def padded(array: NDArray[Any], *multiples: int) -> NDArray[Any]:
    """The array with zeros appended along each axis, up to a multiple of the size given for that axis."""
    return np.pad(array, [(0, round_up(n, m) - n) for n, m in zip(array.shape, multiples, strict=True)])


def halves(array: NDArray[Any]) -> Halves:
    """Converts to fp16. A weight that overflows becomes NaN, as an activation does."""
    return np.where(np.abs(array) <= LARGEST, array, np.nan).astype(np.float16)


def weights(conv: Conv, integer: bool) -> NDArray[Any]:
    return conv.integer_weight() if integer else conv.weight


def _words(matrix: NDArray[Any], multiple: int) -> Words:
    """A matrix padded to whole slabs of rows, and to a multiple of words. Any type but int8 becomes fp16."""
    stored = matrix if matrix.dtype == np.int8 else halves(matrix)
    return np.ascontiguousarray(padded(stored, SLAB, 2 * multiple // stored.itemsize)).view(np.uint16)


def fragments(matrix: NDArray[Any], held: bool = False) -> Words:
    """Packs an [output, input] matrix in mma fragment order, as [run of input channels][slab][SLAB_WEIGHTS chunks].

    With `held` it is for `Accumulator::multiply_held`, whose input is a previous GEMM's result, still in registers.
    """
    runs = 2 if held and matrix.dtype != np.int8 else 1  # in a slab
    matrix = _words(matrix, 16 * runs)
    outputs, inputs = matrix.shape
    if held:  # lane q holds channels 8q to 8q + 7: each run's low and high pairs of words
        matrix = matrix.reshape(outputs, -1, 4, runs, 2, 2).transpose(0, 1, 3, 4, 2, 5)
    # Lane 4g + q supplies column g of an mma. The sums of columns 2p and 2p + 1 end up in the lanes with q = p,
    # so in mma j of the four that make a slab, those columns are given channels 8p + 2j and 8p + 2j + 1.
    slab, p, load, mma, odd, step, high, q, pair = range(9)  # j = 2 load + mma
    digits = matrix.reshape(outputs // SLAB, 4, 2, 2, 2, inputs // 16, 2, 4, 2)
    ordered = digits.transpose(step, slab, load, p, odd, q, mma, high, pair)
    return ordered.reshape(inputs // 16, outputs // SLAB, -1)


def swizzled_rows(matrix: NDArray[Any], pitch: int) -> Words:
    """[output, input channels] as [step][output][`pitch` chunks], where each step is a `Tile` for wgmma."""
    matrix = _words(matrix, pitch * CHUNK)
    # As in `fragments`, column 8j + 2p + odd of a slab is given channel 8p + 2j + odd.
    rows = matrix.reshape(-1, 4, 4, 2, matrix.shape[1]).swapaxes(1, 2).reshape(len(matrix), -1, pitch, CHUNK)
    row, chunk = np.ogrid[: len(rows), :pitch]
    return rows.swapaxes(0, 1)[:, row, chunk ^ row // (8 // pitch) % pitch]


def block_diagonal(conv: Conv, merged: int, multiple: int, integer: bool = False) -> NDArray[Any]:
    """Weights as [output, taps · inputs]. Every `merged` groups form one block, whose inputs pad to `multiple`."""
    out_channels, inputs = conv.weight.shape[:2]
    taps = weights(conv, integer).reshape(out_channels, inputs, -1).swapaxes(1, 2)
    matrix = np.zeros((out_channels, conv.window.taps, round_up(merged * inputs, multiple)), taps.dtype)
    place = np.arange(out_channels) // (out_channels // conv.groups) % merged
    for group in range(merged):
        matrix[place == group, :, group * inputs : (group + 1) * inputs] = taps[place == group]
    return matrix.reshape(out_channels, -1)


def pointwise_matrix(conv: Conv, integer: bool = False) -> NDArray[Any]:
    return weights(conv, integer)[:, :, 0, 0]


def filter_taps(conv: Conv | ConvTranspose, multiple: int) -> Halves:
    """A depthwise convolution's weights as [tap][channel], with the channels padded to a multiple."""
    return padded(halves(conv.weight).reshape(len(conv.weight), -1).T, 1, multiple)


def bias(*convs: Conv | None) -> Array:
    """The sum of the convolutions' biases."""
    present = [conv for conv in convs if conv]
    total = np.zeros(len(present[0].weight), np.float32)
    return padded(sum((conv.bias for conv in present if conv.bias is not None), total), SLAB)


def sum_scales(conv: Conv, input_rounding: Quantize) -> Array:
    """Each output channel's dequantisation scale: its weight scale times the input's scale."""
    assert conv.weight_scales is not None
    return padded(conv.weight_scales.astype(np.float64) * input_rounding.scale, SLAB).astype(np.float32)


def integer_bias(conv: Conv, input_rounding: Quantize) -> Array:
    """The bias, less what the input's zero point adds to each channel's sum.

    That is the same at every pixel, because the kernels pad with the zero point.
    """
    totals = padded(conv.integer_weight().reshape(len(conv.weight), -1).sum(1, np.int64), SLAB)
    offset = input_rounding.zero_point * totals * sum_scales(conv, input_rounding).astype(np.float64)
    return np.asarray(bias(conv) - offset, np.float32)


def scales_and_shifts(scale: Array, shift: Array) -> Array:
    """For each chunk, its eight scales and then its eight shifts."""
    chunks = [padded(array, SLAB).reshape(-1, CHUNK) for array in (scale, shift)]
    return np.stack(chunks, axis=1, dtype=np.float32)


def bundles(count: int, parts: Iterable[NDArray[Any]]) -> NDArray[np.uint8]:
    """Splits each part into `count` pieces, and interleaves them so that each step's constants are contiguous."""
    pieces = [np.ascontiguousarray(part).reshape(count, -1).view(np.uint8) for part in parts]
    return np.concatenate(pieces, axis=1)
