"""The order in which lines of text are read: row by row from the top, and each row from the left."""

from collections.abc import Sequence

from convserve.models.tasks.detected import Detection

_ROW_GAP = 10
"""A line starts a new row if its top left corner is at least this many pixels below the previous line's."""
_WORKING_SIDE = 2000
"""RapidOCR measures that gap after shrinking the longer side to this, so it is wider in a larger photo."""


def reading_order(detections: Sequence[Detection], size: tuple[int, int]) -> list[Detection]:
    """The detections of a photo of this width and height, in reading order."""
    gap = _ROW_GAP * max(max(size) / _WORKING_SIDE, 1)
    rows: list[list[Detection]] = []
    for each in sorted(detections, key=_top):
        if not rows or _top(each) - _top(rows[-1][-1]) >= gap:
            rows.append([])
        rows[-1].append(each)
    return [each for row in rows for each in sorted(row, key=_left)]


def _left(detection: Detection) -> float:
    return detection.polygon[0][0] if detection.polygon else detection.box[0]


def _top(detection: Detection) -> float:
    return detection.polygon[0][1] if detection.polygon else detection.box[1]
