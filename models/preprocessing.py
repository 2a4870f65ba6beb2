"""A checkpoint's own recipe for turning an image into its input."""

from dataclasses import dataclass
from typing import Literal

from PIL import Image

from convserve.engine.ops import require
from convserve.engine.pictures import Crop, Normalization
from convserve.engine.window import Pair
from convserve.models import opencv_resize

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]
Channels = Literal["RGB", "BGR", "L"]
Fit = Literal["cover", "squash", "contain"]

FITS: dict[str, Fit] = {"center": "cover", "squash": "squash", "border": "contain"}
"""By timm's names for its crop modes, which the settings file uses too."""


@dataclass(frozen=True)
class Preprocessing:
    """Resize, crop the centre, normalise. Pairs are (height, width)."""

    size: Pair
    """The network's input."""
    resize: Pair
    fit: Fit
    """Whether the image covers `resize`, is stretched to it, or lies inside it."""
    interpolation: Interpolation
    mean: tuple[float, ...]
    std: tuple[float, ...]
    """Both in the order of `channels`, for pixels scaled to [0, 1]."""
    channels: Channels = "RGB"
    crop_offset: Literal["round", "floor"] = "round"
    """timm rounds a half-pixel margin to even and transformers floors it, which can change the top class."""
    longer_side: Literal["floor", "round"] = "floor"
    """When the shorter side is resized, torchvision and transformers truncate the longer, and Paddle rounds it."""
    resizer: Literal["pillow", "opencv"] = "pillow"

    def __post_init__(self) -> None:
        require(min(*self.size, *self.resize) > 0, f"images cannot be resized to {list(self.resize)}")
        require(
            len(self.mean) == len(self.std) == len(self.channels),
            f"the mean and std need one value for each channel of {self.channels}",
        )
        require(min(self.std) > 0, f"the std {list(self.std)} is not positive")
        # A std a little over 1 may be meant, but not one that leaves the image almost flat.
        require(
            max(self.mean) <= 1 and max(self.std) <= 10,
            f"the mean {list(self.mean)} and std {list(self.std)} are not for pixels in [0, 1]: divide by 255",
        )
        require(
            self.resizer == "pillow" or self._filter in opencv_resize.TAPS,
            f"OpenCV has no {self.interpolation} interpolation",
        )

    @property
    def normalization(self) -> Normalization:
        return Normalization(self.mean, self.std)

    def crop(self, height: int, width: int) -> Crop:
        """The geometry for an image of this size."""
        resized = self._resized(height, width)
        top, left = (self._offset(resized[axis] - self.size[axis]) for axis in (0, 1))
        # The border around a contained image has the mean's colour; any other padding is black.
        fill = tuple(round(255 * mean) if self.fit == "contain" else 0 for mean in self.mean)
        return Crop(resized, (top, left), self.size, self._filter, fill)

    def begin(self, image: Image.Image) -> tuple[Image.Image, Crop]:
        """Does to an RGB image what no backend can, and returns it with the crop that is left to do.

        Backends resize as Pillow does, so OpenCV's resize is finished here.
        """
        if self.channels == "L":
            image = image.convert("L")
        elif self.channels == "BGR":
            image = Image.merge("RGB", image.split()[::-1])
        crop = self.crop(image.height, image.width)
        if self.resizer == "opencv":
            return opencv_resize.apply(crop, image), Crop(
                self.size, (0, 0), self.size, Image.Resampling.NEAREST
            )
        return image, crop

    @property
    def _filter(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]

    def _offset(self, margin: int) -> int:
        """A negative margin is padding, whose odd pixel always goes at the far end."""
        return round(margin / 2) if margin > 0 and self.crop_offset == "round" else int(margin / 2)

    def _resized(self, height: int, width: int) -> Pair:
        if self.fit == "squash":
            return self.resize
        if self.fit == "cover" and self.resize[0] == self.resize[1]:
            side = self.resize[0]
            if self.longer_side == "round":
                scale = side / min(height, width)
                return round(height * scale), round(width * scale)
            return (
                (side, int(side * width / height)) if height <= width else (int(side * height / width), side)
            )
        ratio = (min if self.fit == "cover" else max)(height / self.resize[0], width / self.resize[1])
        return max(round(height / ratio), 1), max(round(width / ratio), 1)
