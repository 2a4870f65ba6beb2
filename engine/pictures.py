"""How a decoded image becomes a network's input: resize, crop, normalise."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from convserve.engine.ops import Array
from convserve.engine.window import Pair


@dataclass(frozen=True)
class Crop:
    """Resize the whole image to `resized`, then cut out `size` at `corner`. Pairs are (height, width)."""

    resized: Pair
    corner: Pair
    size: Pair
    filter: Image.Resampling = Image.Resampling.BICUBIC
    fill: tuple[int, ...] = (0, 0, 0)  # for any part of the crop that lies outside the resized image

    def apply(self, image: Image.Image) -> Image.Image:
        """With Pillow, which defines the right answer for every backend."""
        (height, width), (top, left) = self.resized, self.corner
        if self.is_two_passes(image.height, image.width):  # the second need not resize what is cut off
            right, bottom = left + self.size[1], top + self.size[0]
            lines = image.resize((width, image.height), self.filter).crop((left, 0, right, image.height))
            return lines.resize((lines.width, height), self.filter).crop((0, top, lines.width, bottom))
        cropped = Image.new(image.mode, self.size[::-1], self.fill[: len(image.getbands())])
        cropped.paste(image.resize((width, height), self.filter), (-left, -top))
        return cropped

    def is_two_passes(self, height: int, width: int) -> bool:
        """Whether, for an image of this size, it is a pass along the lines and then one down the columns.

        Each pass rounds to bytes, so their order matters. Pillow 12 and 13 swap them for different tall images.
        """
        shorter, narrower = height - self.resized[0], width - self.resized[1]
        may_swap = shorter > 0 and (height > 100 * width or shorter > 2 * narrower)
        inside = all(0 <= self.corner[axis] <= self.resized[axis] - self.size[axis] for axis in (0, 1))
        return inside and not may_swap


@dataclass(frozen=True, eq=False)
class Picture:
    """What `Backend.prepare` makes of an image."""

    pixels: NDArray[np.uint8]  # [height, width, channels]
    crop: Crop | None = None  # what remains to be done on the device

    @classmethod
    def of(cls, image: Image.Image, crop: Crop | None = None) -> "Picture":
        return cls(np.asarray(image).reshape(image.height, image.width, -1), crop)


@dataclass(frozen=True)
class Normalization:
    """input = (pixel / 255 - mean) / std, for each channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def apply(self, pixels: NDArray[np.uint8]) -> Array:
        """[batch, height, width, channels] of bytes to [batch, channels, height, width]."""
        planes = pixels.transpose(0, 3, 1, 2).astype(np.float32, order="C")
        mean, std = np.array([self.mean, self.std])[..., None, None]
        planes *= (1 / (255 * std)).astype(np.float32)
        planes -= (mean / std).astype(np.float32)
        return planes
