"""How a photo is resized, and then cropped or padded, to a network's input size."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from convserve.engine.resizing import opencv
from convserve.engine.window import Pair

Resizer = Literal["pillow", "opencv"]

Pixels = NDArray[np.uint8]
"""[height, width, channels], with any strides, so rotating a photo or swapping its channels needs no copy."""


def pixels_of(image: Image.Image) -> Pixels:
    return np.asarray(image).reshape(image.height, image.width, -1)


def image_of(pixels: Pixels) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def with_channels(pixels: Pixels, channels: str) -> Pixels:
    """Converts RGB pixels to RGB, BGR or L. Only the conversion to grey copies them."""
    if channels == "L":
        return pixels_of(image_of(pixels).convert("L"))
    return pixels[..., ::-1] if channels == "BGR" else pixels


@dataclass(frozen=True)
class Crop:
    """Resize the whole image to `resized`, then cut out `size` at `corner`. Pairs are (height, width)."""

    resized: Pair
    corner: Pair
    size: Pair
    filter: Image.Resampling = Image.Resampling.BICUBIC
    fill: tuple[int, ...] = (0, 0, 0)  # for any part of the crop that lies outside the resized image
    resizer: Resizer = "pillow"
    mirrors: bool = False
    """Whether the padding mirrors the image, its edge included, instead of being `fill`."""

    @classmethod
    def whole(cls, height: int, width: int) -> "Crop":
        """The crop that leaves an image of this size as it is."""
        return cls((height, width), (0, 0), (height, width), Image.Resampling.BILINEAR)

    def apply(self, image: Image.Image) -> Image.Image:
        """The reference implementation, which every backend must match."""
        (height, width), (top, left) = self.resized, self.corner
        if self.mirrors:
            whole = replace(self, corner=(0, 0), size=self.resized, mirrors=False).apply(image)
            margins = (-top, self.size[0] + top - height), (-left, self.size[1] + left - width), (0, 0)
            return image_of(np.pad(pixels_of(whole), margins, "symmetric"))
        if self.is_two_passes(image.height, image.width):  # the vertical pass can skip the cropped columns
            right, bottom = left + self.size[1], top + self.size[0]
            lines = image.resize((width, image.height), self.filter).crop((left, 0, right, image.height))
            return lines.resize((lines.width, height), self.filter).crop((0, top, lines.width, bottom))
        cropped = Image.new(image.mode, self.size[::-1], self.fill[: len(image.getbands())])
        if self.resizer == "opencv":
            part = opencv.resize(
                pixels_of(image), self.resized, self.visible(0), self.visible(1), self.filter
            )
            cropped.paste(image_of(part), (max(-left, 0), max(-top, 0)))
        else:
            cropped.paste(image.resize((width, height), self.filter), (-left, -top))
        return cropped

    def visible(self, axis: int) -> range:
        """The lines (axis 0) or columns (axis 1) of the resized image that lie inside the crop."""
        return range(max(self.corner[axis], 0), min(self.corner[axis] + self.size[axis], self.resized[axis]))

    def is_two_passes(self, height: int, width: int) -> bool:
        """Whether an image of this size gets Pillow's horizontal pass, then its vertical pass, and no padding."""
        inside = all(len(self.visible(axis)) == self.size[axis] for axis in (0, 1))
        return inside and self.resizer == "pillow" and self.resizes_lines_first(height, width)

    def resizes_lines_first(self, height: int, width: int) -> bool:
        """Whether an image of this size is certain to be resized horizontally first, and then vertically.

        Each pass rounds, so their order matters. Pillow 12 and 13 swap them for different tall images.
        """
        shorter, narrower = height - self.resized[0], width - self.resized[1]
        may_swap = shorter > 0 and (height > 100 * width or shorter > 2 * narrower)
        return self.resizer == "opencv" or not may_swap
