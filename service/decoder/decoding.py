"""What a decoder process does with a file, and what it may take to do so. Those processes import nothing else."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

from convserve.models.images.decoding import ImageError, enabled_formats, open_image
from convserve.models.images.photos import Photo
from convserve.models.images.preprocessing import Preprocessing

Result = TypeVar("Result")

QUICK_SECONDS = 0.5
"""The processor time of a file's first try."""
BYTES_A_PIXEL = 12
"""What a file may take in the slow line, beyond `base_memory`, for each pixel of room that it holds.

A baseline JPEG needs 3, and most PNGs 7 or 8. AVIF, WebP and 16-bit colour need up to 22, and so twice the room.
"""
FILE_COPIES = 3
"""Readers hold a file up to so many times."""
_SMALL_JPEG_PIXELS, _SMALL_PIXELS = 13_000_000, 4_000_000
"""An image with more would only waste its first try."""


def base_memory(file_bytes: int) -> int:
    """What any call may take."""
    return max(96 << 20, FILE_COPIES * file_bytes)


@dataclass(frozen=True)
class Reader(Generic[Result]):
    """Opens files as photos for one model, and hands each to `use`, which decodes it. It must pickle."""

    preprocessing: Preprocessing
    max_pixels: int
    use: Callable[[Photo], Result]

    def pixels(self, file: bytes) -> int:
        """The size of the largest image that decoding holds, by the file's header."""
        return self._open(file).pixels

    def decode(self, file: bytes) -> Result:
        return self.use(self._open(file))

    def decode_if_small(self, file: bytes, most_pixels: int) -> Result | None:
        photo = self._open(file)
        small = _SMALL_JPEG_PIXELS if photo.image.format in ("JPEG", "MPO") else _SMALL_PIXELS
        return self.use(photo) if photo.pixels <= min(small, most_pixels) else None

    def _open(self, file: bytes) -> Photo:
        return Photo(open_image(file, self.max_pixels), self.preprocessing, self.max_pixels)


def check_headers(files: Sequence[tuple[str, bytes]], max_pixels: int) -> None:
    """Raises for the first of the labelled files that its header rules out."""
    for label, file in files:
        with blaming(label):
            open_image(file, max_pixels)


@contextmanager
def blaming(label: str) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        raise type(error)(f"{label}: {error}") from None


def warm_up() -> None:
    warnings.simplefilter("ignore")  # Pillow's remarks on clients' files are not for the server's log
    enabled_formats()
