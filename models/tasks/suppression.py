"""Non-maximum suppression. Boxes must come best first, and only boxes of the same group suppress each other."""

import numpy as np
from numpy.typing import NDArray

from convserve.engine.ops import Array

Indices = NDArray[np.intp]

_BLOCK = 128
"""Boxes are compared this many at a time: the usual photo takes one step, and a crowded one can stop early."""
_COMPARED_AT_ONCE = 2048
"""A block of rotated boxes is compared with this many better ones at a time, which limits the memory for pairs."""


def suppress(corners: Array, groups: Array, iou: float, limit: int) -> Indices:
    """The first `limit` boxes that no kept box overlaps by more than `iou` of their union."""
    kept = np.zeros(0, np.intp)
    for start in range(0, len(corners), _BLOCK):
        block = np.arange(start, min(start + _BLOCK, len(corners)))
        others = np.concatenate([kept, block])
        apart = ~_overlap(corners[others], corners[block], iou) | (groups[others, None] != groups[block])
        alive = apart[: len(kept)].all(0)
        keeps = apart[len(kept) :] | np.tri(len(block), dtype=bool)  # a box can only remove a worse one
        for index in np.flatnonzero(~keeps.all(1)).tolist():
            if alive[index]:
                alive &= keeps[index]
        kept = np.concatenate([kept, block[alive]])
        if len(kept) >= limit:
            break
    return kept[:limit]


def _overlap(rows: Array, columns: Array, iou: float) -> NDArray[np.bool_]:
    (left, top, right, bottom), (left2, top2, right2, bottom2) = rows.T[..., None], columns.T
    width = np.minimum(right, right2) - np.maximum(left, left2)
    height = np.minimum(bottom, bottom2) - np.maximum(top, top2)
    shared = np.maximum(width, 0) * np.maximum(height, 0)
    areas = (right - left) * (bottom - top) + (right2 - left2) * (bottom2 - top2)
    return np.asarray(shared > iou * (areas - shared))


def suppress_oriented(boxes: Array, angles: Array, groups: Array, iou: float, limit: int) -> Indices:
    """The first `limit` rotated boxes, given by centre and size, that no better one overlaps, kept or not.

    Overlap is ProbIoU (Llerena et al., 2021): one minus the Hellinger distance between the Gaussians that have
    the boxes' means and covariances.
    """
    x, y, along, across = boxes.astype(np.float64).T
    along, across, cos, sin = along**2 / 12, across**2 / 12, np.cos(angles), np.sin(angles)
    xx, yy = along * cos**2 + across * sin**2, along * sin**2 + across * cos**2
    xy, spread = (along - across) * cos * sin, np.sqrt(along * across)

    def overlap(a: Indices, b: Indices) -> NDArray[np.float64]:
        mean_xx, mean_yy, mean_xy = ((part[a] + part[b]) / 2 for part in (xx, yy, xy))
        dx, dy, determinant = x[a] - x[b], y[a] - y[b], np.maximum(mean_xx * mean_yy - mean_xy**2, 1e-12)
        distance = (mean_yy * dx**2 + mean_xx * dy**2 - 2 * mean_xy * dx * dy) / (8 * determinant)
        similarity = np.exp(-distance) * np.sqrt(spread[a] * spread[b] / determinant)
        return np.asarray(1 - np.sqrt(np.maximum(1 - similarity, 0)))

    # The distance above is at least dx² / (8 mean_xx), and likewise in y. So two boxes can overlap by `iou` only
    # if upright boxes of so many standard deviations around their centres meet, which is far cheaper to test.
    deviations = 2 * np.sqrt(-np.log(max(1 - (1 - iou) ** 2, np.finfo(np.float64).eps)))
    reach_x, reach_y = deviations * np.sqrt(xx), deviations * np.sqrt(yy)
    left, right, top, bottom = np.array([x - reach_x, x + reach_x, y - reach_y, y + reach_y], np.float32)

    kept = list[int]()
    for start in range(0, len(boxes), _BLOCK):
        stop = min(start + _BLOCK, len(boxes))
        alive = np.arange(start, stop)
        for first in range(0, stop, _COMPARED_AT_ONCE):
            others, own = slice(first, min(first + _COMPARED_AT_ONCE, stop)), alive[:, None]
            near = (left[own] <= right[others]) & (left[others] <= right[own])
            near &= (top[own] <= bottom[others]) & (top[others] <= bottom[own])
            near &= groups[own] == groups[others]
            rows, columns = np.divmod(np.flatnonzero(near), near.shape[1])
            box, other = alive[rows], first + columns
            alive = np.delete(alive, rows[(other < box) & (overlap(other, box) > iou)])
            if not len(alive):
                break
        kept += alive.tolist()
        if len(kept) >= limit:
            break
    return np.array(kept[:limit], np.intp)
