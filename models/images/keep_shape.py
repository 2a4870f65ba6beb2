"""`KeepShape`: the rule for an input size that follows each photo's shape."""

from dataclasses import dataclass
from math import ceil, prod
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

    One of `shorter`, `min_shorter`, `inside`, `nearest` and `height` gives the scale. With none, the photo keeps its
    own size.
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
    height: int | None = None
    """For a line of text: the height is scaled to this, and the width is rounded up and padded to one of `widths`."""
    widths: tuple[int, ...] = ()
    """In ascending order. A line that is too long for the last is squeezed into it."""
    shrink_to: int | None = None
    """A photo with a longer side than this is first shrunk to it, and rounded. `min_shorter` may enlarge it again."""
    strip_ratio: int | None = None
    """A photo that is over this many times as wide as it is high has its height padded, to half that ratio."""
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
        if self.height:
            columns = min(ceil(self.height * (width / height)), self.widths[-1])
            return (self.height, columns), (self.height, next(x for x in self.widths if x >= columns))
        is_strip = self.strip_ratio and width > self.strip_ratio * height
        padded_height = 2 * width // self.strip_ratio if self.strip_ratio and is_strip else height
        rows, columns = map(self._to_multiple, self._scaled(*self._shrunk(padded_height, width)))
        return (max(round(rows * height / padded_height), 1), columns), self._padded((rows, columns))

    @property
    def usual_size(self) -> Pair:
        """The input size that is planned at start-up: that of a typical photo, or of one that fills a stated size."""
        photo = self.inside or self.nearest or (_USUAL_PHOTO if self.shorter else _SMALL_PHOTO)
        return self.sizes_for(*photo)[1]

    @property
    def other_size(self) -> Pair:
        """A valid size that differs from the usual one in both height and width, if the rule has any such."""
        if self.height:
            return self.height, next((x for x in self.widths if x > self.usual_size[1]), self.widths[0])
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
        if self.height:
            return self.height * self.widths[-1]
        if self.inside:
            sides = self.inside
        elif self.longer and self.shrink_to and self.min_shorter:
            square = max(self.shrink_to, self.min_shorter)
            sides = max((square, square), (self.min_shorter, self.longer), key=prod)
        elif self.longer:
            sides = min(self.shorter or self.longer, self.longer), self.longer
        else:
            return max(MAX_INPUT_PIXELS, prod(self.usual_size))
        rows, columns = (_round_up(side, self.multiple) for side in sides)
        return max(prod(self._padded((rows, columns))), prod(self._padded((columns, rows))))

    def _shrunk(self, height: int, width: int) -> Pair:
        if not self.shrink_to or max(height, width) <= self.shrink_to:
            return height, width
        scale = self.shrink_to / max(height, width)
        return self._to_multiple(height * scale), self._to_multiple(width * scale)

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
