"""Sensor data in 16-bit files, and PNG files with much metadata."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from convserve.models.images.decoding import decode, open_image

LEVELS = np.random.default_rng(0).integers(0, 4096, (5, 7, 3)).astype(np.uint16)


def png(samples, **chunks):
    """Pillow cannot write 16-bit colour."""
    height, width = samples.shape[:2]
    lines = b"".join(b"\0" + line.astype(">u2").tobytes() for line in samples)
    header = struct.pack(">IIBBBBB", width, height, 16, 2 if samples.ndim == 3 else 0, 0, 0, 0)
    parts = {"IHDR": header, **chunks, "IDAT": zlib.compress(lines), "IEND": b""}
    bodies = (kind.encode() + body for kind, body in parts.items())
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body)) for body in bodies
    )


def tiff(samples, order="<", largest=None):
    height, width, channels = samples.reshape(*samples.shape[:2], -1).shape
    tags = {256: width, 257: height, 258: 16, 259: 1, 262: 2 if channels == 3 else 1, 273: 8, 277: channels}
    tags |= {278: height, 279: samples.nbytes} | ({281: largest} if largest else {})
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + samples.nbytes)
    return (
        start
        + samples.astype(f"{order}u2").tobytes()
        + struct.pack(f"{order}H", len(tags))
        + entries
        + bytes(4)
    )


def seen(file, bit_depth=None):
    warnings = []
    return np.asarray(decode(open_image(file), bit_depth, warnings.append)), " ".join(warnings)


@pytest.mark.parametrize("save", [png, tiff, lambda samples: tiff(samples, ">")])
@pytest.mark.parametrize("levels", [LEVELS, LEVELS[..., 0]], ids=["colour", "grey"])
def test_bit_depth_says_which_bits_count_and_its_lack_is_a_warning(save, levels):
    def matches(pixels, expected):
        return (pixels == expected.reshape(5, 7, -1)).all()

    pixels, warning = seen(save(levels), 12)
    assert (matches(pixels, levels >> 4), warning) == (True, "")
    pixels, warning = seen(save(levels))
    assert (matches(pixels, levels >> 8), "only the low 12 of its 16 bits" in warning) == (True, True)
    pixels, warning = seen(save(levels), 10)
    assert (matches(pixels, np.minimum(levels >> 2, 255)), "clipped" in warning) == (True, True)
    pixels, warning = seen(save(levels << 4))
    assert (matches(pixels, levels >> 4), warning) == (True, "")


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        (png(LEVELS, sBIT=b"\x0c" * 3), LEVELS >> 4),
        (png(LEVELS << 4, sBIT=b"\x0c" * 3), LEVELS >> 4),
        (png(LEVELS >> 4 << 4, sBIT=b"\x0c" * 3), LEVELS >> 8),  # scaled up as PNG asks, and dark
        (tiff(LEVELS, largest=4095), LEVELS >> 4),
    ],
    ids=["unscaled", "scaled", "dark", "tiff"],
)
def test_what_a_file_declares_needs_no_setting(file, expected):
    pixels, warning = seen(file)
    assert (pixels.tolist(), warning) == (expected.tolist(), "")


def test_bulky_metadata_is_passed_over_and_an_orientation_beside_it_kept():
    pixels, file, text = (LEVELS >> 4).astype(np.uint8), io.BytesIO(), PngImagePlugin.PngInfo()
    text.add_text("Comment", "x" * 3_000_000, zip=True)
    text.add_itxt("History", "x" * 3_000_000, zip=True)
    text.add_itxt("XML:com.adobe.xmp", '<a tiff:Orientation="3"/>', zip=True)
    Image.fromarray(pixels).save(file, "PNG", pnginfo=text, icc_profile=bytes(2_000_000))
    assert seen(file.getvalue())[0].tolist() == pixels[::-1, ::-1].tolist()
