"""Sensor data in 16-bit files, and PNG files with much metadata."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from convserve.models.images.decoding import DecodeOptions, ImageError, decode, open_image

LEVELS = np.random.default_rng(0).integers(0, 4096, (5, 7, 3)).astype(np.uint16)
GREY = LEVELS[..., 0]
ORIENTATION, MAX_SAMPLE, EXTRA_SAMPLES = 274, 281, 338


def png(samples, **chunks):
    """Pillow cannot write 16-bit colour."""
    height, width = samples.shape[:2]
    lines = b"".join(b"\0" + line.astype(">u2").tobytes() for line in samples)
    colour_type = {1: 0, 2: 4, 3: 2, 4: 6}[np.atleast_3d(samples).shape[2]]
    header = struct.pack(">IIBBBBB", width, height, 16, colour_type, 0, 0, 0)
    parts = {"IHDR": header, **chunks, "IDAT": zlib.compress(lines), "IEND": b""}
    bodies = (kind.encode() + body for kind, body in parts.items())
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body)) for body in bodies
    )


def tiff(samples, order="<", planar=False, tiled=False, tags=()):
    """In deflated strips of two rows, or in one tile of 16×16, as differences along each row."""
    samples = np.atleast_3d(samples)
    height, width, channels = samples.shape
    fields = {256: [width], 257: [height], 258: [16] * channels, 259: [8], 262: [2 if channels > 2 else 1]}
    fields |= {277: [channels], 284: [2 if planar else 1], 317: [2]}
    fields |= {322: [16], 323: [16]} if tiled else {278: [2]}
    fields |= ({EXTRA_SAMPLES: [2]} if channels == 4 else {}) | dict(tags)
    if tiled:
        samples = np.pad(samples, ((0, 16 - height), (0, 16 - width), (0, 0)))
    differences = np.diff(samples, axis=1, prepend=0).astype(f"{order}u2")
    rows = 16 if tiled else 2
    blocks = [
        zlib.compress(plane[top : top + rows].tobytes())
        for plane in (differences.transpose(2, 0, 1) if planar else [differences])
        for top in range(0, height, rows)
    ]
    lengths = list(map(len, blocks))
    fields[324 if tiled else 273] = np.cumsum([8, *lengths[:-1]]).tolist()
    fields[325 if tiled else 279] = lengths
    data, entries = b"".join(blocks), b""
    for tag, values in sorted(fields.items()):
        packed = struct.pack(f"{order}{len(values)}H", *values)
        inline = packed.ljust(4, b"\0") if len(values) <= 2 else struct.pack(f"{order}I", 8 + len(data))
        entries += struct.pack(f"{order}HHI", tag, 3, len(values)) + inline
        data += packed
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(data))
    return header + data + struct.pack(f"{order}H", len(fields)) + entries + bytes(4)


def with_alpha(samples, alpha=65535):
    return np.dstack([samples, np.broadcast_to(np.uint16(alpha), samples.shape[:2])])


def seen(file, **options):
    return np.asarray(decode(open_image(file), DecodeOptions(**options)))


def assert_shows(pixels, expected):
    np.testing.assert_array_equal(pixels, np.broadcast_to(np.atleast_3d(expected), pixels.shape))


KINDS = {
    "grey png": (GREY, png),
    "grey png with alpha": (GREY, lambda samples: png(with_alpha(samples))),
    "colour png": (LEVELS, png),
    "colour png with alpha": (LEVELS, lambda samples: png(with_alpha(samples))),
    "colour png with a transparent colour": (LEVELS, lambda samples: png(samples, tRNS=bytes(6))),
    "colour png opened by the caller": (LEVELS, lambda samples: Image.open(io.BytesIO(png(samples)))),
    "grey tiff": (GREY, tiff),
    "big-endian grey tiff": (GREY, lambda samples: tiff(samples, ">")),
    "colour tiff": (LEVELS, tiff),
    "big-endian colour tiff": (LEVELS, lambda samples: tiff(samples, ">")),
    "tiff with alpha": (LEVELS, lambda samples: tiff(with_alpha(samples))),
    "tiff with a fourth band": (LEVELS, lambda samples: tiff(with_alpha(samples), tags={EXTRA_SAMPLES: [0]})),
    "planes": (LEVELS, lambda samples: tiff(samples, planar=True)),
    "big-endian planes": (LEVELS, lambda samples: tiff(samples, ">", planar=True)),
    "tiled planes": (LEVELS, lambda samples: tiff(samples, planar=True, tiled=True)),
    "planes with alpha": (LEVELS, lambda samples: tiff(with_alpha(samples), planar=True)),
}


@pytest.mark.parametrize(("levels", "save"), KINDS.values(), ids=KINDS)
def test_low_bits_alone_are_refused_until_bit_depth_says_which_count(levels, save):
    with pytest.raises(ImageError, match=r'only the low 12 of its 16 bits.* Add "bit_depth": 12 to'):
        seen(save(levels))
    assert_shows(seen(save(levels), bit_depth=12), levels >> 4)
    assert_shows(seen(save(levels), bit_depth=16), levels >> 8)
    assert_shows(seen(save(levels << 4)), levels >> 4)


@pytest.mark.parametrize(("levels", "save"), KINDS.values(), ids=KINDS)
def test_samples_beyond_the_bit_depth_are_refused_and_not_clipped(levels, save):
    with pytest.raises(ImageError, match=f'up to {levels.max()}, .* ends at 1023.* "bit_depth": 12'):
        seen(save(levels), bit_depth=10)


def test_a_black_picture_is_black_at_any_depth():
    assert not seen(png(0 * LEVELS)).any()


@pytest.mark.parametrize("planar", [False, True])
def test_a_sensors_tiff_is_turned_upright_once(planar):
    file = tiff(LEVELS, planar=planar, tags={ORIENTATION: [6]})
    assert_shows(seen(file, bit_depth=12), np.rot90(LEVELS >> 4, -1))


@pytest.mark.parametrize("opaque", [4095, 65535])
@pytest.mark.parametrize("save", [png, tiff, lambda samples: tiff(samples, planar=True)])
def test_a_sensors_alpha_may_have_its_range_or_all_16_bits(save, opaque):
    visible = GREY > 2000
    file = save(with_alpha(LEVELS, visible * opaque))
    assert_shows(seen(file, bit_depth=12), np.where(visible[..., None], LEVELS >> 4, 255))
    assert_shows(seen(file, bit_depth=12, transparency="drop"), LEVELS >> 4)


def test_premultiplied_colours_are_divided_by_their_alpha():
    file = tiff(with_alpha(np.full((2, 2, 3), 20 << 4), 51 << 4), tags={EXTRA_SAMPLES: [1]})
    assert_shows(seen(file, bit_depth=12, transparency="drop"), np.full((2, 2), 100))


def test_a_transparent_colour_that_marks_missing_data_is_not_taken_for_a_sample():
    missing = GREY > 2000
    file = png(np.where(missing, 65535, GREY), tRNS=b"\xff\xff")
    with pytest.raises(ImageError, match="only the low 11"):
        seen(file)
    assert_shows(seen(file, bit_depth=12), np.where(missing, 255, GREY >> 4))


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        (png(LEVELS, sBIT=b"\x0c" * 3), LEVELS >> 4),
        (png(LEVELS << 4, sBIT=b"\x0c" * 3), LEVELS >> 4),
        (png(LEVELS >> 4 << 4, sBIT=b"\x0c" * 3), LEVELS >> 8),  # scaled up as PNG asks, and dark
        (tiff(LEVELS, tags={MAX_SAMPLE: [4095]}), LEVELS >> 4),
    ],
    ids=["unscaled", "scaled", "dark", "tiff"],
)
def test_what_a_file_declares_needs_no_setting(file, expected):
    assert seen(file).tolist() == expected.tolist()


def test_bulky_metadata_is_passed_over_and_an_orientation_beside_it_kept():
    pixels, file, text = (LEVELS >> 4).astype(np.uint8), io.BytesIO(), PngImagePlugin.PngInfo()
    text.add_text("Comment", "x" * 3_000_000, zip=True)
    text.add_itxt("History", "x" * 3_000_000, zip=True)
    text.add_itxt("XML:com.adobe.xmp", '<a tiff:Orientation="3"/>', zip=True)
    Image.fromarray(pixels).save(file, "PNG", pnginfo=text, icc_profile=bytes(2_000_000))
    assert seen(file.getvalue()).tolist() == pixels[::-1, ::-1].tolist()
