"""Regions: the parts of a decoded photo that a network sees, such as tiles, detected objects and lines of text.

`cut` is each kind's reference, which the GPU's `region.cu` must match.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil, dist, floor
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from convserve.engine.resizing.crop import Pixels
from convserve.engine.window import Pair

Point = tuple[float, float]
"""x and y."""
MAX_QUADRILATERAL_SIDE = 16_384
"""OpenCV warps only images whose sides fit in 15 bits, and a tilted region reads more than its own length."""
_CUBIC_REACH = 2
"""How many pixels beyond a point the cubic filter reads."""


class PixelSource(Protocol):
    """An array of pixels, or a photo on a GPU, which downloads only the rectangle that is asked for."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, lines_and_columns: tuple[slice, slice], /) -> Pixels: ...


class Region(ABC):
    @property
    @abstractmethod
    def size(self) -> Pair:
        """The height and width of the image that it becomes."""

    @abstractmethod
    def cut(self, photo: PixelSource) -> Pixels:
        """Its pixels, from those of the upright photo."""

    def part(self, inner: "Region") -> "Region":
        """Converts `inner`, which is in this region's coordinates, to a region of the photo."""
        return self if isinstance(inner, WholePhoto) else Nested(self, inner)


@dataclass(frozen=True)
class Rectangle(Region):
    """Whole pixels, all inside the photo. `right` and `bottom` are exclusive."""

    left: int
    top: int
    right: int
    bottom: int

    @classmethod
    def around(cls, box: Sequence[float]) -> "Rectangle":
        """A box of left, top, right and bottom, rounded outwards."""
        return cls(floor(box[0]), floor(box[1]), ceil(box[2]), ceil(box[3]))

    @property
    def box(self) -> tuple[int, int, int, int]:
        return self.left, self.top, self.right, self.bottom

    @property
    def size(self) -> Pair:
        return self.bottom - self.top, self.right - self.left

    def cut(self, photo: PixelSource) -> Pixels:
        return photo[self.top : self.bottom, self.left : self.right]

    def part(self, inner: Region) -> Region:
        x, y = self.left, self.top
        if isinstance(inner, Rectangle):
            return Rectangle(x + inner.left, y + inner.top, x + inner.right, y + inner.bottom)
        if isinstance(inner, Quadrilateral) and inner.reads_only_inside(self.size):
            return replace(inner, corners=tuple((x + across, y + down) for across, down in inner.corners))
        return Nested(self, inner)


@dataclass(frozen=True)
class WholePhoto(Rectangle):
    """The rectangle that covers all of a photo."""

    @classmethod
    def of(cls, height: int, width: int) -> "WholePhoto":
        return cls(0, 0, width, height)

    def part(self, inner: Region) -> Region:
        return inner


@dataclass(frozen=True)
class Quadrilateral(Region):
    """Straightened by a cubic perspective warp, which needs OpenCV on the host. Beyond the photo, its edge repeats."""

    corners: tuple[Point, ...]
    """What becomes the top left, top right, bottom right and bottom left."""
    turned: bool = False
    """Whether the straightened image is then turned a quarter anticlockwise, as a vertical line of text must be."""

    @property
    def size(self) -> Pair:
        height, width = self._straightened_size
        return (width, height) if self.turned else (height, width)

    @property
    def _straightened_size(self) -> Pair:
        a, b, c, d = self.corners
        return int(max(dist(a, d), dist(b, c))), int(max(dist(a, b), dist(d, c)))

    @property
    def homography(self) -> NDArray[np.float64]:
        """The 3×3 matrix that takes the region's pixel (x, y, 1) to its place in the photo."""
        height, width = self._straightened_size
        a, b, c, d = np.array([(x, y, 1) for x, y in self.corners], np.float64)
        # The unit square's corner (1, 1) is the sum of (1, 0) and (0, 1), less (0, 0), in homogeneous coordinates.
        (along, down, origin), *_ = np.linalg.lstsq(np.stack([b, d, -a], 1), c, rcond=None)
        start = origin * a
        matrix = np.stack([(along * b - start) / width, (down * d - start) / height, start], 1)
        return matrix @ [[0, -1, width - 1], [1, 0, 0], [0, 0, 1]] if self.turned else matrix

    @property
    def _reach(self) -> NDArray[np.int64]:
        """The x and y of the first pixel that the warp may read, and of the last."""
        corners = np.array(self.corners)
        first, last = np.floor(corners.min(0)) - _CUBIC_REACH, np.ceil(corners.max(0)) + _CUBIC_REACH
        return np.array([first, last], np.int64)

    def reads_only_inside(self, size: Pair) -> bool:
        """Whether it needs no repeated edge of an image of this height and width."""
        return bool(((self._reach >= 0) & (self._reach < size[::-1])).all())

    def cut(self, photo: PixelSource) -> Pixels:
        import cv2

        (left, top), (right, bottom) = self._reach.clip(0, np.subtract(photo.shape[1::-1], 1)).tolist()
        # OpenCV would copy a view of a photo that was stored on its side, so the warp does that turn too.
        stored, turn = as_stored(photo[top : bottom + 1, left : right + 1])
        matrix = turn.to_stored(stored) @ [[1, 0, -left], [0, 1, -top], [0, 0, 1]] @ self.homography
        flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
        warped = cv2.warpPerspective(stored, matrix, self.size[::-1], None, flags, cv2.BORDER_REPLICATE)
        return np.asarray(warped, np.uint8)


@dataclass(frozen=True)
class Nested(Region):
    """A region of a region, as a pipeline within a pipeline makes."""

    outer: Region
    inner: Region

    @property
    def size(self) -> Pair:
        return self.inner.size

    def cut(self, photo: PixelSource) -> Pixels:
        return self.inner.cut(self.outer.cut(photo))


@dataclass(frozen=True)
class Turn:
    """How a view of an image relates to its memory: the steps of its lines and columns, and then any transposition."""

    line_step: int
    column_step: int
    transposed: bool

    def apply(self, stored: Pixels) -> Pixels:
        flipped = stored[:: self.line_step, :: self.column_step]
        return flipped.swapaxes(0, 1) if self.transposed else flipped

    def to_stored(self, stored: Pixels) -> NDArray[np.float64]:
        """The 3×3 matrix that takes the view's pixel (x, y, 1) to the stored image's."""
        last_line, last_column = stored.shape[0] - 1, stored.shape[1] - 1
        flips = [
            [self.column_step, 0, last_column * (self.column_step < 0)],
            [0, self.line_step, last_line * (self.line_step < 0)],
            [0, 0, 1],
        ]
        return np.array(flips, np.float64)[:, [1, 0, 2] if self.transposed else [0, 1, 2]]


def as_stored(view: Pixels) -> tuple[Pixels, Turn]:
    """The image in the order of its memory, and the turn that makes the view of it again. Nothing is copied."""
    transposed = abs(view.strides[0]) < abs(view.strides[1])
    flipped = view.swapaxes(0, 1) if transposed else view
    line_step, column_step = (-1 if stride < 0 else 1 for stride in flipped.strides[:2])
    return flipped[::line_step, ::column_step], Turn(line_step, column_step, transposed)
