"""Checks that two sides give the same answer. Each check raises AssertionError, and so does an empty answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Entries = Sequence[dict[str, Any]]


@dataclass(frozen=True)
class Tolerance:
    vector: float
    """The relative L2 error of an embedding, or of a list of scores."""
    box_pixels: float
    box_score: float
    mask_share: float
    """Of the pixels that may differ."""
    mask_iou: float
    """The least intersection over union of an object's two masks."""
    grey_levels: float
    """The most by which a pixel of an image may differ, where black to white is 255."""


def tolerance_for(photo_size: tuple[int, int], on_cpu: bool) -> Tolerance:
    """As in docs/accuracy.md. A box's error grows with the photo, so its bound is a share of the longer side."""
    if on_cpu:
        return Tolerance(
            vector=1e-4,
            box_pixels=0.001 * max(photo_size),
            box_score=0.01,
            mask_share=0.001,
            mask_iou=0.98,
            grey_levels=1,
        )
    return Tolerance(
        vector=5e-3,
        box_pixels=0.004 * max(photo_size),
        box_score=0.02,
        mask_share=0.01,
        mask_iou=0.95,
        grey_levels=3,
    )


def same_vector(ours: Sequence[float], theirs: Sequence[float], tolerance: Tolerance) -> None:
    _require(np.shape(ours) == np.shape(theirs), f"there are {len(ours)} values, not {len(theirs)}")
    _require(np.any(theirs), "there is no value but zero to compare")
    error = np.linalg.norm(np.subtract(ours, theirs)) / np.linalg.norm(theirs)
    _require(error <= tolerance.vector, f"the values differ by {error:.1e}")


def same_predictions(ours: Entries, theirs: Entries, tolerance: Tolerance) -> None:
    our_labels, their_labels = ([each["label"] for each in side] for side in (ours, theirs))
    _require(our_labels == their_labels, f"the labels are {our_labels}, not {their_labels}")
    same_vector([each["score"] for each in ours], [each["score"] for each in theirs], tolerance)


def same_boxes(ours: Entries, theirs: Entries, tolerance: Tolerance, threshold: float = 0.25) -> None:
    """Each box has a match on the other side, unless it is so near the threshold that its match may have been cut.

    Matching boxes also have the same keypoints, corners or mask, where they have any.
    """
    _require(bool(ours and theirs), f"there are {len(ours)} and {len(theirs)} boxes to compare")
    a, b = (
        np.array([(*each["box"], each["score"], each["index"]) for each in side]) for side in (ours, theirs)
    )
    matches = (np.abs(a[:, None] - b) <= [*[tolerance.box_pixels] * 4, tolerance.box_score, 0]).all(2)
    _require(matches.any(), "no box has a match")
    marginal = threshold + tolerance.box_score
    for rows, matched in (a, matches.any(1)), (b, matches.any(0)):
        unmatched = rows[~matched & (rows[:, 4] > marginal)]
        _require(not len(unmatched), f"only one side has the boxes {unmatched[:3].round(2).tolist()}")
    for our, matching in zip(ours, matches, strict=True):
        # Overlapping objects can have the same box and nearly the same score, so any one match will do.
        differences = [_difference(our, theirs[index], tolerance) for index in np.flatnonzero(matching)]
        if differences and all(differences):
            raise AssertionError(f"the box {np.round(our['box'], 2).tolist()} {differences[0]}")


def same_second_results(ours: Entries, theirs: Entries, tolerance: Tolerance) -> None:
    same_boxes(ours, theirs, tolerance)
    for our, their in zip(ours, theirs, strict=True):
        same_predictions(our["then"]["predictions"], their["then"]["predictions"], tolerance)


def same_lines(ours: Entries, theirs: Entries, tolerance: Tolerance) -> None:
    """The same corners and characters, in the same order. Spaces vary with the padding of a batch."""
    _require(0 < len(ours) == len(theirs), f"there are {len(ours)} and {len(theirs)} lines to compare")
    for our, their in zip(ours, theirs, strict=True):
        text, expected = (each["then"]["text"] for each in (our, their))
        _require(text.replace(" ", "") == expected.replace(" ", ""), f"a line is {text!r}, not {expected!r}")
        error = np.abs(np.subtract(our["polygon"], their["polygon"])).max()
        _require(error <= tolerance.box_pixels, f"the line {text!r} is {error:.1f} pixels away")


def same_objects(ours: Entries, theirs: Entries, tolerance: Tolerance) -> None:
    """Each box meets one on the other side. The two sides' tiles differ, so their boxes and scores do too."""
    _require(bool(ours and theirs), f"there are {len(ours)} and {len(theirs)} boxes to compare")
    a, b = (np.array([each["box"] for each in side]) for side in (ours, theirs))
    meets = (np.minimum(a[:, None, 2:], b[:, 2:]) > np.maximum(a[:, None, :2], b[:, :2])).all(2)
    alone = np.count_nonzero(~meets.any(0)) + np.count_nonzero(~meets.any(1))
    _require(not alone, f"only one side has {alone} of the boxes")


def _difference(ours: dict[str, Any], theirs: dict[str, Any], tolerance: Tolerance) -> str | None:
    """How two detections with matching boxes differ, if they do."""
    if missing := [key for key in theirs if ours.get(key) is None]:
        return f"has no {missing[0]}"
    bounds = tolerance.box_pixels, tolerance.box_pixels, tolerance.box_score
    for key, bound in ("keypoints", bounds), ("polygon", bounds[:2]):
        if key in theirs and not (np.abs(np.subtract(ours[key], theirs[key])) <= bound).all():
            return f"has other {key} values"
    if "mask" in theirs and (iou := _mask_iou(ours, theirs)) < tolerance.mask_iou:
        return f"has masks with an IoU of {iou:.3f}"
    return None


def _mask_iou(*detections: dict[str, Any]) -> float:
    """Each mask starts at its own box's top left corner, rounded down."""
    corners = np.floor([each["box"][1::-1] for each in detections]).astype(int)
    corners -= corners.min(0)
    counts = np.zeros((corners + [each["mask"].shape for each in detections]).max(0), np.uint8)
    for (top, left), each in zip(corners, detections, strict=True):
        height, width = each["mask"].shape
        counts[top : top + height, left : left + width] += each["mask"] != 0
    return np.count_nonzero(counts == 2) / max(np.count_nonzero(counts), 1)


def same_mask(ours: np.ndarray, theirs: np.ndarray, tolerance: Tolerance) -> None:
    _require(ours.shape == theirs.shape, f"the mask has the shape {ours.shape}, not {theirs.shape}")
    _require(theirs.min() != theirs.max(), "there is only one class to compare")
    share = np.mean(ours != theirs)
    _require(share <= tolerance.mask_share, f"{share:.2%} of the pixels differ")


def same_image(ours: np.ndarray, theirs: np.ndarray, tolerance: Tolerance) -> None:
    """Either bytes, or floats such as depths, whose least is black and whose greatest is white."""
    _require(ours.shape == theirs.shape, f"the image has the shape {ours.shape}, not {theirs.shape}")
    _require(theirs.min() != theirs.max(), "there is only one colour to compare")
    level = 1 if theirs.dtype == np.uint8 else np.ptp(theirs) / 255
    error = np.abs(ours.astype(np.float32) - theirs).max() / level
    _require(error <= tolerance.grey_levels, f"a pixel differs by {error:.1f} grey levels")


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise AssertionError(complaint)
