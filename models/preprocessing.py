"""A checkpoint's own recipe for turning an image into its input."""

from dataclasses import dataclass
from typing import Literal

from PIL import Image

from convserve.engine.pictures import Crop, Normalization
from convserve.engine.window import Pair


@dataclass(frozen=True)
class Preprocessing:
    """Resize, crop the centre, normalise. Pairs are (height, width)."""

    size: Pair
    """The network's input."""
    resize: Pair
    fit: Literal["cover", "squash", "contain"]
    """How the image meets `resize`: covering it or inside it with its aspect ratio kept, or stretched to it."""
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    """Both in the order of `channels`, for pixels scaled to [0, 1]."""
    channels: Literal["RGB", "BGR", "L"] = "RGB"
    crop_offset: Literal["round", "floor"] = "round"
    """timm rounds half a pixel of margin to even and transformers floors it, which can change the top class."""

    @property
    def normalization(self) -> Normalization:
        return Normalization(self.mean, self.std)

    def crop(self, height: int, width: int) -> Crop:
        """The geometry for an image of this size."""
        resized = self._resized(height, width)
        halve = round if self.crop_offset == "round" else int
        top, left = (halve((resized[axis] - self.size[axis]) / 2) for axis in (0, 1))
        return Crop(resized, (top, left), self.size, Image.Resampling[self.interpolation.upper()])

    def _resized(self, height: int, width: int) -> Pair:
        if self.fit == "squash":
            return self.resize
        side = self.resize[0]
        return (side, int(side * width / height)) if height <= width else (int(side * height / width), side)
