"""Tiles: where they lie on a photo, and how what a detector finds in them becomes one detection for each object."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, product
from math import ceil, prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convserve.engine.regions import Rectangle
from convserve.engine.window import Pair
from convserve.models.images.decoding import ImageTooLarge
from convserve.models.tasks.detected import Detection
from convserve.models.tasks.pieces import joined

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

OVERLAP = 0.2
"""The least share of a tile that its neighbour covers too. An object smaller than that is whole in some tile."""
_LEAST_IOU = 0.3
"""For two boxes to be one object. It is low, since the whole photo's view places small objects loosely."""
_LEAST_COVER = 0.5
"""The share of a piece that another view's box must cover, for the two to be one object."""
_LEAST_SCORE_SHARE = 0.25
"""A box that scores less than this share of its object's best has no say in its shape. A low threshold admits many."""
MAX_PAIRS = 100_000
"""Of boxes from different views that intersect. Merging is a loop over them."""
_COMPARED_AT_ONCE = 128
"""So many boxes are compared with another view's at a time, which limits the memory for pairs."""


class View(NamedTuple):
    """A tile or the whole photo, and what was found in it, in the photo's pixels."""

    area: Rectangle
    detections: Sequence[Detection]


def count_tiles(size: Pair, side: int) -> int:
    """Zero for a photo that fits in one tile."""
    count = len(_starts(size[0], side)) * len(_starts(size[1], side))
    return count if count > 1 else 0


def tiles_of(size: Pair, side: int) -> list[Rectangle]:
    """Evenly spaced tiles of one size, so that they can share a batch."""
    height, width = size
    corners = product(_starts(height, side), _starts(width, side)) if count_tiles(size, side) else ()
    return [Rectangle(x, y, min(x + side, width), min(y + side, height)) for y, x in corners]


def _starts(length: int, side: int) -> list[int]:
    if length <= side:
        return [0]
    steps = ceil((length - side) / ((1 - OVERLAP) * side))
    return [round(step * (length - side) / steps) for step in range(steps + 1)]


def merge(views: Sequence[View], size: Pair) -> list[Detection]:
    """One detection for each object: its best whole box or, if every view cut it, its pieces joined.

    Only different views are compared. Within one, the detector has already told the objects apart. Raises
    ImageTooLarge if too many boxes overlap.
    """
    if not (views := [view for view in views if view.detections]):
        return []
    boxes = _Boxes(views, size)
    objects = [
        _Object([index], {view}, not is_piece) for index, (view, is_piece) in enumerate(boxes.origins())
    ]
    # Whole boxes pair up first, and the closest first, so that each piece then finds its own object.
    for has_piece, _, first, second in sorted(boxes.matches()):
        kept, other = objects[first], objects[second]
        if kept is not other and kept.may_join(other, has_piece):
            kept.absorb(other)
            for index in other.members:
                objects[index] = kept
    found = dict.fromkeys(compress(objects, ~boxes.is_redundant))
    return [boxes.best_of(each.members) for each in found]


class _Object:
    """The boxes that are known to show one object."""

    def __init__(self, members: list[int], views: set[int], is_whole: bool) -> None:
        self.members, self._views, self._is_whole = members, views, is_whole

    def may_join(self, other: "_Object", through_piece: bool) -> bool:
        if self._is_whole != other._is_whole:  # a view may well have found two pieces of one object
            return True
        if self._is_whole and through_piece:  # a piece cannot make one object of two whole ones
            return False
        return self._views.isdisjoint(other._views)

    def absorb(self, other: "_Object") -> None:
        self.members += other.members
        self._views |= other._views
        self._is_whole |= other._is_whole


class _Boxes:
    """All the views' detections, in one set of arrays."""

    def __init__(self, views: Sequence[View], size: Pair) -> None:
        self._detections = [each for view in views for each in view.detections]
        self._boxes = np.reshape([each.box for each in self._detections], (-1, 4)).astype(np.float64)
        self._classes = np.array([each.index for each in self._detections])
        areas = np.reshape([view.area.box for view in views], (-1, 4)).astype(np.float64)
        self._views = np.repeat(np.arange(len(views)), [len(view.detections) for view in views])
        self._seen = areas[self._views]
        """For each box, the area that its view sees."""
        self._is_piece = _reaches_a_seam(self._boxes, self._seen, size)
        pairs = _at_most_the_limit(self._meeting_pairs(areas))
        self.is_redundant = self._redundant_pieces(np.concatenate([pairs, pairs[::-1]], 1), size)
        self._pairs = pairs[:, ~self.is_redundant[pairs].any(0) & np.equal(*self._classes[pairs])]

    def origins(self) -> Iterator[tuple[int, bool]]:
        """Each box's view, and whether it may be only a piece of its object."""
        return zip(self._views.tolist(), self._is_piece.tolist(), strict=True)

    def _meeting_pairs(self, areas: Floats) -> Iterator[Indices]:
        """[2, pairs] for each two views that overlap: the boxes of one and of the other that intersect."""
        boxes, shared = self._boxes, _intersection(areas[:, None], areas)
        of_view = [np.flatnonzero(self._views == view) for view in range(len(areas))]
        for one, other in np.argwhere(np.triu(_area(shared) > 0, 1)).tolist():
            ours, theirs = (
                each[_area(_intersection(boxes[each], shared[one, other])) > 0]
                for each in (of_view[one], of_view[other])
            )
            for start in range(0, len(ours), _COMPARED_AT_ONCE):
                block = ours[start : start + _COMPARED_AT_ONCE]
                rows, columns = np.nonzero(_area(_intersection(boxes[block, None], boxes[theirs])))
                yield np.stack([block[rows], theirs[columns]])

    def _redundant_pieces(self, pairs: Indices, size: Pair) -> NDArray[np.bool_]:
        """The pieces that another tile sees with room to spare, and where it has found something larger.

        A sliver's box and class are guesses, so it could not be matched with its object.
        """
        (piece, other), view = self._boxes[pairs], self._seen[pairs[1]]
        is_inside = (_intersection(piece, view) == piece).all(1) & ~_reaches_a_seam(piece, view, size)
        is_tile = _area(view) < prod(size)
        is_redundant = self._is_piece[pairs[0]] & is_tile & is_inside & (_area(other) > _area(piece))
        return np.isin(np.arange(len(self._boxes)), pairs[0, is_redundant])

    def matches(self) -> Iterator[tuple[bool, float, int, int]]:
        """The pairs that may be one object: whether either is a piece, their negated IoU, and their indices.

        A piece says nothing of what lies outside its view, so it is compared only where both views see.
        """
        pairs = self._pairs
        is_piece = self._is_piece[pairs]
        has_piece, shared = is_piece[0] | is_piece[1], _intersection(*self._seen[pairs])
        windows = np.where(has_piece[:, None], shared, [-np.inf, -np.inf, np.inf, np.inf])
        areas, common = self._areas_within(pairs, windows)
        iou = common / np.maximum(areas.sum(0) - common, 1e-9)
        is_covered = (is_piece & (common > _LEAST_COVER * areas)).any(0)
        keep = is_covered | (iou > _LEAST_IOU)
        return zip(has_piece[keep].tolist(), (-iou[keep]).tolist(), *pairs[:, keep].tolist(), strict=True)

    def _areas_within(self, pairs: Indices, windows: Floats) -> tuple[Floats, Floats]:
        """Inside each pair's window: the area of each of the two, and of their intersection."""
        clipped = _intersection(self._boxes[pairs], windows)
        areas, common = _area(clipped), _area(_intersection(*clipped))
        for column, pair in enumerate(pairs.T.tolist()) if self._detections[0].polygon else ():
            polygons = [
                _convex_intersection(self._detections[index].polygon, _corners(box))
                for index, box in zip(pair, clipped[:, column], strict=True)
            ]
            areas[:, column] = [_polygon_area(each) for each in polygons]
            common[column] = _polygon_area(_convex_intersection(*polygons))
        return areas, common

    def best_of(self, members: Sequence[int]) -> Detection:
        if len(members) == 1:
            return self._detections[members[0]]
        least = _LEAST_SCORE_SHARE * max(self._detections[index].score for index in members)
        members = [index for index in members if self._detections[index].score >= least]
        whole = [self._detections[index] for index in members if not self._is_piece[index]]
        pieces = [self._detections[index] for index in members if self._is_piece[index]]
        if not whole:
            return joined(pieces)
        best = max(whole, key=lambda each: each.score)
        # A seam between two words cuts a line of text without touching it, so a "whole" box can lack a long piece.
        return joined([best, *(each for each in pieces if _sticks_out(each.box, best.box))])


def _at_most_the_limit(blocks: Iterable[Indices]) -> Indices:
    kept, count = [np.zeros((2, 0), np.intp)], 0
    for pairs in blocks:
        if (count := count + pairs.shape[1]) > MAX_PAIRS:
            raise ImageTooLarge(
                f"the boxes of the image's tiles overlap in over {MAX_PAIRS:,} pairs, which is the limit: "
                "raise the threshold, or lower iou"
            )
        kept.append(pairs)
    return np.concatenate(kept, 1)


def _reaches_a_seam(boxes: Floats, areas: Floats, size: Pair) -> NDArray[np.bool_]:
    """Whether each box is at an edge of its view that is not the photo's. A piece's box can stop short of the edge."""
    reach = np.minimum(_sides(boxes).min(1) / 2, _sides(areas).max(1) * OVERLAP / 4).clip(min=2)
    is_seam = areas != [0, 0, size[1], size[0]]
    return np.asarray((is_seam & (np.abs(boxes - areas) <= reach[:, None])).any(1))


def _sticks_out(piece: Sequence[float], whole: Sequence[float]) -> bool:
    """Whether a piece reaches beyond a box by more than two views of one edge would differ."""
    left, top, right, bottom = whole
    beyond = max(left - piece[0], top - piece[1], piece[2] - right, piece[3] - bottom)
    return beyond > min(right - left, bottom - top) / 2


def _intersection(a: Floats, b: Floats) -> Floats:
    return np.concatenate([np.maximum(a[..., :2], b[..., :2]), np.minimum(a[..., 2:], b[..., 2:])], -1)


def _sides(boxes: Floats) -> Floats:
    return np.maximum(boxes[..., 2:] - boxes[..., :2], 0)


def _area(boxes: Floats) -> Floats:
    return np.asarray(_sides(boxes).prod(-1))


def _corners(box: Floats) -> Floats:
    return box[[[0, 1], [2, 1], [2, 3], [0, 3]]]


def _convex_intersection(a: object, b: object) -> Floats:
    import cv2

    first, second = (np.array(each, np.float32).reshape(-1, 2) for each in (a, b))
    corners = cv2.intersectConvexConvex(first, second)[1] if min(len(first), len(second)) > 2 else None
    return np.zeros((0, 2)) if corners is None else np.reshape(corners, (-1, 2)).astype(np.float64)


def _polygon_area(corners: Floats) -> float:
    import cv2

    return float(cv2.contourArea(corners.astype(np.float32))) if len(corners) else 0.0
