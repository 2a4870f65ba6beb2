"""Joins the pieces of an object that tiles have cut: their boxes, corners, keypoints and masks."""

import base64
import io
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter, itemgetter

import numpy as np
from PIL import Image

from convserve.engine.regions import Point, Rectangle
from convserve.models.tasks.detected import Detection


def joined(pieces: Sequence[Detection]) -> Detection:
    """One detection that covers all the pieces, with the best of their scores."""
    best = max(pieces, key=attrgetter("score"))
    if len(pieces) == 1:
        return best
    lefts, tops, rights, bottoms = zip(*(each.box for each in pieces), strict=True)
    whole = replace(best, box=(min(lefts), min(tops), max(rights), max(bottoms)))
    if best.polygon:
        whole = replace(whole, polygon=_polygon_around([each.polygon or () for each in pieces]))
    if best.keypoints:  # a view that does not see a keypoint gives it a low score
        candidates = zip(*(each.keypoints or () for each in pieces), strict=True)
        whole = replace(whole, keypoints=tuple(max(each, key=itemgetter(2)) for each in candidates))
    if best.mask:
        whole = replace(whole, mask=_joined_mask(pieces, Rectangle.around(whole.box)))
    return whole


def _polygon_around(polygons: Sequence[Sequence[Point]]) -> tuple[Point, ...]:
    """The rectangle around them all that is turned as the longest is, with its corners in the same order."""
    corners = np.array(polygons, np.float64)
    lengths = np.linalg.norm(corners[:, [1, 3]] - corners[:, :1], axis=2)
    longest = corners[lengths.max(1).argmax()]
    edges = longest[[1, 3]] - longest[0]
    places = (corners.reshape(-1, 2) - longest[0]) @ np.linalg.pinv(edges)
    (start, top), (end, bottom) = places.min(0), places.max(0)
    around = longest[0] + np.array([(start, top), (end, top), (end, bottom), (start, bottom)]) @ edges
    return tuple((x, y) for x, y in around.round(2).tolist())


def _joined_mask(pieces: Sequence[Detection], area: Rectangle) -> str:
    canvas, file = Image.new("1", area.size[::-1]), io.BytesIO()
    for each in pieces:
        if (pixels := each.mask_pixels) is not None:
            own = Rectangle.around(each.box)
            canvas.paste(1, (own.left - area.left, own.top - area.top), Image.fromarray(pixels))
    canvas.save(file, "PNG", compress_level=1)
    return base64.b64encode(file.getvalue()).decode()
