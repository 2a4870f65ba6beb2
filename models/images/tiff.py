"""Reads a TIFF's separate colour planes one at a time. Together, Pillow gives only 8 of their 16 bits."""

import io
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import ExifTags
from PIL.TiffImagePlugin import TiffImageFile

Tag = ExifTags.Base

_SHARED_BY_PLANES = (
    Tag.ImageWidth,
    Tag.ImageLength,
    Tag.Compression,
    Tag.Predictor,
    Tag.RowsPerStrip,
    Tag.TileWidth,
    Tag.TileLength,
)
_LISTED_BY_PLANE = (Tag.StripOffsets, Tag.StripByteCounts, Tag.TileOffsets, Tag.TileByteCounts)
"""Each lists all of the first plane's strips or tiles, then all of the second's, and so on."""
_GREY_16_BIT: dict[int, Sequence[int]] = {Tag.BitsPerSample: [16], Tag.PhotometricInterpretation: [1]}
_LONG = 4
"""TIFF's code for a 32-bit unsigned field."""


def planes(file: bytes, tags: Mapping[int, Any], count: int) -> Iterator[TiffImageFile]:
    """The first `count` planes of a 16-bit TIFF, each as a grey image that is not turned upright."""
    shared = _GREY_16_BIT | {tag: [tags[tag]] for tag in _SHARED_BY_PLANES if tag in tags}
    by_plane = {
        tag: np.reshape(tags[tag], (tags[Tag.SamplesPerPixel], -1)) for tag in _LISTED_BY_PLANE if tag in tags
    }
    for plane in range(count):
        fields = shared | {tag: values[plane].tolist() for tag, values in by_plane.items()}
        yield TiffImageFile(io.BytesIO(_with_directory(file, fields)))


def _with_directory(file: bytes, fields: Mapping[int, Sequence[int]]) -> bytes:
    """The file with a new first directory at its end, so that every strip and tile keeps its offset."""
    order, entries, arrays = "<" if file[:2] == b"II" else ">", b"", b""
    for tag, values in sorted(fields.items()):
        value_or_offset = values[0] if len(values) == 1 else len(file) + len(arrays)
        entries += struct.pack(f"{order}HHII", tag, _LONG, len(values), value_or_offset)
        arrays += struct.pack(f"{order}{len(values)}I", *values)
    header = file[:2] + struct.pack(f"{order}HI", 42, len(file) + len(arrays))
    directory = struct.pack(f"{order}H", len(fields)) + entries + bytes(4)
    return b"".join([header, memoryview(file)[len(header) :], arrays, directory])
