"""`Picture`, the form in which a photo reaches a backend, and the normalisation that makes it a network's input."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from convserve.engine.jpeg import Jpeg
from convserve.engine.ops import Array
from convserve.engine.resizing.crop import Crop as Crop
from convserve.engine.resizing.crop import Pixels, pixels_of
from convserve.engine.resizing.host import resize
from convserve.engine.window import Pair

DECODE_FAILED = "convserve.decode_failed"
"""A key among a backend's results if the batch had JPEGs: for each row, whether the GPU failed to decode it."""

LARGE_SCRATCH = 32 << 20
"""A picture is "large" if it needs more GPU memory than this, as a JPEG of over about 5 megapixels does."""

Part = bytes | memoryview | NDArray[np.uint8]


class DecodeFailed(Exception):
    """Raised by a backend's `trace` if the GPU cannot decode the JPEG. The host must decode it instead."""


class Header(NamedTuple):
    """The first bytes of a `Picture`. The kernels read them as the struct in `picture.cuh`."""

    nbytes: int
    scratch: int
    """The device memory that the picture needs besides itself: the decoder's, then the resizer's."""
    decoder_scratch: int
    """Where the GPU makes the pixels of a JPEG or of a region. Zero if the picture holds pixels."""
    scan_bytes: int
    """The length of a JPEG's coded data. Zero for any other picture."""
    channels: int
    opencv: int
    cubic: int
    fill: int
    # The vertical axis. The crop reads `lines` lines of the upright photo, and each output at most `line_taps`.
    height: int
    resized_height: int
    top: int
    out_height: int
    first_line: int
    lines: int
    line_taps: int
    # The same for the horizontal axis.
    width: int
    resized_width: int
    left: int
    out_width: int
    first_column: int
    columns: int
    column_taps: int

    @classmethod
    def of(cls, height: int, width: int, channels: int, crop: Crop) -> "Header":
        """The header for a picture that the host has decoded."""
        opencv, cubic = crop.resizer == "opencv", crop.filter == Image.Resampling.BICUBIC
        down, across = _axis(crop, 0, height, opencv, cubic), _axis(crop, 1, width, opencv, cubic)
        tables = 4 * (crop.size[0] * (2 + down[-1]) + crop.size[1] * (2 + across[-1]))
        halfway = down[-2] * crop.size[1] * channels * (2 if opencv else 1)
        nbytes, fill = HEADER_BYTES + height * width * channels, int.from_bytes(crop.fill, "little")
        return cls._make((nbytes, tables + halfway, 0, 0, channels, opencv, cubic, fill, *down, *across))

    @property
    def is_region(self) -> bool:
        """Whether the GPU cuts the pixels from a photo that it keeps."""
        return self.decoder_scratch > 0 and not self.scan_bytes

    def pack(self) -> bytes:
        return _HEADER.pack(*self)


_HEADER = struct.Struct(f"{len(Header._fields)}i")
HEADER_BYTES = _HEADER.size


def _axis(crop: Crop, axis: int, length: int, opencv: bool, cubic: bool) -> tuple[int, ...]:
    """The fields of a `Header` for one axis. The range of inputs may be one too wide at either end."""
    resized, shown = crop.resized[axis], crop.visible(axis)
    scale = length / resized
    support = 1.0 if opencv else (2 if cubic else 1) * max(scale, 1.0)
    start = max(int((shown.start + 0.5) * scale - support), 0)
    stop = min(int((shown.stop - 0.5) * scale + support) + 1, length)
    return length, resized, crop.corner[axis], crop.size[axis], start, stop - start, 2 * ceil(support) + 1


class Picture:
    """A photo that is ready for a backend, with any decoding and cropping that is left to the device.

    It is plain bytes: a `Header`, then pixels or a JPEG. So one copy moves it to shared memory or to a GPU.
    The exception is a region of a photo that a GPU keeps. That holds the photo's address, and stays in its process.
    """

    __slots__ = ("_parts", "cut_on_host", "header")
    cut_on_host: Callable[[], "Picture"]
    """For such a region: makes it again from downloaded pixels. This also keeps the photo alive."""

    def __init__(self, pixels: Pixels, crop: Crop | None = None) -> None:
        height, width, channels = pixels.shape
        self.header = Header.of(height, width, channels, crop or Crop.whole(height, width))
        self._parts: tuple[Part, ...] = self.header.pack(), np.ascontiguousarray(pixels).reshape(-1)

    @classmethod
    def of(cls, image: Image.Image, crop: Crop | None = None) -> "Picture":
        return cls(pixels_of(image), crop)

    @classmethod
    def cropped(cls, pixels: Pixels, crop: Crop) -> "Picture":
        """Resizes and crops on the host, which leaves no such work for the device."""
        return cls(resize(pixels, crop))

    @classmethod
    def from_parts(cls, header: Header, *parts: Part) -> "Picture":
        """`parts` begin with the packed header."""
        picture = cls.__new__(cls)
        picture.header, picture._parts = header, parts
        return picture

    @classmethod
    def from_buffer(cls, view: Part) -> "Picture":
        """A picture over a buffer that holds another's joined `parts`, without a copy. Trailing bytes are ignored."""
        header = Header._make(_HEADER.unpack_from(view))  # type: ignore[arg-type]
        return cls.from_parts(header, view[: header.nbytes])

    def parts(self) -> tuple[Part, ...]:
        """The picture's bytes, `nbytes` in all, as buffers to concatenate."""
        return self._parts

    @property
    def nbytes(self) -> int:
        return self.header.nbytes

    @property
    def is_jpeg(self) -> bool:
        return self.header.scan_bytes > 0

    @property
    def is_large(self) -> bool:
        """Whether decoding it would noticeably delay a batch of ordinary photos."""
        return self.header.scratch > LARGE_SCRATCH

    @property
    def input_size(self) -> Pair:
        """The height and width of the network's input that it becomes."""
        return self.header.out_height, self.header.out_width

    @property
    def pixels(self) -> Pixels:
        """[height, width, channels], before any crop."""
        assert not self.header.decoder_scratch, "only the device has its pixels"
        height, width, channels = self.header.height, self.header.width, self.header.channels
        data = np.frombuffer(self._parts[-1], np.uint8)
        return data[-height * width * channels :].reshape(height, width, channels)


@dataclass(frozen=True)
class PictureFactory:
    """The functions that make pictures for one backend, which decide how much work is left to its device.

    It is small to pickle, so a process without the backend can use it.
    """

    pixels: Callable[[Pixels, Crop], Picture] = Picture.cropped
    """Makes a picture from upright pixels that have the model's channels, and crops it unless the device will."""
    jpeg: Callable[[Jpeg, int, str, Crop], Picture | None] | None = None
    """Makes a picture from an undecoded JPEG, its EXIF orientation, the model's channels and the crop.

    It returns None if the JPEG is too large for the device, and is itself None if the device decodes no JPEGs.
    """
    cuts_regions: bool = False
    """Whether the backend can take regions straight from a photo that its GPU keeps."""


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
