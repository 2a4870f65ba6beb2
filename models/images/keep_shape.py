"""`KeepShape`: the rule for an input size that follows each photo's shape."""

from dataclasses import dataclass
from math import prod
from typing import Literal

from convserve.engine.window import Pair

Rounding = Literal["down", "nearest", "paddle", "detr", "yolos"]
"""How scaled sides become whole multiples.

`paddle` truncates to pixels, and then takes the nearest multiple. `detr` and `yolos` are transformers' processors of
those names, which round the shorter side and truncate the longer, and then round both down to multiples.
"""
PadWith = Literal["mean", "grey", "black", "mirror"]

MAX_INPUT_PIXELS = 4_000_000
"""The largest area of an input whose size nothing else limits."""

_USUAL_PHOTO = 480, 640
_SMALL_PHOTO = 256, 256


@dataclass(frozen=True)
class KeepShape:
    """Scale both sides alike, round them, and pad. Pairs are (height, width).

    One of `shorter`, `min_shorter`, `inside` and `nearest` gives the scale. With none, the photo keeps its own size.
    """

    shorter: int | None = None
    """The shorter side is scaled to this."""
    min_shorter: int | None = None
    """The shorter side is enlarged to this, if it is smaller."""
    longer: int | None = None
    """The scale is reduced, if need be, so that the longer side is at most this."""
    inside: Pair | None = None
    """The photo is scaled to just fit inside this size."""
    nearest: Pair | None = None
    """One side is scaled to match this size: whichever needs the scale that is nearer to 1."""
    round: Rounding = "down"
    multiple: int = 1
    """The resized sides are multiples of this."""
    pad_to: int | Pair = 1
    """Each side is padded up to a multiple of this number, or up to this size."""
    min_padding: int = 0
    pad_with: PadWith = "mean"
    centered: bool = False
    """Whether the padding goes on all four sides, and not only below and to the right."""
    max_pixels: int | None = None
    """The largest area of the input. A photo that would need more is refused."""

    def sizes_for(self, height: int, width: int) -> tuple[Pair, Pair]:
        """The size to which a photo is resized, and the input's size, which includes the padding."""
        rows, columns = map(self._to_multiple, self._scaled(height, width))
        return (rows, columns), self._padded((rows, columns))

    @property
    def usual_size(self) -> Pair:
        """The input size that is planned at start-up: that of a typical photo, or of one that fills a stated size."""
        photo = self.inside or self.nearest or (_USUAL_PHOTO if self.shorter else _SMALL_PHOTO)
        return self.sizes_for(*photo)[1]

    @property
    def other_size(self) -> Pair:
        """A valid size that differs from the usual one in both height and width, if the rule has any such."""
        usual, sizes = self.usual_size, [self.sizes_for(*photo)[1] for photo in ((187, 331), (331, 187))]
        height, width = (
            next((x[axis] for x in sizes if x[axis] != usual[axis]), usual[axis]) for axis in (0, 1)
        )
        return height, width

    @property
    def max_input_pixels(self) -> int:
        """The largest area of any photo's input: `max_pixels`, or else what the rule allows, or else a default."""
        if self.max_pixels:
            return self.max_pixels
        if self.inside:
            sides = self.inside
        elif self.longer:
            sides = min(self.shorter or self.longer, self.longer), self.longer
        else:
            return max(MAX_INPUT_PIXELS, prod(self.usual_size))
        rows, columns = (_round_up(side, self.multiple) for side in sides)
        return max(prod(self._padded((rows, columns))), prod(self._padded((columns, rows))))

    def _scaled(self, height: int, width: int) -> tuple[float, float]:
        if self.shorter and self.round in ("detr", "yolos"):
            return self._scaled_like_transformers(height, width, self.shorter)
        scale = 1.0
        if self.inside:
            scale = min(self.inside[0] / height, self.inside[1] / width)
        elif self.nearest:
            scale = min(self.nearest[0] / height, self.nearest[1] / width, key=lambda each: abs(1 - each))
        elif self.shorter:
            scale = self.shorter / min(height, width)
        elif self.min_shorter:
            scale = max(self.min_shorter / min(height, width), 1)
        if self.longer:
            scale = min(scale, self.longer / max(height, width))
        return height * scale, width * scale

    def _scaled_like_transformers(self, height: int, width: int, shorter: float) -> tuple[float, float]:
        """The order of the float operations matters: it decides whether a side is 1333 or 1332."""
        short, long = sorted((height, width))
        if self.longer and long / short * shorter > self.longer:
            shorter = self.longer * short / long
        is_tall = width < height
        if round(shorter) == short and not (is_tall and self.round == "yolos"):
            return height, width
        sides = round(shorter), shorter * long / short
        return (sides[1], sides[0]) if is_tall else sides

    def _to_multiple(self, side: float) -> int:
        if self.round == "nearest":
            count = round(side / self.multiple)
        elif self.round == "paddle":
            count = round(int(side) / self.multiple)
        else:
            count = int(side) // self.multiple
        return max(count, 1) * self.multiple

    def _padded(self, resized: Pair) -> Pair:
        rows, columns = (side + self.min_padding for side in resized)
        if isinstance(self.pad_to, int):
            return _round_up(rows, self.pad_to), _round_up(columns, self.pad_to)
        return max(rows, self.pad_to[0]), max(columns, self.pad_to[1])


def _round_up(side: int, multiple: int) -> int:
    return -(-side // multiple) * multiple
