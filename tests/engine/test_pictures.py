"""A crop gives the bytes of one plain Pillow resize, however it gets there."""

import numpy as np
import pytest
from PIL import Image

from convserve.engine.pictures import Crop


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
