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
        cropped = Image.new(image.mode, self.size[::-1], self.fill[: len(image.getbands())])
        cropped.paste(image.resize(self.resized[::-1], self.filter), (-self.corner[1], -self.corner[0]))
        return cropped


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
        planes /= 255
        planes -= np.array(self.mean, np.float32)[:, None, None]
        planes /= np.array(self.std, np.float32)[:, None, None]
        return planes
