"""Every form in which people send a picture decodes to the clean picture."""

import io
import struct
import warnings
import zlib
from contextlib import suppress

import numpy as np
import pillow_heif
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, ImageFile

from convserve.models.images.decoding import DecodeOptions, ImageError, ImageTooLarge, decode, open_image

pillow_heif.register_heif_opener()
pytestmark = pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")

_rows, _columns = np.mgrid[:48, :64]
CLEAN = np.dstack([_columns * 4, _rows * 5, 250 - _rows * 2 - _columns * 2]).astype(np.uint8)
"""Smooth, so that lossy formats keep it, and unlike any of its turns or mirror images."""
GREY = CLEAN[..., 2]
LOSSY = 3
"""The mean error allowed to a lossy format. The nearest wrong orientation is off by more than 40."""

# What a camera stores so that each orientation shows upright, from the EXIF standard's row-0/column-0 table.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: a[:, ::-1].swapaxes(0, 1),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: a[::-1].swapaxes(0, 1),
}
FORMATS = {
    "JPEG": LOSSY,
    "PNG": 0,
    "WEBP": LOSSY,
    "AVIF": LOSSY,
    "HEIF": LOSSY,
    "TIFF": 0,
    "BMP": 0,
    "GIF": 5,
}


def save(image, format="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
    return file.getvalue()


def pixels(source):
    image = decode(open_image(source))
    assert image.mode == "RGB"
    return np.asarray(image)


def assert_shows(source, expected, tolerance=0):
    actual = pixels(source)
    assert actual.shape[:2] == expected.shape[:2]
    assert np.abs(actual.astype(int) - np.atleast_3d(expected)).mean() <= tolerance


def png(width, height, depth, colour_type, rows=b"", *chunks):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (header, *chunks, b"IDAT" + zlib.compress(rows), b"IEND")
    )


def tiff(order, shape, data, bits, photometric, others=()):
    height, width, channels = shape
    tags = {256: width, 257: height, 258: bits, 262: photometric, 273: 8, 277: channels, 279: len(data)}
    tags, entries = tags | dict(others), b""
    for tag, value in sorted(tags.items()):
        if isinstance(value, list):  # too long for its entry, which points to it
            entries += struct.pack(f"{order}HHII", tag, 3, len(value), 8 + len(data))
            data += struct.pack(f"{order}{len(value)}H", *value)
        else:
            entries += struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0)
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(data))
    return header + data + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("format", FORMATS)
def test_each_listed_format_decodes(format):
    assert_shows(save(CLEAN, format), CLEAN, FORMATS[format])


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF"])
@pytest.mark.parametrize("orientation", STORED)
def test_every_exif_orientation_is_turned_upright_once(orientation, format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    assert_shows(save(STORED[orientation](CLEAN), format, exif=exif.tobytes()), CLEAN, FORMATS[format])


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\xff\xff\xff\x7f"])
def test_damaged_exif_does_not_cost_the_photo(exif):
    assert_shows(save(CLEAN, "JPEG", exif=exif), CLEAN, LOSSY)


def test_a_plain_photo_is_not_copied():
    image = open_image(save(CLEAN, "JPEG"))
    assert decode(image) is image


def test_a_callers_image_is_left_as_it_was():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image = Image.open(io.BytesIO(save(STORED[6](CLEAN), exif=exif)))
    for _ in range(2):
        assert_shows(image, CLEAN)
    assert image.size == (48, 64)


def test_a_progressive_jpeg_equals_the_baseline():
    assert_shows(save(CLEAN, "JPEG", progressive=True), pixels(save(CLEAN, "JPEG")))


@pytest.mark.parametrize("format", ["MPO", "GIF", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
def test_of_several_frames_the_first_counts(format):
    data = save(CLEAN, format, save_all=True, append_images=[Image.fromarray(~CLEAN)])
    assert_shows(data, CLEAN, FORMATS.get(format, LOSSY))


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_grey_one_bit_and_palette_images_become_rgb(format):
    assert_shows(save(GREY, format), GREY)
    assert_shows(save(Image.fromarray(GREY).convert("LA"), format), GREY)
    assert_shows(save(GREY > 128, format), (GREY > 128) * 255)
    palette = np.random.default_rng(0).integers(0, 256, (256, 3), np.uint8)
    indexed = Image.fromarray(GREY)
    indexed.putpalette(palette.tobytes())
    assert_shows(save(indexed, format), palette[GREY])


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("colour", [CLEAN, GREY], ids=["RGBA", "LA"])
def test_transparency_shows_a_white_page(colour, format):
    alpha = np.linspace(0, 255, 64).round().astype(np.uint8)[None].repeat(48, 0)
    share = alpha[..., None] / 255
    expected = np.atleast_3d(colour) * share + 255 * (1 - share)
    assert np.abs(pixels(save(np.dstack([colour, alpha]), format, lossless=True)) - expected).max() <= 0.51


@pytest.mark.parametrize(
    ("mode", "key", "format"),
    [("P", 250, "PNG"), ("P", 250, "GIF"), ("L", 250, "PNG"), ("RGB", (250,) * 3, "PNG")],
)
def test_a_transparent_colour_is_white_too(mode, key, format):
    data = save(Image.fromarray(GREY).convert(mode), format, transparency=key)
    assert_shows(data, np.where(GREY == 250, 255, GREY))


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("RGBA", "PNG", {}),
        ("RGBA", "TIFF", {}),
        ("RGBA", "WEBP", {}),
        ("RGBA", "AVIF", {}),
        ("LA", "PNG", {}),
        ("P", "PNG", {"transparency": bytes(range(256))}),
        ("P", "GIF", {"transparency": 0}),
        ("L", "PNG", {"transparency": 100}),
        ("RGB", "PNG", {"transparency": (0, 0, 250)}),
    ],
)
def test_dropped_transparency_equals_pillows_conversion(mode, format, options):
    data = save(Image.fromarray(np.dstack([CLEAN, GREY])).convert(mode), format, **options)
    with warnings.catch_warnings(action="ignore"):  # Pillow would rather keep a palette's alpha
        expected = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
    np.testing.assert_array_equal(decode(open_image(data), DecodeOptions(transparency="drop")), expected)
    assert (pixels(data) != expected).any()


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_cmyk_becomes_rgb(format):
    assert_shows(save(Image.fromarray(CLEAN).convert("CMYK"), format), CLEAN, FORMATS[format])


def test_cmyk_is_read_through_its_profile():
    # A press whose coloured inks are invisible: lightness falls with black alone, and everything is neutral.
    corners = bytes([255, 128, 128, 0, 128, 128] * 8)
    ramp, identity = bytes(range(256)), struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16))
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + ramp * 4 + corners + ramp * 3
    header = struct.pack(
        ">I4xI12s12x4s28x3i", 144 + len(table), 2 << 24, b"prtrCMYKLab ", b"acsp", 63190, 65536, 54061
    )
    profile = header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    assert ImageCms.getOpenProfile(io.BytesIO(profile)).profile.xcolor_space == "CMYK"
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    assert_shows(save(cyan, "TIFF", icc_profile=profile), np.full((8, 8), 255), 1)
    assert_shows(save(cyan, "TIFF", icc_profile=b"damaged"), np.full((8, 8, 3), (0, 255, 255)))


OPAQUE = np.full_like(GREY, 255)


@pytest.mark.parametrize(
    ("colour_type", "picture", "planes"),
    [(0, GREY, [GREY]), (2, CLEAN, [CLEAN]), (4, GREY, [GREY, OPAQUE]), (6, CLEAN, [CLEAN, OPAQUE])],
)
def test_a_sixteen_bit_png_is_scaled_and_not_clipped(colour_type, picture, planes):
    samples = (np.dstack(planes).astype(int) * 257).astype(">u2")
    assert_shows(png(64, 48, 16, colour_type, b"".join(b"\0" + row.tobytes() for row in samples)), picture)


def test_a_sixteen_bit_png_can_have_a_transparent_grey():
    data = png(2, 1, 16, 0, b"\0\x90\x00\x90\x01", b"tRNS\x90\x00")
    assert_shows(data, np.array([[255, 144]]))


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(("picture", "photometric"), [(GREY, 1), (CLEAN, 2)], ids=["grey", "RGB"])
def test_a_sixteen_bit_tiff_is_scaled_in_either_byte_order(picture, photometric, order):
    samples = (np.atleast_3d(picture).astype(int) * 256 + 7).astype(f"{order}u2")
    assert_shows(tiff(order, samples.shape, samples.tobytes(), 16, photometric), picture)


@pytest.mark.parametrize("order", "<>")
def test_a_sixteen_bit_tiff_may_keep_its_colours_in_separate_planes(order):
    planes = (CLEAN.transpose(2, 0, 1).astype(int) * 256 + 7).astype(f"{order}u2")
    size = planes[0].nbytes
    strips = {273: [8, 8 + size, 8 + 2 * size], 279: [size] * 3, 284: 2}
    assert_shows(tiff(order, CLEAN.shape, planes.tobytes(), 16, 2, strips), CLEAN)


def test_premultiplied_grey_shows_a_white_page():
    assert_shows(tiff("<", (1, 2, 2), bytes([40, 255, 20, 51]), 8, 1, {338: 1}), np.array([[40, 224]]))


def test_signed_bytes_are_refused():
    with pytest.raises(ImageError, match="no standard range"):
        pixels(tiff("<", (1, 2, 1), bytes([1, 255]), 8, 1, {339: 2}))


def test_a_scanners_inverted_or_twelve_bit_tiff_keeps_its_tones():
    assert_shows(tiff("<", (1, 2, 1), struct.pack("<2H", 0, 0xC000), 16, 0), np.array([[255, 63]]))
    assert_shows(tiff("<", (1, 2, 1), bytes.fromhex("fff40000"), 12, 1), np.array([[255, 64]]))


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_samples_with_no_agreed_range_are_refused(dtype):
    with pytest.raises(ImageError, match="no standard range"):
        pixels(save(GREY.astype(dtype), "TIFF"))


def test_a_fifty_megapixel_photo_and_a_single_pixel_decode():
    for size in (8660, 5774), (1, 1):
        image = decode(open_image(save(Image.new("RGB", size, (128, 128, 128)), "JPEG")))
        assert (image.size, image.getpixel((-1, -1))) == (size, (128, 128, 128))


def test_a_files_contents_count_and_not_its_name(tmp_path):
    (tmp_path / "really-png.jpg").write_bytes(save(CLEAN))
    assert_shows(tmp_path / "really-png.jpg", CLEAN)


@pytest.mark.parametrize("format", ["PPM", "ICO", "TGA", "PCX", "JPEG2000", "EPS", "PDF", "DDS"])
def test_decoders_that_are_not_listed_are_off(format):
    with pytest.raises(
        ImageError, match="not an image in any of JPEG, PNG, WEBP, AVIF, HEIF, TIFF, BMP, GIF"
    ):
        open_image(save(CLEAN, format))


@pytest.mark.parametrize(
    ("source", "cause"),
    [(b"", "empty"), (b"<html>", "not an image"), ("no/such.jpg", "No such file"), (7, "not int")],
)
def test_what_is_no_image_is_refused_by_cause(source, cause):
    with pytest.raises(ImageError, match=cause):
        open_image(source)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kept", [0.05, 0.5, 0.95])
def test_a_cut_off_file_is_refused_as_such(format, kept):
    data = save(np.random.default_rng(0).integers(0, 256, CLEAN.shape, np.uint8), format)
    with pytest.raises(ImageError, match=f"the {format} file is cut off"):
        pixels(data[: int(len(data) * kept)])


FILES = [save(CLEAN, format) for format in FORMATS]


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(FILES), st.dictionaries(st.integers(0, 199), st.integers(0, 255), max_size=4))
def test_a_damaged_file_decodes_or_raises_our_error(data, changes):
    damaged = bytes(changes.get(index, byte) for index, byte in enumerate(data))
    with suppress(ImageError):
        assert decode(open_image(damaged, max_pixels=100_000)).mode == "RGB"


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_a_bomb_is_refused_from_its_header(side, monkeypatch):
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    with pytest.raises(ImageTooLarge, match=f"{side}x{side} pixels, over the limit of 64,000,000"):
        open_image(png(side, side, 1, 0))


def animated_png(side):
    """Its first frame asks to be cleared afterwards."""
    frame = b"fcTL" + struct.pack(">5I2H2B", 0, side, side, 0, 0, 1, 1, 1, 0)
    return png(side, side, 8, 6, b"", b"acTL" + struct.pack(">II", 2, 0), frame)


def test_an_animated_bomb_is_refused_before_its_canvas_is_made(monkeypatch):
    monkeypatch.delattr(Image.core, "fill")
    with pytest.raises(ImageTooLarge, match="13000x13000"):
        open_image(animated_png(13_000))


@pytest.mark.parametrize("data", [animated_png(64), save(GREY, "GIF", disposal=2)], ids=["PNG", "GIF"])
def test_an_animation_holds_no_pixels_until_it_is_decoded(data):
    pixel_store = type(Image.new("L", (1, 1)).im)
    assert not any(isinstance(value, pixel_store) for value in vars(open_image(data)).values())


def test_a_tiny_file_of_many_pixels_is_not_read_in_tiny_pieces():
    data = save(Image.new("RGB", (500, 500)), "WEBP", lossless=True)
    assert open_image(data).decodermaxblock >= ImageFile.MAXBLOCK > len(data)


def test_an_endless_row_is_refused():
    with pytest.raises(ImageTooLarge, match="65,535 a side"):
        open_image(png(60_000_000, 1, 1, 0))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("pillows_limit", [None, 10, 10**9])
def test_our_limit_decides_whatever_pillows_is(format, pillows_limit, monkeypatch):
    data = save(CLEAN, format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillows_limit)
    for limit in (100, 64 * 48 - 1):
        with pytest.raises(ImageTooLarge):
            open_image(data, limit)
    assert decode(open_image(data, 64 * 48)).size == (64, 48)


def test_the_default_limit_leaves_pillows_own_in_force():
    before = Image.MAX_IMAGE_PIXELS
    open_image(save(CLEAN))
    assert before == Image.MAX_IMAGE_PIXELS
