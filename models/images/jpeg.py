"""Finds a JPEG's EXIF orientation without decoding it, quickly enough for an event loop."""

import struct
from typing import Literal

from convserve.engine.jpeg import Jpeg
from convserve.models.images.decoding import ImageError, open_image, orientation

MAX_ENTRIES = 256
"""Bounds Pillow's work on a file's metadata. A phone's photo has under 100."""

_BYTE_ORDERS: dict[bytes, Literal["little", "big"]] = {b"II*\0": "little", b"MM\0*": "big"}
_BYTE_TYPES = 1, 2, 7
"""TIFF's BYTE, ASCII and UNDEFINED, which Pillow only copies."""


def orientation_of(jpeg: Jpeg, data: bytes | memoryview, max_pixels: int) -> int | None:
    """The EXIF orientation that the host's decoder would apply, or None if the host should decode this file itself.

    Pillow reads any metadata itself, so that the device and the host cannot disagree about a damaged tag.
    """
    if not jpeg.metadata:
        return 1
    if sum(map(_entries, jpeg.metadata)) > MAX_ENTRIES:
        return None
    try:
        return orientation(open_image(bytes(data[: len(data) - len(jpeg.scan)]), max_pixels))
    except ImageError:
        return None


def _entries(segment: memoryview) -> int:
    """An upper bound on the tags and values that Pillow reads from an application segment when it opens the file."""
    name = bytes(segment[:9])
    if name.startswith(b"Exif\0\0"):
        return _directory_entries(segment[6:])
    if name.startswith(b"MPF\0"):
        return len(segment) // 16 + _directory_entries(segment[4:])  # 16 bytes describe a picture
    return bytes(segment).count(b"8BIM") if name == b"Photoshop" else 0


def _directory_entries(tiff: memoryview) -> int:
    """Counts the values that the tags of a TIFF's first directory declare. 1 KB of a byte type counts as one.

    The segment's length is no bound: tags can share their values, and Pillow joins a file's EXIF segments.
    """
    if (order := _BYTE_ORDERS.get(bytes(tiff[:4]))) is None:
        return MAX_ENTRIES + 1
    first = int.from_bytes(tiff[4:8], order) + 2
    tags = int.from_bytes(tiff[first - 2 : first], order)
    if tags > MAX_ENTRIES or first + 12 * tags > len(tiff):
        return MAX_ENTRIES + 1
    fields = struct.iter_unpack(
        "<2xHI4x" if order == "little" else ">2xHI4x", tiff[first : first + 12 * tags]
    )
    return sum(max(count // 1024 if kind in _BYTE_TYPES else count, 1) for kind, count in fields)
