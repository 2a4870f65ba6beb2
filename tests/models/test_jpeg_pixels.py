"""A JPEG that simplejpeg decodes has Pillow's pixels, and any other gets Pillow's answer or error."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from convserve.models.images.decoding import ImageError, decode, decode_pixels, open_image

pytest.importorskip("simplejpeg")


def jpeg(random, mode="RGB", orientation=1, format="JPEG", **options):
    image = Image.fromarray(random.integers(0, 256, (*random.integers(1, 70, 2), 3), np.uint8)).convert(mode)
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = orientation
    image.save(file, format, exif=exif, **options)
    return file.getvalue()


KINDS = [
    *({"subsampling": subsampling} for subsampling in (0, 1, 2)),
    {"mode": "L"},
    {"progressive": True},
    {"restart_marker_blocks": 2},
    {"keep_rgb": True},
    {"quality": 100, "optimize": True},
    {"format": "MPO", "save_all": True, "append_images": [Image.new("RGB", (9, 9))]},
]


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: next(iter(kind)))
def test_a_sound_file_is_pillows_pixels_without_pillows_decoder(kind):
    random = np.random.default_rng(0)
    for orientation in range(10):
        file = jpeg(random, orientation=orientation, **kind)
        image = open_image(file)
        np.testing.assert_array_equal(decode_pixels(image), decode(open_image(file)), strict=True)
        assert image.tile  # which Pillow empties as it decodes


def test_cmyk_and_a_callers_own_image_are_pillows():
    random = np.random.default_rng(0)
    file = jpeg(random, "CMYK")
    np.testing.assert_array_equal(decode_pixels(open_image(file)), decode(open_image(file)))
    drawn_on = Image.open(io.BytesIO(jpeg(random)))
    drawn_on.paste("red", (0, 0, *drawn_on.size))
    assert (decode_pixels(open_image(drawn_on)) == (255, 0, 0)).all()


@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, about damaged EXIF
def test_a_damaged_file_gets_pillows_answer_or_error():
    def outcome(decoder, file):
        try:
            pixels = np.asarray(decoder(open_image(file, 100_000)))
        except ImageError as error:
            return str(error)
        return pixels.shape, pixels.tobytes()

    random, count, refused = np.random.default_rng(0), 1500, 0
    for index in range(count):
        file = bytearray(jpeg(random, orientation=index % 8 + 1, **KINDS[index % len(KINDS)]))
        for place in random.integers(len(file), size=random.integers(1, 4)):
            file[place] = random.choice([0, 255, random.integers(256)])
        file = bytes(file if index % 10 else file[: -random.integers(1, 60)])
        expected = outcome(decode, file)
        assert outcome(decode_pixels, file) == expected, index
        refused += isinstance(expected, str)
    assert 0.1 < refused / count < 0.9
