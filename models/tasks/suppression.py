"""Keeps the best of the boxes that overlap. Boxes come best first, and only those of one group compete."""

import numpy as np
from numpy.typing import NDArray

from convserve.engine.ops import Array

Indices = NDArray[np.intp]

_BLOCK = 128
"""Boxes are compared this many at a time: the usual photo takes one step, and a crowded one can stop early."""


def suppress(corners: Array, groups: Array, iou: float, limit: int) -> Indices:
    """The first `limit` boxes that no kept box overlaps by more than `iou` of their union."""
    kept = np.zeros(0, np.intp)
    for start in range(0, len(corners), _BLOCK):
        block = np.arange(start, min(start + _BLOCK, len(corners)))
        rivals = np.concatenate([kept, block])
        apart = ~_overlap(corners[rivals], corners[block], iou) | (groups[rivals, None] != groups[block])
        alive = apart[: len(kept)].all(0)
        spares = apart[len(kept) :] | np.tri(len(block), dtype=bool)  # a box can only remove a worse one
        for index in np.flatnonzero(~spares.all(1)).tolist():
            if alive[index]:
                alive &= spares[index]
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
    """The first `limit` turned boxes, given by centre and size, that no better one overlaps, kept or not.

    Overlap is ProbIoU (Llerena et al., 2021): one less the Hellinger distance between the Gaussians that have
    the boxes' means and covariances.
    """
    x, y, along, across = boxes.astype(np.float64).T
    along, across, cos, sin = along**2 / 12, across**2 / 12, np.cos(angles), np.sin(angles)
    covariance = (
        along * cos**2 + across * sin**2,
        along * sin**2 + across * cos**2,
        (along - across) * cos * sin,
    )
    spread, kept = np.sqrt(along * across), list[int]()
    for start in range(0, len(boxes), _BLOCK):
        stop = min(start + _BLOCK, len(boxes))
        better, block = np.ix_(range(stop), range(start, stop))
        xx, yy, xy = ((part[better] + part[block]) / 2 for part in covariance)
        dx, dy, determinant = x[better] - x[block], y[better] - y[block], np.maximum(xx * yy - xy**2, 1e-12)
        distance = (yy * dx**2 + xx * dy**2 - 2 * xy * dx * dy) / (8 * determinant)
        similarity = np.exp(-distance) * np.sqrt(spread[better] * spread[block] / determinant)
        overlap = 1 - np.sqrt(np.maximum(1 - similarity, 0))
        removed = (overlap >= iou) & (groups[better] == groups[block]) & (better < block)
        kept += (start + np.flatnonzero(~removed.any(0))).tolist()
        if len(kept) >= limit:
            break
    return np.array(kept[:limit], np.intp)
