"""Computes the argmax of bilinearly upsampled logits, without upsampling all of them.

The result is that of torch's `interpolate(logits, size, mode="bilinear", align_corners=False).argmax(1)`.

A **cell** is the square between four neighbouring pixels of the logits. Inside it, every class's logit is the same
weighted mean of its four corners. So a class that another matches or beats at all four cannot win anywhere in the
cell. Most cells have one best class at every corner, and are filled with it. The others lie along the mask's edges,
and only the few classes that are left in each are interpolated.
"""

from dataclasses import dataclass
from math import ceil, floor
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from convserve.engine.ops import Array

Classes = NDArray[np.uint8]
Indices = NDArray[np.intp]
PixelBox = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels."""

_LONGEST_RUN = 64
_TOO_SMALL_TO_PRUNE = 4
"""In a tile of so few pixels, interpolating every class takes less time than ruling some out."""
_NUMBERS_AT_ONCE = 2**18
"""Tiles are worked on in groups with about this many pixels or logits, so that their arrays stay in the cache."""


def edge_pixels(classes: NDArray[Any]) -> NDArray[np.bool_]:
    """Where logits are needed: the pixels that have a neighbour of another class, diagonal ones included."""
    mixed = _mixed_cells(np.pad(classes, 1, "edge"))
    return np.asarray(mixed[:-1, :-1] | mixed[:-1, 1:] | mixed[1:, :-1] | mixed[1:, 1:])


def _mixed_cells(classes: NDArray[Any]) -> NDArray[np.bool_]:
    """Whether the four corners of each cell differ."""
    first = classes[:-1, :-1]
    return np.asarray((first != classes[:-1, 1:]) | (first != classes[1:, :-1]) | (first != classes[1:, 1:]))


@dataclass(frozen=True)
class _Axis:
    """The mask's rows or columns, split into **runs** that each lie in one cell. Two crossing runs make a **tile**."""

    cell_of_line: Indices
    ends: Indices
    """[2, runs]: the lines of the logits before and after each run."""
    lines: Indices
    """[longest run, runs]. A shorter run repeats its last line."""
    weights: Array
    """[2, longest run, runs]: the interpolation weights of the two ends, for each line."""

    @classmethod
    def of(cls, start: float, stop: float, size: int) -> Self:
        """The axis of `size` lines that covers the logits from `start` to `stop`. It rounds in fp32, as torch does."""
        first, last = floor(start), ceil(stop) - 1
        step = np.float32(stop - start) / np.float32(size)
        centres = start + np.float64(step) * (np.arange(size) + 0.5) - 0.5
        coordinates = np.minimum(centres.astype(np.float32), last)
        # The lines before the first centre get runs of their own, or that cell would make every run longer.
        breaks = np.flatnonzero(np.diff(np.floor(coordinates), prepend=-np.inf))
        starts = _run_starts(breaks, size)
        lengths = np.diff(starts, append=size)
        lines = starts + np.minimum(np.arange(lengths.max())[:, None], lengths - 1)
        shares, cells = np.modf(np.maximum(coordinates, first))
        cells = cells.astype(np.intp)
        ends = np.stack([cells[starts], np.minimum(cells[starts] + 1, last)])
        return cls(cells, ends, lines, np.stack([1 - shares[lines], shares[lines]]))


def _run_starts(breaks: Indices, size: int) -> Indices:
    """The breaks, and further lines between them so that no run is longer than `_LONGEST_RUN`."""
    offsets = np.arange(size) - np.repeat(breaks, np.diff(breaks, append=size))
    return np.flatnonzero(offsets % _LONGEST_RUN == 0)


def scaled_classes(classes: Classes, edge_logits: Array, window: PixelBox, size: tuple[int, int]) -> Classes:
    """The mask, of this width and height, for a window of the logits.

    `classes` has each pixel's best, and `edge_logits` is [pixels, classes] for its `edge_pixels`, in order.
    """
    columns, rows = _Axis.of(window[0], window[2], size[0]), _Axis.of(window[1], window[3], size[1])
    mask = classes.take(columns.cell_of_line, 1).take(rows.cell_of_line, 0)

    corners = [classes.take(y, 0).take(x, 1) for y in rows.ends for x in columns.ends]
    row_runs, column_runs = np.nonzero(np.any([corner != corners[0] for corner in corners[1:]], 0))
    logit_rows = np.cumsum(edge_pixels(classes), dtype=np.int32).reshape(classes.shape) - 1
    tile_pixels = len(rows.lines) * len(columns.lines)
    step = _NUMBERS_AT_ONCE // max(tile_pixels, edge_logits.shape[1])
    for start in range(0, len(row_runs), step):
        down, across = row_runs[start : start + step], column_runs[start : start + step]
        at = rows.ends[:, None, down], columns.ends[:, across]
        logits = edge_logits[logit_rows[at]].astype(np.float32, copy=False)
        weights = rows.weights[..., down], columns.weights[..., across]
        if tile_pixels <= _TOO_SMALL_TO_PRUNE:
            best = _best_of_all(logits, *weights)
        else:
            best = _best_of_contenders(logits, _contenders(logits, classes[at]), *weights)
        mask.reshape(-1)[rows.lines[:, None, down] * size[0] + columns.lines[:, across]] = best
    return mask


def _best_of_all(logits: Array, row_weights: Array, column_weights: Array) -> Classes:
    """[rows, columns, tiles]: each pixel's best class, from the corners' logits as [2, 2, tiles, classes]."""
    (above, below), (before, after) = row_weights[:, :, None, :, None], column_weights[..., None]
    top, bottom = logits[:, None, 0] * before + logits[:, None, 1] * after
    return np.asarray((top * above + bottom * below).argmax(-1), np.uint8)


def _contenders(logits: Array, winners: Classes) -> NDArray[np.bool_]:
    """[tiles, classes]: the classes that can win in a tile. Such a class wins a corner, or beats each winner at one.

    `logits` is [2, 2, tiles, classes], and `winners` is [2, 2, tiles].
    """
    tiles, winners = np.arange(winners.shape[-1]), winners.reshape(4, -1)
    contenders = np.ones(logits.shape[2:], bool)
    for winner in winners:
        contenders &= (logits > logits[:, :, tiles, winner, None]).any((0, 1))
    contenders[tiles, winners] = True
    return contenders


def _best_of_contenders(
    logits: Array, contenders: NDArray[np.bool_], row_weights: Array, column_weights: Array
) -> Classes:
    """[rows, columns, tiles]: each pixel's best contender. Of equals, it is the lowest class.

    Round n interpolates every tile's nth contender. The tiles with the most come first, so a round takes a slice.
    """
    counts = contenders.sum(1)
    order = np.argsort(-counts, kind="stable")
    listed, firsts = np.flatnonzero(contenders), (np.cumsum(counts) - counts)[order]
    values = logits.reshape(2, 2, 1, -1).take(listed, -1)
    labels = (listed % contenders.shape[1]).astype(np.uint8)
    (above, below), (before, after) = row_weights.take(order, -1)[:, :, None], column_weights.take(order, -1)

    shape = len(above), len(before), len(order)
    highest, best = np.full(shape, -np.inf, np.float32), np.zeros(shape, np.uint8)
    for nth in range(counts.max()):
        n = np.count_nonzero(counts > nth)
        corners = values.take(firsts[:n] + nth, -1)
        top, bottom = corners[:, 0] * before[:, :n] + corners[:, 1] * after[:, :n]
        scaled = top * above[..., :n]
        scaled += bottom * below[..., :n]
        # Each round's class is higher than the tile's earlier ones, so a maximum puts it in their place.
        np.maximum(best[..., :n], (scaled > highest[..., :n]) * labels[firsts[:n] + nth], out=best[..., :n])
        np.maximum(highest[..., :n], scaled, out=highest[..., :n])
    return best.take(np.argsort(order), -1)
