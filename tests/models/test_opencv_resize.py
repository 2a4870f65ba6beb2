import json

import numpy as np
import pytest
from PIL import Image

import convserve
from convserve.engine.pictures import Crop
from convserve.engine.resizing.host import resize
from convserve.models.images.preprocessing import Preprocessing
from tests.models.onnx.files import save


def noise(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("filter", "flag", "levels"),
    [
        ("nearest", "NEAREST", 0),
        ("bilinear", "LINEAR", 0),
        ("bicubic", "CUBIC", 1),
        ("lanczos", "LANCZOS4", 1),
    ],
)
def test_it_gives_opencvs_pixels(filter, flag, levels):
    cv2 = pytest.importorskip("cv2")
    drawn = np.random.default_rng(0).integers(1, 300, (40, 4)).tolist()
    for index, (height, width, *size) in enumerate([(64, 48, 32, 24), (9, 7, 9, 7), (1, 1, 5, 4), *drawn]):
        pixels = noise(height, width, 3) if index % 4 else noise(height, width)
        expected = cv2.resize(pixels, size[::-1], interpolation=getattr(cv2, f"INTER_{flag}"))
        crop = Crop(tuple(size), (0, 0), tuple(size), Image.Resampling[filter.upper()], resizer="opencv")
        actual = crop.apply(Image.fromarray(pixels))
        assert np.abs(np.asarray(actual, int) - expected).max() <= levels


@pytest.mark.oracle
@pytest.mark.parametrize("fit", ["letterbox", "top-left"])
def test_a_letterbox_is_opencvs_resize_on_grey(fit):
    """Halving, for which OpenCV has a shortcut, enlarging, where its edges differ, and sides that round at a half."""
    cv2 = pytest.importorskip("cv2")
    preprocessing = Preprocessing((96, 128), (96, 128), fit, "bilinear", (0,) * 3, (1,) * 3, resizer="opencv")
    chosen = [
        (192, 256),
        (100, 256),
        (192, 50),
        (101, 256),
        (96, 128),
        (48, 64),
        (1, 1),
        (2, 3),
        (3000, 4000),
    ]
    for height, width in (
        chosen + np.exp(np.random.default_rng(0).uniform(2, 6.5, (300, 2))).astype(int).tolist()
    ):
        pixels, gain = noise(height, width, 3), min(96 / height, 128 / width)
        rows, columns = ((round if fit == "letterbox" else int)(side * gain) for side in (height, width))
        top, left = ((96 - rows) // 2, (128 - columns) // 2) if fit == "letterbox" else (0, 0)
        border = top, 96 - rows - top, left, 128 - columns - left
        expected = cv2.copyMakeBorder(
            cv2.resize(pixels, (columns, rows)), *border, cv2.BORDER_CONSTANT, value=(114,) * 3
        )
        crop = preprocessing.crop(height, width)
        np.testing.assert_array_equal(crop.apply(Image.fromarray(pixels)), expected)
        np.testing.assert_array_equal(resize(pixels, crop), expected)


def test_a_crop_is_part_of_the_whole_with_its_fill_around_it():
    image = Image.fromarray(noise(50, 70, 3))
    whole = np.asarray(Crop((20, 30), (0, 0), (20, 30), resizer="opencv").apply(image))
    expected = np.full((24, 10, 3), (1, 2, 3), np.uint8)
    expected[2:22] = whole[:, 5:15]
    np.testing.assert_array_equal(
        Crop((20, 30), (-2, 5), (24, 10), fill=(1, 2, 3), resizer="opencv").apply(image), expected
    )


def test_begin_leaves_a_backend_nothing_to_resize():
    preprocessing = Preprocessing((8, 6), (9, 9), "cover", "bilinear", (0,) * 3, (1,) * 3, resizer="opencv")
    image, crop = preprocessing.begin(Image.fromarray(noise(50, 70, 3)))
    np.testing.assert_array_equal(crop.apply(image), image, strict=True)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_backend_shrinks_without_antialiasing(tmp_path, request, device):
    """To a third, OpenCV takes every third pixel, where Pillow would average them all."""
    if device == "cuda":
        request.getfixturevalue("gpu")
    path = save(tmp_path, "y = ReduceMean<axes=[2,3], keepdims=0>(x)", "float[N,3,8,8] x")
    settings = {"mean": 0, "std": 1, "resizer": "opencv", "scores": "none"}
    path.with_suffix(".convserve.json").write_text(json.dumps(settings))
    pixels = np.zeros((24, 24, 3), np.uint8)
    pixels[1::3, 1::3, 2] = 255
    ((best,),) = convserve.load(path, device, tune=False, check=False).predict([Image.fromarray(pixels)], 1)
    assert (best.index, best.score) == (2, pytest.approx(1, abs=1e-3))
