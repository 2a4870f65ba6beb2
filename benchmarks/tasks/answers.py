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


def tolerance_for(photo_size: tuple[int, int], on_cpu: bool) -> Tolerance:
    """As in docs/accuracy.md. A box's error grows with the photo, so its bound is a share of the longer side."""
    if on_cpu:
        return Tolerance(vector=1e-4, box_pixels=0.001 * max(photo_size), box_score=0.01, mask_share=0.001)
    return Tolerance(vector=5e-3, box_pixels=0.004 * max(photo_size), box_score=0.02, mask_share=0.01)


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
    """Each box has a match on the other side, unless it is so near the threshold that its match may have been cut."""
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


def same_mask(ours: np.ndarray, theirs: np.ndarray, tolerance: Tolerance) -> None:
    _require(ours.shape == theirs.shape, f"the mask has the shape {ours.shape}, not {theirs.shape}")
    _require(theirs.min() != theirs.max(), "there is only one class to compare")
    share = np.mean(ours != theirs)
    _require(share <= tolerance.mask_share, f"{share:.2%} of the pixels differ")


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise AssertionError(complaint)
