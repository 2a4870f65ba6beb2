"""Measures how far two detections overlap, from 0 to 1: their boxes, and their masks, oriented boxes or keypoints."""

from math import floor

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from convserve.models.tasks.detected import Detection

Floats = NDArray[np.float64]

_KEYPOINT_SPREAD = 0.1
"""The standard deviation in COCO's keypoint similarity, as a share of the box's side. COCO's are 0.05 to 0.21."""
_CANVAS = 128
"""Two oriented boxes are compared by drawing them on a square of this side."""


def box_ious(box: Floats, others: Floats) -> Floats:
    """Boxes that were clipped to no area at the photo's edge overlap only if they are equal."""
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared = sides.clip(min=0).prod(axis=1)
    union = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(axis=1) - shared
    overlaps: Floats = (box == others).all(axis=1).astype(np.float64)
    np.divide(shared, union, out=overlaps, where=union > 0)
    return overlaps


def shape_overlap(a: Detection, b: Detection) -> float:
    """The IoU of their masks or oriented boxes, or their keypoints' similarity. 1 if they have only boxes."""
    if a.mask:
        return _mask_iou(a, b)
    if a.polygon:
        return _polygon_iou(np.array([a.polygon, b.polygon]))
    return _keypoint_similarity(a, b) if a.keypoints else 1.0


def _mask_iou(a: Detection, b: Detection) -> float:
    first, second = a.mask_pixels, b.mask_pixels
    assert first is not None
    assert second is not None
    right, down = (floor(b.box[axis]) - floor(a.box[axis]) for axis in (0, 1))
    areas = np.count_nonzero(first) + np.count_nonzero(second)
    first, second = first[max(down, 0) :, max(right, 0) :], second[max(-down, 0) :, max(-right, 0) :]
    height, width = np.minimum(first.shape, second.shape)
    shared = np.count_nonzero(first[:height, :width] & second[:height, :width])
    return float(shared / (areas - shared))


def _polygon_iou(polygons: Floats) -> float:
    """Corners cannot be compared in order, since a quarter turn with the sides swapped gives the same box."""
    polygons = polygons - polygons.min((0, 1))
    drawn = []
    for corners in polygons * (_CANVAS - 1) / polygons.max((0, 1)).clip(min=1):
        ImageDraw.Draw(canvas := Image.new("1", (_CANVAS, _CANVAS))).polygon(corners.ravel().tolist(), 1)
        drawn.append(np.asarray(canvas))
    return float(np.count_nonzero(drawn[0] & drawn[1]) / np.count_nonzero(drawn[0] | drawn[1]))


def _keypoint_similarity(a: Detection, b: Detection) -> float:
    """Each keypoint counts by its scores, since a model puts one that it cannot see anywhere."""
    first, second, (left, top, right, bottom) = np.array(a.keypoints), np.array(b.keypoints), a.box
    variance = _KEYPOINT_SPREAD**2 * max((right - left) * (bottom - top), 1)
    closeness = np.exp(-np.square(first - second)[:, :2].sum(axis=1) / (2 * variance))
    return float(np.average(closeness, weights=(first + second)[:, 2].clip(min=1e-6)))
