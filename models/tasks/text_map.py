"""Finds the lines of text in a map of each pixel's probability of being text, as DB does (Liao et al., 2020).

The network marks a shrunken core of each line. Each blob of likely pixels gets its smallest rectangle, which is scored
by the mean probability inside it, and then grown back to the size of the text.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convserve.engine.ops import Array
from convserve.models.detector import Detector

MAX_LINES = 5000
_MAX_RUNS = 200_000
"""Bounds the outlines to trace, by the runs of marked pixels along the map's rows. A dense page has under 50,000."""
_MAX_COVERAGE = 100
"""Bounds the pixels to average, as a multiple of the map's. Rectangles overlap if they are slanted or nested."""
_THINNEST_CORE, _THINNEST_LINE = 3, 5


class Lines(NamedTuple):
    rows: Array
    """[lines, 9]: x and y of four corners in the map's pixels, and then the score."""
    is_complete: bool
    """False if the map is too intricate, as noise is, and only its upper part was searched."""


def find_lines(probabilities: Array, detector: Detector) -> Lines:
    """The lines of any score in a finite map [height, width]."""
    import cv2

    marked = _marked(probabilities, detector)
    runs = np.count_nonzero(marked[:, 1:] > marked[:, :-1], axis=1) + marked[:, 0]
    height = int(np.searchsorted(runs.cumsum(), _MAX_RUNS, "right"))
    outlines, _ = cv2.findContours(marked[:height].view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    is_complete, rows = height == len(marked), []
    cores, pixels = 0, 0.0
    for outline in reversed(outlines):  # OpenCV lists them from the bottom up
        if (core := _rectangle_around(outline, _THINNEST_CORE)) is None:
            continue
        cores, pixels = cores + 1, pixels + float(np.ptp(core, axis=0).prod())
        if cores > MAX_LINES or pixels > _MAX_COVERAGE * marked.size:
            is_complete = False
            break
        if (line := _rectangle_around(_grown(core, detector.unclip_ratio), _THINNEST_LINE)) is not None:
            rows.append([*line.ravel(), _mean_inside(core, probabilities)])
    return Lines(np.array(rows, np.float32).reshape(-1, 9), is_complete)


def _marked(probabilities: Array, detector: Detector) -> NDArray[np.bool_]:
    marked = probabilities > detector.pixel_threshold
    if detector.dilate:  # by a 2×2 square, which extends each blob downwards and to the right
        marked[1:] |= marked[:-1]
        marked[:, 1:] |= marked[:, :-1]
    return marked


def _rectangle_around(points: NDArray[np.generic], thinnest: int) -> Array | None:
    """The corners of the smallest rectangle around the points, in order round it. None if it is too thin."""
    import cv2

    if len(points) < 3:
        return None
    rectangle = cv2.minAreaRect(np.asarray(points, np.int32))
    return np.asarray(cv2.boxPoints(rectangle), np.float32) if min(rectangle[1]) >= thinnest else None


def _grown(corners: Array, ratio: float) -> NDArray[np.int32]:
    """The outline at a distance of area × ratio ÷ perimeter from a rectangle. This is DB's "unclip"."""
    import pyclipper

    exact = corners.astype(np.float64)
    (x, y), (next_x, next_y) = exact.T, exact[[1, 2, 3, 0]].T
    area, perimeter = abs(x @ next_y - y @ next_x) / 2, np.hypot(next_x - x, next_y - y).sum()
    offset = pyclipper.PyclipperOffset()
    offset.AddPath(corners.astype(int).tolist(), pyclipper.JT_ROUND, pyclipper.ET_CLOSEDPOLYGON)
    outlines = offset.Execute(area * ratio / perimeter)
    return np.array([point for outline in outlines for point in outline], np.int32)


def _mean_inside(corners: Array, probabilities: Array) -> float:
    import cv2

    last = np.subtract(probabilities.shape[::-1], 1)
    left, top = np.floor(corners.min(0)).astype(int).clip(0, last).tolist()
    right, bottom = np.ceil(corners.max(0)).astype(int).clip(0, last).tolist()
    window = probabilities[top : bottom + 1, left : right + 1]
    inside = np.zeros(window.shape, np.uint8)
    cv2.fillPoly(inside, [(corners - np.array([left, top], np.float32)).astype(np.int32)], [1])
    return float(cv2.mean(window, inside)[0])
