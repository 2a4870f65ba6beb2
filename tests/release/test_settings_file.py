"""What each setting of a `.convserve.json` means, seen through a model whose scores are its own input."""

import json

import numpy as np
import pytest
from PIL import Image

import convserve
from tests.release.files import YOLO_HEAD, noise, save_constant, save_onnx

PHOTO = noise(47, 30)
PLAIN = {"mean": 0, "std": 1}
FILTERS = "nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"


def answer(folder, settings, shape=(3, 8, 8), operators=("Flatten",), outputs=192, **options):
    path = save_onnx(folder / "mirror.onnx", operators, shape, outputs, settings)
    (predictions,) = convserve.load(path, "cpu", **options).predict([PHOTO], top_k=999)
    return sorted(predictions, key=lambda prediction: prediction.index)


def pillow(width, height, left=0, top=0, filter="bilinear", image=PHOTO, side=8):
    resized = image.resize((width, height), Image.Resampling[filter.upper()])
    return np.atleast_3d(resized.crop((left, top, left + side, top + side))) / 255


def assert_scores(predictions, pixels, tolerance=1e-5):
    scores = [prediction.score for prediction in predictions]
    np.testing.assert_allclose(scores, pixels.transpose(2, 0, 1).ravel(), rtol=0, atol=tolerance)


DEFAULT = pillow(12, 8, 2)
MEAN, STD = [0.2, 0.4, 0.6], [0.5, 0.25, 2]
BORDER = np.pad(pillow(8, 5)[:5] - MEAN, [(1, 2), (0, 0), (0, 0)])
GREY = 114 / 255
MEANINGS = {
    "defaults": ({}, DEFAULT),
    "one mean and std": ({"mean": 0.5, "std": 0.25}, (DEFAULT - 0.5) / 0.25),
    "mean and std by channel": ({"mean": MEAN, "std": STD}, (DEFAULT - MEAN) / STD),
    "BGR": ({"channels": "BGR", "mean": MEAN, "std": STD}, (DEFAULT[..., ::-1] - MEAN) / STD),
    "shorter side": ({"resize": 11, "size": 8, "channels": "RGB"}, pillow(17, 11, 4, 2)),
    "both sides": ({"resize": [10, 14], "size": [8, 8]}, pillow(14, 10, 3, 1)),
    "center": ({"resize": [10, 10], "crop": "center"}, pillow(15, 10, 4, 1)),
    "squash": ({"crop": "squash", "resizer": "pillow"}, pillow(8, 8)),
    "border": ({"crop": "border", "mean": MEAN}, BORDER),
    "torchvision rounding": ({"resize": 10, "rounding": "torchvision"}, pillow(15, 10, 4, 1)),
    "paddle's longer side": ({"resize": 10, "rounding": "paddle"}, pillow(16, 10, 4, 1)),
    "paddle's offset": ({"resize": 11, "rounding": "paddle"}, pillow(17, 11, 4, 1)),
    "transformers' offset": ({"resize": 11, "rounding": "transformers"}, pillow(17, 11, 4, 1)),
    "letterbox": (
        {"crop": "letterbox"},
        np.pad(pillow(8, 5)[:5], [(1, 2), (0, 0), (0, 0)], constant_values=GREY),
    ),
    "top-left": (
        {"crop": "top-left"},
        np.pad(pillow(8, 5)[:5], [(0, 3), (0, 0), (0, 0)], constant_values=GREY),
    ),
    **{name: ({"interpolation": name}, pillow(12, 8, 2, filter=name)) for name in FILTERS},
}


@pytest.mark.parametrize(("settings", "pixels"), MEANINGS.values(), ids=MEANINGS)
def test_image_settings_keep_their_meanings(tmp_path, settings, pixels):
    assert_scores(answer(tmp_path, PLAIN | {"scores": "none"} | settings), pixels)


@pytest.mark.parametrize("settings", [{}, {"channels": "L"}])
def test_one_channel_is_grey(tmp_path, settings):
    predictions = answer(tmp_path, PLAIN | {"scores": "none"} | settings, (1, 8, 8), outputs=64)
    assert_scores(predictions, pillow(12, 8, 2, image=PHOTO.convert("L")))


def test_opencv_resizes_without_antialiasing(tmp_path):
    def taps(length):
        centres = (np.arange(8) + 0.5) * length / 8 - 0.5
        return np.maximum(1 - abs(centres[:, None] - np.arange(length)), 0)

    pixels = np.einsum("yh,hwc,xw->yxc", taps(30), np.asarray(PHOTO) / 255, taps(47))
    settings = PLAIN | {"scores": "none", "resizer": "opencv", "crop": "squash"}
    assert_scores(answer(tmp_path, settings), pixels, 1 / 255)  # OpenCV gives whole levels


def test_size_settles_open_sides_and_input_size_scales_the_resize(tmp_path):
    settings, shape = PLAIN | {"scores": "none", "size": 8, "resize": 10}, (3, "height", "width")
    assert_scores(answer(tmp_path, settings, shape, outputs="n"), pillow(15, 10, 4, 1))
    doubled = answer(tmp_path, settings, shape, outputs="n", input_size=(3, 16, 16))
    assert_scores(doubled, pillow(31, 20, 8, 2, side=16))


SOFTMAX, SIGMOID = np.exp(DEFAULT) / np.exp(DEFAULT).sum(), 1 / (1 + np.exp(-DEFAULT))


@pytest.mark.parametrize(
    ("settings", "ending", "scores"),
    [
        ({}, [], SOFTMAX),
        ({"scores": "softmax"}, [], SOFTMAX),
        ({"scores": "sigmoid"}, [], SIGMOID),
        ({}, ["Softmax"], SOFTMAX),
        ({"scores": "sigmoid"}, ["Sigmoid"], SIGMOID),
    ],
)
def test_scores_are_made_once(tmp_path, settings, ending, scores):
    assert_scores(answer(tmp_path, PLAIN | settings, operators=["Flatten", *ending]), scores, 1e-6)


def test_a_single_logit_gets_a_sigmoid(tmp_path):
    (only,) = answer(tmp_path, PLAIN, (1, 8, 8), ["GlobalAveragePool", "Flatten"], 1)
    assert only.score == pytest.approx(1 / (1 + np.exp(-pillow(12, 8, 2, image=PHOTO.convert("L")).mean())))


@pytest.mark.parametrize(
    ("settings", "labels"),
    [({}, "012"), ({"labels": ["a", "b", "c"]}, "abc"), ({"labels": {"2": "c", "0": "a", "1": "b"}}, "abc")],
)
def test_labels_are_a_list_or_by_index(tmp_path, settings, labels):
    predictions = answer(tmp_path, PLAIN | settings, operators=["GlobalAveragePool", "Flatten"], outputs=3)
    assert [prediction.label for prediction in predictions] == list(labels)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("names.txt", "a\nb\nc\n"),
        ("names.json", json.dumps({"b": 1, "a": 0, "c": 2})),
        (
            "names.json",
            json.dumps({str(index): [f"n0000000{index}", name] for index, name in enumerate("abc")}),
        ),
    ],
)
def test_labels_may_be_in_a_file_beside_the_model(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    predictions = answer(
        tmp_path, PLAIN | {"labels": name}, operators=["GlobalAveragePool", "Flatten"], outputs=3
    )
    assert [prediction.label for prediction in predictions] == list("abc")


def test_each_photo_goes_to_the_nearest_of_several_sizes(tmp_path):
    settings = PLAIN | {"task": "embedding", "output": "y", "sizes": [[4, 8], [8, 4]], "crop": "squash"}
    model = convserve.load(save_onnx(tmp_path / "m.onnx", ["Flatten"], (3, "h", "w"), "n", settings), "cpu")
    for photo, size in (noise(47, 30), (8, 4)), (noise(30, 47), (4, 8)):
        pixels = np.asarray(photo.resize(size, Image.Resampling.BILINEAR)) / 255
        np.testing.assert_allclose(model.embed([photo])[0], pixels.transpose(2, 0, 1).ravel(), atol=1e-5)


def test_bit_depth_says_which_value_is_white(tmp_path):
    Image.fromarray(np.full((2, 2), 2048, np.uint16)).save(tmp_path / "sensor.png")
    settings = PLAIN | {"task": "embedding", "bit_depth": 12}
    model = convserve.load(save_onnx(tmp_path / "m.onnx", ["Flatten"], (1, 2, 2), 4, settings), "cpu")
    np.testing.assert_allclose(model.embed([tmp_path / "sensor.png"]), 0.5, atol=1 / 255)


@pytest.mark.parametrize(
    ("settings", "count"), [({}, 2), ({"threshold": 0.5}, 1), ({"iou": 0.95}, 3), ({"max_detections": 1}, 1)]
)
def test_a_detectors_settings_are_the_defaults_of_its_requests(tmp_path, settings, count):
    path = save_constant(
        tmp_path / "boxes.onnx", YOLO_HEAD, {"task": "detection", "layout": "yolov8"} | settings
    )
    assert len(convserve.load(path, "cpu").predict([PHOTO])[0]) == count
