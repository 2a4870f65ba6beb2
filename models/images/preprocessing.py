"""How a model's images are resized, cropped and normalised, and how coordinates map back to the photo."""

from dataclasses import dataclass, replace
from functools import lru_cache
from math import ceil, floor, log, prod
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from convserve.engine.errors import require
from convserve.engine.pictures import Normalization
from convserve.engine.resizing import opencv
from convserve.engine.resizing.crop import Crop, Resizer
from convserve.engine.window import Pair
from convserve.models.images.decoding import DecodeOptions
from convserve.models.images.keep_shape import KeepShape, PadWith

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]
Channels = Literal["RGB", "BGR", "L"]
Fit = Literal["cover", "squash", "contain", "letterbox", "top-left"]

FITS: dict[str, Fit] = {"center": "cover", "squash": "squash", "border": "contain"}
"""Each fit by timm's name for that crop mode, which the settings file uses too."""

LETTERBOXES: tuple[Fit, ...] = ("letterbox", "top-left")
"""Detectors' padded fits. Ultralytics rounds the sides and centres the photo; YOLOX truncates and doesn't centre."""
_LETTERBOX_GREY = 114

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, as fractions of the upright photo. Padding lies outside [0, 1]."""


@dataclass(frozen=True)
class Geometry:
    """How one photo maps onto the network's input. A backend applies it, and a task inverts it."""

    size: tuple[int, int]
    """The upright photo's width and height."""
    crop: Crop
    gain: float | None = None
    """For YOLOX, the one scale that maps boxes back. If None, each axis has its own: resized side over photo's side."""

    @property
    def box(self) -> Box:
        """The part of the photo that the network sees."""
        (height, width), (top, left), (rows, columns) = self.crop.resized, self.crop.corner, self.crop.size
        return left / width, top / height, (left + columns) / width, (top + rows) / height

    @property
    def visible_region(self) -> tuple[tuple[int, int, int, int], tuple[int, int, int, int]]:
        """The part of the photo that the network sees, as a box in the photo's pixels and as one in the input's."""
        (height, width), (top, left), (rows, columns) = self.crop.resized, self.crop.corner, self.crop.size
        source = max(-left, 0), max(-top, 0), min(width - left, columns), min(height - top, rows)
        x0, y0, x1, y1 = np.multiply(np.clip(self.box, 0, 1), self.size * 2).tolist()
        return (floor(x0), floor(y0), ceil(x1), ceil(y1)), source

    def to_photo(self, points: ArrayLike) -> NDArray[np.float64]:
        """Maps points from the network's input to the upright photo. The last axis alternates x and y."""
        scale = self.gain or np.divide(self.crop.resized[::-1], self.size)
        pairs = np.asarray(points, np.float64).reshape(-1, 2)
        return np.reshape((pairs + self.crop.corner[::-1]) / scale, np.shape(points))

    def clip(self, points: ArrayLike) -> NDArray[np.float64]:
        """Clamps points in the photo's coordinates, as `to_photo` gives them, to the photo's edges."""
        return np.reshape(np.asarray(points, np.float64).reshape(-1, 2).clip(0, self.size), np.shape(points))


@dataclass(frozen=True)
class Preprocessing(DecodeOptions):
    """The steps after decoding: resize, then crop the centre or pad, then normalise. Pairs are (height, width)."""

    size: Pair
    """The network's input."""
    resize: Pair
    fit: Fit
    """How the image is resized to `resize`: to cover it, stretched to it, or to fit inside it with padding."""
    interpolation: Interpolation
    mean: tuple[float, ...]
    std: tuple[float, ...]
    """Both in the order of `channels`, for pixels scaled to [0, 1]."""
    channels: Channels = "RGB"
    crop_offset: Literal["round", "floor"] = "round"
    """timm rounds a half-pixel margin to even and transformers floors it, which can change the top class."""
    longer_side: Literal["floor", "round"] = "floor"
    """When the shorter side is resized, torchvision and transformers truncate the longer, and Paddle rounds it."""
    resizer: Resizer = "pillow"
    sizes: tuple[Pair, ...] = ()
    """If the network takes several input sizes, all of them. `size` is then the first."""
    keep_shape: KeepShape | None = None
    """If set, each photo's input size follows its shape. `size` is then the usual one, and `fit` is only for `at`."""
    max_photo_pixels: int | None = None
    """This model's own limit on a photo's area, for a task whose result is as large as the photo."""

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
            self.resizer == "pillow" or self._filter in opencv.TAPS,
            f"OpenCV has no {self.interpolation} interpolation",
        )

    @property
    def normalization(self) -> Normalization:
        return Normalization(self.mean, self.std)

    @property
    def max_input_pixels(self) -> int:
        """The largest area that any photo's input can have."""
        if self.keep_shape:
            return self.keep_shape.max_input_pixels
        return max(map(prod, self.sizes or [self.size]))

    def geometry(self, image: Image.Image) -> Geometry:
        return self.geometry_of(image.height, image.width)

    @lru_cache(maxsize=1024)  # noqa: B019, as a Preprocessing holds nothing worth freeing
    def geometry_of(self, height: int, width: int) -> Geometry:
        """The geometry of a photo that has this size once it is upright."""
        gain = self._gain(height, width) if self.fit == "top-left" and not self.keep_shape else None
        return Geometry((width, height), self.crop(height, width), gain)

    def crop(self, height: int, width: int) -> Crop:
        """How an image of this size is resized, and cut or padded, to make the input."""
        if self.sizes and not self.keep_shape:
            return self.at(self._nearest_size(height, width)).crop(height, width)
        if rule := self.keep_shape:
            resized, size = rule.sizes_for(height, width)
            top, left = (-((size[axis] - resized[axis]) // 2) if rule.centered else 0 for axis in (0, 1))
            fill, mirrors = self._colour(rule.pad_with), rule.pad_with == "mirror"
            return Crop(resized, (top, left), size, self._filter, fill, self.resizer, mirrors)
        resized = self._resized(height, width)
        top, left = (self._offset(resized[axis] - self.size[axis]) for axis in (0, 1))
        return Crop(resized, (top, left), self.size, self._filter, self._fill, self.resizer)

    def begin(self, image: Image.Image, crop: Crop | None = None) -> tuple[Image.Image, Crop]:
        """For a backend's `prepare`: converts an RGB image's channels and applies any OpenCV resize.

        Returns the image with what is left to do of `crop`, which by default is the one for its size.
        """
        if self.channels == "L":
            image = image.convert("L")
        elif self.channels == "BGR":
            image = Image.merge("RGB", image.split()[::-1])
        crop = crop or self.crop(image.height, image.width)
        if self.resizer == "opencv":
            return crop.apply(image), Crop(crop.size, (0, 0), crop.size, Image.Resampling.NEAREST)
        return image, crop

    def at(self, size: Pair) -> "Preprocessing":
        """The preprocessing for a single input size, with the same fraction of the shorter side cropped away."""
        height, width = (side * min(self.resize) // min(self.size) for side in size)
        resize = self.resize if size == self.size else (height, width)
        return replace(self, size=size, resize=resize, sizes=(), keep_shape=None)

    def _nearest_size(self, height: int, width: int) -> Pair:
        """The input size whose aspect ratio is nearest to the image's. Ties go to the nearest in area."""

        def distance(size: Pair) -> tuple[float, float]:
            return abs(log(size[0] * width / (size[1] * height))), abs(
                log(size[0] * size[1] / (height * width))
            )

        return min(self.sizes, key=distance)

    @property
    def _fill(self) -> tuple[int, ...]:
        if self.fit == "contain":  # timm's border has the mean's colour
            return self._colour("mean")
        return self._colour("grey" if self.fit in LETTERBOXES else "black")

    def _colour(self, name: PadWith) -> tuple[int, ...]:
        if name == "mean":
            return tuple(max(round(255 * mean), 0) for mean in self.mean)
        return (_LETTERBOX_GREY if name == "grey" else 0,) * len(self.channels)

    @property
    def _filter(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]

    def _offset(self, margin: int) -> int:
        """Where the crop starts. A negative margin is padding, whose odd pixel goes at the far end."""
        if self.fit == "top-left":
            return 0
        return round(margin / 2) if margin > 0 and self.crop_offset == "round" else int(margin / 2)

    def _gain(self, height: int, width: int) -> float:
        return min(self.resize[0] / height, self.resize[1] / width)

    def _resized(self, height: int, width: int) -> Pair:
        if self.fit in LETTERBOXES:
            gain = self._gain(height, width)
            sides = [
                round(side * gain) if self.fit == "letterbox" else int(side * gain)
                for side in (height, width)
            ]
            return max(sides[0], 1), max(sides[1], 1)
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
