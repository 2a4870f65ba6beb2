"""A crop gives the bytes of one plain Pillow resize, however it gets there."""

import numpy as np
import pytest
from PIL import Image

from convserve.engine.pictures import Crop, Picture


@pytest.mark.parametrize("kind", ["NEAREST", "BOX", "BILINEAR", "HAMMING", "BICUBIC", "LANCZOS"])
def test_any_size_and_crop(kind):
    random, kind, in_two_passes = np.random.default_rng(0), Image.Resampling[kind], 0
    for _ in range(300):
        size, resized = np.exp(random.uniform(0, 5.5, (2, 2))).astype(int).tolist()
        (top, bottom), (left, right) = (
            sorted(random.choice(side + 2, 2, False).tolist()) for side in resized
        )
        image = Image.fromarray(random.integers(0, 256, (*size, 3), np.uint8))
        crop = Crop(tuple(resized), (top, left), (bottom - top, right - left), kind)
        expected = image.resize(resized[::-1], kind).crop((left, top, right, bottom))
        np.testing.assert_array_equal(crop.apply(image), expected, strict=True)
        in_two_passes += crop.is_two_passes(*size)
    assert 50 < in_two_passes < 250


@pytest.mark.parametrize("channels", [1, 3])
def test_a_picture_crosses_a_buffer_whole(channels):
    pixels = np.random.default_rng(0).integers(0, 256, (9, 14, channels), np.uint8)[:, ::-1]
    picture = Picture(pixels, Crop((6, 8), (1, -1), (4, 10)))
    flat = b"".join(picture.parts())
    again = Picture.from_buffer(memoryview(b"before" + flat + b"after")[6:])
    assert (again.header, again.nbytes, again.input_size) == (picture.header, len(flat), (4, 10))
    assert b"".join(again.parts()) == flat
    np.testing.assert_array_equal(again.pixels, pixels, strict=True)
