import json
from functools import partial

import numpy as np
import pytest
import yaml
from PIL import Image

import convserve
from convserve import InputError, ModelError
from convserve.models.formats.readers import read_checkpoint
from tests.models.fuzzing import damage_bytes, damage_tree, refusals
from tests.models.onnx.files import save
from tests.models.runners import runner_of

MEANS = "m = ReduceMean<axes=[2,3], keepdims=0>(x)"
PLAIN = {"mean": 0, "std": 1}
ORANGE = Image.new("RGB", (40, 30), (255, 102, 0))


def classifier(folder, settings=None, last="Identity", inputs="float[N,3,8,8] x"):
    """Its logits are the means of its input's channels."""
    path = save(folder, f"{MEANS} y = {last}(m)", inputs)
    if settings is not None:
        path.with_suffix(".convserve.json").write_text(json.dumps(settings))
    return path


def scores(path):
    (predictions,) = convserve.load(path, "cpu").predict([ORANGE])
    return {prediction.label: prediction.score for prediction in predictions}


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum()


def test_without_one_tensors_work_and_images_do_not(tmp_path):
    model = convserve.load(classifier(tmp_path), "cpu")
    assert model.run({"x": np.ones((2, 3, 8, 8))})["y"].tolist() == [[1, 1, 1]] * 2
    with pytest.raises(InputError, match=r'put it in model.convserve.json beside .* "mean" and "std"'):
        model.predict([ORANGE])


def test_a_model_that_no_image_would_suit_is_not_asked_for_settings(tmp_path):
    model = convserve.load(classifier(tmp_path, inputs="float[N,8,8,5] x"), "cpu")
    with pytest.raises(InputError, match=r"it takes \[8, 8, 5\], not one image of 1 or 3 channels"):
        runner_of(model).require_preprocessing()


def test_it_gives_the_channel_order_statistics_and_labels(tmp_path):
    settings = {"channels": "BGR", "mean": [0.5, 0, 0.5], "std": [1, 0.4, 0.25], "labels": ["b", "g", "r"]}
    expected = dict(zip("bgr", softmax([-0.5, 1, 2]), strict=True))
    assert scores(classifier(tmp_path, settings)) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("last", "stated", "function"),
    [
        ("Identity", None, softmax),
        ("Softmax", None, softmax),
        ("Softmax", "softmax", softmax),
        ("LogSoftmax", None, softmax),
        ("Identity", "sigmoid", lambda x: 1 / (1 + np.exp(-x))),
        ("Sigmoid", None, lambda x: 1 / (1 + np.exp(-x))),
        ("Sigmoid", "sigmoid", lambda x: 1 / (1 + np.exp(-x))),
        ("Identity", "none", lambda x: x),
    ],
)
def test_scores_are_made_once(tmp_path, last, stated, function):
    expected = dict(zip("012", function(np.array([1, 0.4, 0])), strict=True))
    assert scores(classifier(tmp_path, {**PLAIN, "scores": stated}, last)) == pytest.approx(
        expected, abs=1e-6
    )


def test_a_probability_picked_from_a_softmax_is_scored_as_it_is(tmp_path):
    path = save(tmp_path, f"{MEANS} p = Softmax(m) y = Gather<axis=1>(p, i)", "float[N,3,8,8] x", i=[1])
    path.with_suffix(".convserve.json").write_text(json.dumps(PLAIN))
    assert scores(path) == pytest.approx({"0": softmax([1, 0.4, 0])[1]}, abs=1e-6)


def test_a_grey_model_with_one_logit_needs_neither_said(tmp_path):
    checkpoint = read_checkpoint(classifier(tmp_path, PLAIN, inputs="float[N,1,8,8] x"))
    assert (checkpoint.preprocessing.channels, checkpoint.scores) == ("L", "sigmoid")


@pytest.mark.parametrize(
    ("settings", "resized", "corner"),
    [
        ({}, (8, 12), (0, 2)),
        ({"resize": 11}, (11, 17), (2, 4)),
        ({"resize": 11.0, "size": [8.0, 8.0]}, (11, 17), (2, 4)),
        ({"resize": 11, "rounding": "paddle"}, (11, 18), (1, 5)),
        ({"resize": [10, 12]}, (10, 12), (1, 2)),
        ({"crop": "squash"}, (8, 8), (0, 0)),
        ({"crop": "border"}, (5, 8), (-1, 0)),
    ],
)
def test_the_geometry_of_a_50_by_80_image(tmp_path, settings, resized, corner):
    crop = read_checkpoint(classifier(tmp_path, PLAIN | settings)).preprocessing.crop(50, 80)
    assert (crop.resized, crop.corner, crop.size) == (resized, corner, (8, 8))


def test_its_size_settles_open_sizes_and_the_input_size_overrides_it(tmp_path):
    path = classifier(tmp_path, {**PLAIN, "size": 224, "resize": 256}, inputs="float[N,3,H,W] x")
    assert read_checkpoint(path).graph.inputs[0].shape == (1, 3, 224, 224)
    larger = read_checkpoint(path, (3, 448, 448)).preprocessing
    assert (larger.size, larger.resize) == ((448, 448), (512, 512))


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"maen": 0}, "model.convserve.json has no setting 'maen'"),
        ({"resize": 8}, "gives no mean"),
        ({"mean": [123.7, 116.3, 103.5], "std": 58}, r"mean \[123.7.* divide by 255"),
        ({"mean": 0, "std": 255}, r"std \[255.* divide by 255"),
        ({**PLAIN, "resize": 9.5}, "9.5, not a positive integer"),
        ({"labels": {"0": {"id": "n01514859"}}}, "names for the model's 3 classes"),
        ({"labels": ["hen", None, "wren"]}, "names for the model's 3 classes"),
        ({"mean": [0, 0], "std": 1}, "one value for each channel"),
        ({"mean": 0, "std": 0}, "not positive"),
        ({**PLAIN, "size": 9}, r"size in model.convserve.json is 9, not the model's \[8, 8\]"),
        ({**PLAIN, "channels": "L"}, "describes L images"),
        ({**PLAIN, "resizer": "opencv", "interpolation": "box"}, "OpenCV has no box"),
        ({"labels": ["one"]}, "names for the model's 3 classes"),
        ({"scores": "sigmoid"}, "not softmax, in which the model itself ends"),
        ([], "does not hold a JSON object"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(tmp_path, settings, complaint):
    with pytest.raises(ModelError, match=complaint):
        read_checkpoint(classifier(tmp_path, settings, "Softmax"))


def test_the_settings_are_not_taken_for_a_model(tmp_path):
    with pytest.raises(ModelError, match="name the model beside it"):
        read_checkpoint(classifier(tmp_path, PLAIN).with_suffix(".convserve.json"))


INFERENCE_YML = """\
Global:
  model_name: PP-LCNet_x1_0
PreProcess:
  transform_ops:
  - ResizeImage:
      resize_short: 11
  - CropImage:
      size: 8
  - NormalizeImage:
      channel_num: 3
      mean: [0.485, 0.456, 0.406]
      order: ''
      scale: 0.00392156862745098
      std: [0.229, 0.224, 0.225]
  - ToCHWImage: null
PostProcess:
  Topk:
    topk: 1
    label_list: [0, '90', 猫]
"""


def paddle_export(folder, text=INFERENCE_YML):
    (folder / "inference.yml").write_text(text, "utf-8")
    return classifier(folder, inputs="float[N,3,H,W] x").rename(folder / "inference.onnx")


def test_inference_yml_gives_paddleclas_preprocessing_and_labels(tmp_path):
    checkpoint = read_checkpoint(paddle_export(tmp_path))
    preprocessing = checkpoint.preprocessing
    assert checkpoint.labels == ("0", "90", "猫")
    assert (preprocessing.resizer, preprocessing.interpolation) == ("opencv", "bilinear")
    assert (*preprocessing.mean, *preprocessing.std) == pytest.approx(
        (0.485, 0.456, 0.406, 0.229, 0.224, 0.225)
    )
    crop = preprocessing.crop(50, 80)
    assert (crop.resized, crop.corner, crop.size) == ((11, 18), (1, 5), (8, 8))


def test_inference_yml_lists_the_width_first_and_may_choose_pillow_bgr_and_a_scale(tmp_path):
    text = """PreProcess: {transform_ops: [DecodeImage: {to_rgb: false},
        ResizeImage: {size: [16, 8], backend: pil, interpolation: bicubic},
        NormalizeImage: {scale: 1./127.5, mean: [1, 1, 1], std: [1, 1, 1]}]}"""
    found = read_checkpoint(paddle_export(tmp_path, text)).preprocessing
    assert (found.size, found.fit, found.channels) == ((8, 16), "squash", "BGR")
    assert (found.resizer, found.interpolation) == ("pillow", "bicubic")
    assert found.mean + found.std == pytest.approx([0.5] * 6)


def test_labels_in_inference_yml_are_taken_as_written(tmp_path):
    path = paddle_export(tmp_path, INFERENCE_YML.replace("[0, '90', 猫]", "[010, no, 1.10]"))
    assert read_checkpoint(path).labels == ("010", "no", "1.10")


def test_our_own_file_wins_over_inference_yml(tmp_path):
    path = paddle_export(tmp_path)
    path.with_suffix(".convserve.json").write_text(json.dumps({"labels": list("abc")}))
    checkpoint = read_checkpoint(path)
    assert (checkpoint.labels, checkpoint.preprocessing.resize) == (("a", "b", "c"), (11, 11))


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("CropImage", "DetResizeForTest", "the step DetResizeForTest"),
        ("resize_short: 11", "{resize_short: 11, interpolation: area}", "area interpolation"),
        ("resize_short: 11", "{resize_short: 11, keep_ratio: true}", "keep_ratio in ResizeImage"),
        ("- ResizeImage:", "- DecodeImage: {to_RGB: false}\n  - ResizeImage:", "to_RGB in DecodeImage"),
    ],
)
def test_a_step_that_we_cannot_reproduce_leaves_the_model_to_tensors(tmp_path, caplog, old, new, named):
    assert (
        read_checkpoint(paddle_export(tmp_path, INFERENCE_YML.replace(old, new)), (3, 8, 8)).preprocessing
        is None
    )
    assert named in caplog.text


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("topk: 1", "topk: [", "inference.yml is not YAML"),
        ("topk: 1", "topk: !!python/name:os.getcwd ''", "inference.yml is not YAML"),
        ("0.00392156862745098", "print(1)", "scale in NormalizeImage of inference.yml"),
        ("[0, '90', 猫]", "[a]", "labels in inference.yml"),
        ("[0, '90', 猫]", "[a, [b], c]", "label_list in Topk .* a list of names"),
    ],
)
def test_a_damaged_inference_yml_is_refused(tmp_path, old, new, complaint):
    with pytest.raises(ModelError, match=complaint):
        read_checkpoint(paddle_export(tmp_path, INFERENCE_YML.replace(old, new)))


def test_damaged_settings_load_or_are_refused(tmp_path):
    path, file, document = paddle_export(tmp_path), tmp_path / "inference.yml", yaml.safe_load(INFERENCE_YML)
    assert refusals(path, file, partial(damage_bytes, INFERENCE_YML.encode()))
    assert refusals(path, file, lambda rng: yaml.safe_dump(damage_tree(document, rng)).encode())
    file.unlink()
    settings = {
        "size": [8, 8],
        "resize": 9,
        "crop": "border",
        "mean": [0, 0, 0],
        "std": 1,
        "labels": {"0": "a"},
    }
    file = path.with_suffix(".convserve.json")
    assert refusals(path, file, lambda rng: json.dumps(damage_tree(settings, rng)).encode())
