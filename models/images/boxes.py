"""Draws labelled boxes on a photo, with their masks and keypoints, as the web page does."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

# Spread evenly in OKLab, and light enough for the text.
PALETTE = (
    *("#ffff00", "#ee00ff", "#009933", "#ff3300", "#ccccff", "#3377ff", "#aa7700", "#77bb99", "#ff9955", "#ff88cc"),
    *("#55ff88", "#448899", "#ff0099", "#bb6688", "#66ffff", "#aa88ff", "#22cc00", "#00bbff", "#cccc11", "#ffddaa"),
)  # fmt: skip
_TEXT_COLOUR = "#0f0d17"
_LONGEST_LABEL = 40
_FURTHEST_LABEL = 6
"""How far from its box a label may be, in its own heights."""
_MASK_OPACITY = 0.45
_LEAST_KEYPOINT_SCORE = 0.5

Box = tuple[float, float, float, float]


def class_colours(indices: Iterable[int]) -> dict[int, str]:
    """A colour for each class: its own in the palette or, if an earlier class has taken that, the next free one."""
    colours: dict[int, str] = {}
    taken: set[str] = set()
    for index in dict.fromkeys(indices):
        if len(taken) == len(PALETTE):
            taken.clear()
        from_own = (PALETTE[(index + step) % len(PALETTE)] for step in range(len(PALETTE)))
        colours[index] = next(colour for colour in from_own if colour not in taken)
        taken.add(colours[index])
    return colours


class BoxPainter:
    """Draws on `photo` in place. Lines and text scale with the photo, so they look alike at any size."""

    def __init__(self, photo: Image.Image) -> None:
        self._photo = photo
        self._line = max(round(max(photo.size) / 300), 1)
        self._pen, self._font = ImageDraw.Draw(photo), ImageFont.load_default(max(6 * self._line, 11))
        self._labels: list[Box] = []

    def mask(self, pixels: NDArray[np.bool_], corner: tuple[int, int], colour: str) -> None:
        self._photo.paste(colour, corner, Image.fromarray(pixels * np.uint8(255 * _MASK_OPACITY)))

    def box(self, box: Box, colour: str) -> None:
        left, top, right, bottom = map(round, box)
        inside = left, top, max(right - 1, left), max(bottom - 1, top)
        self._pen.rectangle(inside, outline=colour, width=self._line)

    def polygon(self, corners: Sequence[tuple[float, float]], colour: str) -> None:
        self._pen.line([*corners, *corners[:2]], colour, self._line, joint="curve")

    def keypoints(
        self, points: Sequence[tuple[float, float, float]], skeleton: Iterable[tuple[int, int]], colour: str
    ) -> None:
        shown = {
            index: (x, y) for index, (x, y, score) in enumerate(points) if score >= _LEAST_KEYPOINT_SCORE
        }
        for a, b in skeleton:
            if a in shown and b in shown:
                self._pen.line([shown[a], shown[b]], colour, self._line)
        for centre in shown.values():
            self._pen.circle(centre, 1.5 * self._line + 1, colour, _TEXT_COLOUR)

    def label(self, box: Box, label: str, score: float, colour: str) -> None:
        """Writes a box's label at the nearest place where it covers no earlier label, if there is one nearby."""
        label = " ".join(label.split())  # Pillow cannot measure text of several lines
        text = f" {label[:_LONGEST_LABEL]}{'...' * (len(label) > _LONGEST_LABEL)} {score:.1%} "
        width, height = self._pen.textlength(text, self._font), self._font.getbbox("Ag")[3] + self._line
        left, top, right, bottom = map(round, box)
        xs = [max(min(x, self._photo.width - width), 0) for x in (left, right - width)]
        ys = [top - height, top, bottom, bottom - height]
        ys += [
            y for step in range(1, _FURTHEST_LABEL) for y in (ys[0] - step * height, bottom + step * height)
        ]
        ys = [y for y in ys if 0 <= y <= self._photo.height - height] or [0]
        for place in ((x, y, x + width, y + height) for y in ys for x in xs):
            if not any(_overlap(place, other) for other in self._labels):
                self._labels.append(place)
                self._pen.rectangle((*place[:2], place[2] - 1, place[3] - 1), colour)
                self._pen.text(place[:2], text, _TEXT_COLOUR, self._font)
                return


def _overlap(a: Box, b: Box) -> bool:
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]
