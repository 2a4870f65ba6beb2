"""Masks at the photo's size, from networks that take each colour for a class."""

import numpy as np
import pytest

import convserve
from convserve.engine.selections import SPOILT
from convserve.models.tasks.segmentation import MASK, UNSEEN
from convserve.models.tasks.task import OutputError
from tests.models.tasks.tiny import painted, save, turned

SETTINGS = {"task": "segmentation", "mean": 0, "std": 1, "interpolation": "nearest"}
RED = "y = Slice(x, zero, one, one)", {"zero": [0], "one": [1]}


def segmenter(folder, body="y = Relu(x)", constants=None, **settings):
    return convserve.load(save(folder, body, SETTINGS | settings, **constants or {}), "cpu")


@pytest.mark.parametrize("store", [lambda image: image, turned], ids=["upright", "turned"])
@pytest.mark.parametrize("size", [(128, 64), (64, 128), (32, 32)])
@pytest.mark.parametrize("fit", [{}, {"crop": "letterbox"}, {"crop": "top-left"}], ids=str)
def test_a_mask_lies_on_the_upright_photo(tmp_path, fit, size, store):
    photo = painted(size, red=(0, 0, *size), green=(4, 8, 20, 12), blue=(16, 16, size[0], 32))
    (result,) = segmenter(tmp_path, labels=["r", "g", "b"], **fit).predict([store(photo)])
    expected = np.argmax(photo, 2)
    np.testing.assert_array_equal(result.pixels, expected)
    assert (result.size, result.warnings) == (size, None)
    assert [(each.label, each.fraction) for each in result.segments] == [
        ("rgb"[index], np.mean(expected == index)) for index in (0, 2, 1)
    ]


def test_what_a_crop_leaves_out_is_marked_and_said(tmp_path):
    (result,) = segmenter(tmp_path, crop="center").predict([painted((64, 32), green=(0, 0, 64, 32))])
    assert result.pixels.tolist() == [[UNSEEN] * 16 + [1] * 32 + [UNSEEN] * 16] * 32
    assert [(each.index, each.fraction) for each in result.segments] == [(1, 0.5)]
    assert "covers only [16, 0, 48, 32]" in result.warnings[0]


def test_a_settings_file_that_names_no_task_keeps_its_crop(tmp_path):
    model = segmenter(tmp_path, task=None, labels=["r", "g", "b"])
    assert (model.task.name, model.require_preprocessing().fit) == ("segmentation", "cover")


def test_a_coarse_output_is_scaled_up_before_its_classes_are_chosen(tmp_path):
    model = segmenter(tmp_path, "y = AveragePool<kernel_shape=[8,8], strides=[8,8]>(x)")
    (result,) = model.predict([painted((32, 32), red=(0, 0, 32, 32), blue=(0, 0, 14, 32))])
    assert result.pixels.tolist() == [[2] * 15 + [0] * 17] * 32  # blue falls from 3/4 at 12 to 0 at 20


@pytest.mark.parametrize("threshold", [None, 0, 0.3, 0.705, 1])
@pytest.mark.parametrize("scores", ["none", "sigmoid"])
def test_one_channel_is_cut_at_the_threshold(tmp_path, scores, threshold):
    photo = painted((32, 32))
    photo.putdata([(level % 256, 0, 0) for level in range(1024)])
    model = segmenter(tmp_path, *RED, scores=scores, labels=["ink"], mean=0.001)
    red = np.asarray(photo)[..., 0] / 255 - 0.001
    probability = 1 / (1 + np.exp(-red)) if scores == "sigmoid" else red
    (result,) = model.predict([photo], threshold=threshold)
    np.testing.assert_array_equal(result.pixels, probability > (0.5 if threshold is None else threshold))
    assert model.task.labels == ("background", "ink")


def test_several_channels_take_no_threshold(tmp_path):
    with pytest.raises(convserve.InputError, match="no threshold: each pixel gets the best of 3"):
        segmenter(tmp_path).predict([painted((8, 8))], threshold=0.5)


def test_a_pixel_that_is_not_finite_fails_its_photo_alone(tmp_path):
    model = segmenter(tmp_path)
    batch, options = [model.prepare(painted((8, 8)))] * 2, [model.task.options()] * 2
    outputs = model.compute([each.picture for each in batch], [MASK])
    assert list(outputs) == [MASK]
    outputs[MASK][1, 5] = SPOILT
    good, bad = model.task.finish(outputs, [each.geometry for each in batch], options, "fp16")
    assert not good.pixels.any()
    assert isinstance(bad, OutputError)
    assert "overflow" in str(bad)
