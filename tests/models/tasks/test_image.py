"""Images at the photo's size, from networks whose output is plain to see."""

import io
import json

import numpy as np
import onnx
import pytest
from PIL import Image

import convserve
from convserve.models.images.interpolation import interpolate
from tests.models.accuracy import loaded
from tests.models.onnx.files import model as onnx_model
from tests.models.runners import runner_of
from tests.models.tasks.tiny import SIDE, painted, save, turned

SETTINGS = {"task": "image", "mean": 0, "std": 1, "interpolation": "nearest"}
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
CONSTANTS = {"zero": [0], "one": [1], "ten": 10.0, "three": 3.0, "twice": np.float32([1, 1, 2, 2])}
SAME = "y = Max(x, x)"
RED = "red = Slice(x, zero, one, one)"
DEPTH = f"{RED} far = Mul(red, ten) y = Add(far, three)"
ENLARGED = 'y = Resize<mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, , twice)'


def imager(folder, body, outputs="y", metadata=None, **settings):
    return convserve.load(save(folder, body, SETTINGS | settings, metadata, outputs, **CONSTANTS), "cpu")


def noise(size=(SIDE, SIDE)):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8))


@pytest.mark.parametrize(
    ("body", "settings"),
    [
        (SAME, {}),
        (SAME, {"std": 1 / 255}),
        (SAME, {"mean": 0.5, "std": 0.5, "channels": "BGR"}),
        (SAME, IMAGENET | {"output_range": "input"}),
        ("y = Mul(x, ten)", {"output_range": [0, 10]}),
        ("y = Transpose<perm=[0,2,3,1]>(x)", {}),
    ],
)
def test_colours_come_back_from_the_scale_of_the_output(tmp_path, body, settings):
    (result,) = imager(tmp_path, body, **settings).predict([turned(noise())])
    np.testing.assert_array_equal(result.pixels, noise())
    assert (result.range, result.warnings) == (None, None)


def test_colours_that_may_be_normalised_need_their_range(tmp_path):
    with pytest.raises(convserve.InputError, match="output_range"):
        imager(tmp_path, SAME, **IMAGENET).predict([noise()])


def test_an_output_far_beyond_its_range_is_reported(tmp_path):
    (result,) = imager(tmp_path, "y = Mul(x, ten)").predict([noise()])
    assert "output_range" in result.warnings[0]


def test_a_final_tanh_runs_from_black_to_white(tmp_path):
    (result,) = imager(tmp_path, "y = Tanh(x)").predict([noise()])
    np.testing.assert_allclose(result.values, (np.tanh(np.asarray(noise()) / 255) + 1) / 2, atol=0.501 / 255)


@pytest.mark.parametrize("crop", ["letterbox", "top-left"])
def test_an_enlarged_photo_has_the_models_scale_and_no_padding(tmp_path, crop):
    photo = noise((SIDE, 10))
    (result,) = imager(tmp_path, ENLARGED, crop=crop).predict([photo])
    np.testing.assert_array_equal(result.pixels, np.asarray(photo).repeat(2, 0).repeat(2, 1))
    assert result.size == photo.size


@pytest.mark.parametrize(
    "ending", ["y = Max(z, z)", "y = Squeeze(z, one)", "y = Transpose<perm=[0,2,3,1]>(z)"]
)
def test_a_depth_map_keeps_its_units(tmp_path, ending):
    (result,) = imager(tmp_path, f"{DEPTH.replace('y =', 'z =')} {ending}").predict([noise()])
    expected = np.asarray(noise())[..., 0] / 25.5 + 3
    np.testing.assert_allclose(result.values, expected, atol=1e-4)
    assert result.range == pytest.approx((expected.min(), expected.max()))
    assert Image.open(io.BytesIO(result.to_png())).mode == "I;16"
    np.testing.assert_array_equal(result.compressed().pixels, result.pixels, strict=True)
    assert result.compressed().to_json() == result.to_json()
    assert result.to_json().keys() == {"size", "range", "image"}


def test_a_network_of_open_size_enlarges_the_photos_own_pixels(tmp_path):
    onnx.save(onnx_model(ENLARGED, "float[N,3,H,W] x", "y", **CONSTANTS), tmp_path / "model.onnx")
    (tmp_path / "model.convserve.json").write_text(json.dumps(SETTINGS))
    photos = [noise((45, 70)), noise((7, 3))]
    for photo, result in zip(photos, convserve.load(tmp_path, "cpu").predict(photos), strict=True):
        np.testing.assert_array_equal(result.pixels, np.asarray(photo).repeat(2, 0).repeat(2, 1))


def test_a_photo_whose_image_would_be_too_large_is_refused(tmp_path):
    with pytest.raises(convserve.InputError, match="16,000,000"):
        imager(tmp_path, ENLARGED).predict([Image.new("1", (4001, 4000))])


def test_a_flat_depth_map_keeps_its_value(tmp_path):
    (result,) = imager(tmp_path, DEPTH).predict([painted((50, 20))])
    np.testing.assert_allclose(result.values, np.full((20, 50), 3), rtol=1e-6)


@pytest.mark.parametrize(
    ("ending", "scores"), [("Sigmoid", None), ("Sigmoid", "sigmoid"), ("Relu", "sigmoid")]
)
def test_a_matte_is_not_stretched(tmp_path, ending, scores):
    (result,) = imager(tmp_path, f"{RED} y = {ending}(red)", scores=scores).predict([noise()])
    assert result.range == (0, 1)
    np.testing.assert_allclose(result.values, 1 / (1 + np.exp(np.asarray(noise())[..., 0] / -255)), atol=1e-5)


def test_what_a_crop_leaves_out_is_black_and_said(tmp_path):
    (result,) = imager(tmp_path, SAME, crop="center").predict([painted((64, 32), green=(0, 0, 64, 32))])
    assert result.pixels[..., 1].tolist() == [[0] * 16 + [255] * 32 + [0] * 16] * 32
    assert "covers only [16, 0, 48, 32]" in result.warnings[0]


def test_an_output_named_as_a_depth_map_needs_no_task(tmp_path):
    body = f"{RED} predicted_depth = Squeeze(red, one)"
    assert runner_of(imager(tmp_path, body, "predicted_depth", task=None)).task.name == "image"


@pytest.mark.parametrize("body", [DEPTH, f"{RED} y = Squeeze(red, one)"])
def test_an_unnamed_map_is_refused_with_both_tasks_that_it_may_have(tmp_path, body):
    with pytest.raises(convserve.InputError, match=r'"task": "segmentation".*"task": "image"'):
        imager(tmp_path, body, task=None).predict([noise()])


def test_two_channels_are_no_image(tmp_path):
    with pytest.raises(convserve.InputError, match="one or three channels"):
        imager(tmp_path, f"{RED} y = Concat<axis=1>(red, red)").predict([noise()])


@pytest.mark.parametrize("body", [DEPTH, ENLARGED])
def test_the_kernels_give_the_cpus_image_within_a_grey_level(tmp_path, body, gpu):
    path, photo = save(tmp_path, body, SETTINGS, **CONSTANTS), noise((45, 70))
    with loaded(path, "cuda") as on_gpu:
        (actual,), (expected,) = on_gpu.predict([photo]), convserve.load(path, "cpu").predict([photo])
    np.testing.assert_allclose(actual.values, expected.values, atol=1.001 * np.ptp(expected.values) / 255)


@pytest.mark.oracle
@pytest.mark.parametrize("method", ["bilinear", "bicubic", "align_corners"])
@pytest.mark.parametrize("size", [(97, 130), (9, 5), (20, 77), (1, 1)])
def test_interpolation_is_torchs(method, size):
    import torch

    values = np.random.default_rng(0).random((20, 31, 3), np.float32)
    mode = "bicubic" if method == "bicubic" else "bilinear"
    expected = torch.nn.functional.interpolate(
        torch.tensor(values).permute(2, 0, 1)[None], size, mode=mode, align_corners=method == "align_corners"
    )
    np.testing.assert_allclose(interpolate(values, size, method), expected[0].permute(1, 2, 0), atol=1e-5)
