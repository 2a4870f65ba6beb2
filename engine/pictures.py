"""A photo on its way to a backend, as pixels or as a JPEG, and how its crop becomes a network's input."""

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
"""Among a run's results if it had JPEGs: true for each row whose file is for the host to decode, or refuse."""

LARGE_SCRATCH = 32 << 20
"""A picture that needs more of a GPU's memory than this, as a JPEG of over some 5 megapixels does, is large."""

Part = bytes | memoryview | NDArray[np.uint8]


class DecodeFailed(Exception):
    """From a trace: the device could not decode the JPEG, which is for the host to decode, or refuse."""


GAVE_UP, GaveUp = DECODE_FAILED, DecodeFailed


class Header(NamedTuple):
    """The start of a flat picture, which the kernels read in place as the struct in `picture.cuh`."""

    nbytes: int
    scratch: int
    """The device memory that the picture needs besides itself: the decoder's, then the resizer's."""
    decoder_scratch: int
    scan_bytes: int
    """The length of a JPEG's coded data. Zero for pixels."""
    channels: int
    opencv: int
    cubic: int
    fill: int
    # Down the upright photo. The crop reaches `lines` of its lines, and an output at most `line_taps`.
    height: int
    resized_height: int
    top: int
    out_height: int
    first_line: int
    lines: int
    line_taps: int
    # And across it.
    width: int
    resized_width: int
    left: int
    out_width: int
    first_column: int
    columns: int
    column_taps: int

    @classmethod
    def of(cls, height: int, width: int, channels: int, crop: Crop) -> "Header":
        """The header of decoded pixels."""
        opencv, cubic = crop.resizer == "opencv", crop.filter == Image.Resampling.BICUBIC
        down, across = _axis(crop, 0, height, opencv, cubic), _axis(crop, 1, width, opencv, cubic)
        tables = 4 * (crop.size[0] * (2 + down[-1]) + crop.size[1] * (2 + across[-1]))
        halfway = down[-2] * crop.size[1] * channels * (2 if opencv else 1)
        nbytes, fill = HEADER_BYTES + height * width * channels, int.from_bytes(crop.fill, "little")
        return cls._make((nbytes, tables + halfway, 0, 0, channels, opencv, cubic, fill, *down, *across))

    def pack(self) -> bytes:
        return _HEADER.pack(*self)


_HEADER = struct.Struct(f"{len(Header._fields)}i")
HEADER_BYTES = _HEADER.size


def _axis(crop: Crop, axis: int, length: int, opencv: bool, cubic: bool) -> tuple[int, ...]:
    """One axis of a `Header`. The inputs that it counts as reached may include one more at either end."""
    resized, shown = crop.resized[axis], crop.visible(axis)
    scale = length / resized
    support = 1.0 if opencv else (2 if cubic else 1) * max(scale, 1.0)
    start = max(int((shown.start + 0.5) * scale - support), 0)
    stop = min(int((shown.stop - 0.5) * scale + support) + 1, length)
    return length, resized, crop.corner[axis], crop.size[axis], start, stop - start, 2 * ceil(support) + 1


class Picture:
    """A photo that is ready for a backend, with any decoding and cropping that is left to the device.

    It is flat: a `Header`, then pixels or a JPEG. So it crosses shared memory, and reaches a GPU, by one copy.
    """

    __slots__ = ("_parts", "header")

    def __init__(self, pixels: Pixels, crop: Crop | None = None) -> None:
        height, width, channels = pixels.shape
        crop = crop or Crop((height, width), (0, 0), (height, width), Image.Resampling.BILINEAR)  # it copies
        self.header = Header.of(height, width, channels, crop)
        self._parts: tuple[Part, ...] = self.header.pack(), np.ascontiguousarray(pixels).reshape(-1)

    @classmethod
    def of(cls, image: Image.Image, crop: Crop | None = None) -> "Picture":
        return cls(pixels_of(image), crop)

    @classmethod
    def cropped(cls, pixels: Pixels, crop: Crop) -> "Picture":
        """The picture with nothing left for a device to do."""
        return cls(resize(pixels, crop))

    @classmethod
    def from_parts(cls, header: Header, *parts: Part) -> "Picture":
        """`parts` begin with the packed header."""
        picture = cls.__new__(cls)
        picture.header, picture._parts = header, parts
        return picture

    @classmethod
    def from_buffer(cls, view: Part) -> "Picture":
        """Wraps another picture's joined `parts`, uncopied. Whatever follows them in the buffer is ignored."""
        header = Header._make(_HEADER.unpack_from(view))  # type: ignore[arg-type]
        return cls.from_parts(header, view[: header.nbytes])

    def parts(self) -> tuple[Part, ...]:
        """Flat buffers of bytes, `nbytes` in all, which hold no address."""
        return self._parts

    @property
    def nbytes(self) -> int:
        return self.header.nbytes

    @property
    def is_jpeg(self) -> bool:
        return self.header.scan_bytes > 0

    @property
    def is_large(self) -> bool:
        """Whether it would hold up a batch of ordinary photos."""
        return self.header.scratch > LARGE_SCRATCH

    @property
    def input_size(self) -> Pair:
        """The height and width of the network's input that it becomes."""
        return self.header.out_height, self.header.out_width

    @property
    def pixels(self) -> Pixels:
        """[height, width, channels], before any crop."""
        assert not self.is_jpeg, "only the device has a JPEG's pixels"
        height, width, channels = self.header.height, self.header.width, self.header.channels
        data = np.frombuffer(self._parts[-1], np.uint8)
        return data[-height * width * channels :].reshape(height, width, channels)


@dataclass(frozen=True)
class Intake:
    """What a backend's device takes. It pickles small, for a process that prepares pictures and has no backend."""

    pixels: Callable[[Pixels, Crop], Picture] = Picture.cropped
    """Does the host's share of the work on upright pixels with the model's channels."""
    jpeg: Callable[[Jpeg, int, str, Crop], Picture | None] | None = None
    """From a file, its EXIF orientation and the model's channels: a picture, unless the device has no room for it."""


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
