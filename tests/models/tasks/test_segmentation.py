"""Masks at the photo's size, from networks that take each colour for a class."""

import json
import tracemalloc

import numpy as np
import onnx
import pytest
from PIL import Image

import convserve
from convserve.engine.selections import INVALID_PIXEL
from convserve.models.tasks.segmentation import MASK, UNSEEN
from convserve.models.tasks.task import OutputError
from tests.models.accuracy import loaded
from tests.models.onnx.files import model as onnx_model
from tests.models.runners import runner_of
from tests.models.tasks.tiny import painted, planted, save, turned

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
    assert (runner_of(model).task.name, runner_of(model).require_preprocessing().fit) == (
        "segmentation",
        "cover",
    )


def test_a_coarse_output_is_scaled_up_before_its_classes_are_chosen(tmp_path):
    model = segmenter(
        tmp_path, "y = AveragePool<kernel_shape=[8,8], strides=[8,8]>(x)", mask_scaling="classes"
    )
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
    assert runner_of(model).task.labels == ("background", "ink")


def test_several_channels_take_no_threshold(tmp_path):
    with pytest.raises(convserve.InputError, match="no threshold: each pixel gets the best of 3"):
        segmenter(tmp_path).predict([painted((8, 8))], threshold=0.5)


def test_a_pixel_that_is_not_finite_fails_its_photo_alone(tmp_path):
    model = segmenter(tmp_path)
    batch, options = [runner_of(model).prepare(painted((8, 8)))] * 2, [runner_of(model).task.options()] * 2
    outputs = runner_of(model).compute([each.picture for each in batch], [MASK]).value
    assert list(outputs) == [MASK]
    outputs[MASK][1, 5] = INVALID_PIXEL
    good, bad = runner_of(model).task.postprocess(outputs, [each.geometry for each in batch], options, "fp16")
    assert not good.pixels.any()
    assert isinstance(bad, OutputError)
    assert "overflow" in str(bad)


LAST = "y = Transpose<perm=[0,2,3,1]>(x)"
STRIPES = painted((32, 32), red=(0, 0, 32, 32), green=(4, 8, 20, 12), blue=(16, 16, 32, 32))


@pytest.mark.parametrize("scaling", ["classes", "logits"])
@pytest.mark.parametrize(
    "body", [LAST, "t = Transpose<perm=[0,2,3,1]>(x) y = Softmax(t)"], ids=["turned", "softmax"]
)
def test_classes_may_be_the_last_axis(tmp_path, device, body, scaling):
    path = save(tmp_path, body, SETTINGS | {"classes_last": True, "mask_scaling": scaling})
    with loaded(path, device, max_batch_size=1) as model:
        (result,) = model.predict([STRIPES])
    np.testing.assert_array_equal(result.pixels, np.argmax(STRIPES, 2))
    assert runner_of(model).classes == 3


@pytest.mark.parametrize("scaling", ["classes", "logits"])
def test_one_channel_may_be_the_last_axis(tmp_path, scaling):
    body = "r = Slice(x, zero, one, one) y = Transpose<perm=[0,2,3,1]>(r)"
    model = segmenter(tmp_path, body, RED[1], classes_last=True, mask_scaling=scaling, scores="none")
    np.testing.assert_array_equal(model.predict([STRIPES])[0].pixels, np.argmax(STRIPES, 2) == 0)


def noise(classes, height, width):
    """Logits that fp16 holds exactly. Blocks of them favour one class, so that not every pixel is at an edge."""
    random = np.random.default_rng(0)
    logits = random.standard_normal((classes, height, width))
    logits[-1, : height // 2, : width // 3] += 9
    return logits.astype(np.float16).astype(np.float64)


def bilinear(logits, width, height):
    """Scaled in float64 by linear interpolation between the pixels' centres, one axis after the other."""
    for axis, size in (1, height), (2, width):
        known, wanted = ((np.arange(n) + 0.5) / n for n in (logits.shape[axis], size))
        matrix = np.array([np.interp(wanted, known, pixel) for pixel in np.eye(len(known))])
        logits = np.moveaxis(np.tensordot(logits, matrix, (axis, 0)), -1, axis)
    return logits


def assert_best_classes(mask, logits):
    """Each pixel has the best class, or one that ties with it to within fp32's rounding."""
    assert mask.shape == logits.shape[1:]
    np.testing.assert_allclose(np.take_along_axis(logits, mask[None], 0)[0], logits.max(0), 0, 1e-5)


def planted_logits(folder, logits, **settings):
    body = "g = GlobalAveragePool(x) m = ReduceMean<axes=[1]>(g) none = Mul(m, zero) y = Add(none, values)"
    return save(
        folder,
        body,
        SETTINGS | {"mask_scaling": "logits", "classes_last": False} | settings,
        zero=0.0,
        values=np.float32([logits]),
    )


SIZES = [(211, 97), (14, 9), (5, 4), (3, 700), (1, 1)]


@pytest.mark.parametrize("classes_last", [False, True])
def test_logits_are_scaled_to_the_photo_before_the_class_is_chosen(tmp_path, device, classes_last):
    logits = noise(21, 9, 14)
    path = planted_logits(
        tmp_path, logits.transpose(1, 2, 0) if classes_last else logits, classes_last=classes_last
    )
    with loaded(path, device, check=False) as model:
        results = model.predict(map(painted, SIZES))
    for result, size in zip(results, SIZES, strict=True):
        assert_best_classes(result.pixels, bilinear(logits, *size))


@pytest.mark.parametrize("shape", [(1, 1), (1, 6), (2, 2), (40, 50)], ids=str)
def test_logits_of_any_size_are_scaled(tmp_path, shape):
    logits = noise(5, *shape)
    (result,) = convserve.load(planted_logits(tmp_path, logits), "cpu").predict([painted((300, 200))])
    assert_best_classes(result.pixels, bilinear(logits, 300, 200))


@pytest.mark.parametrize("scores", ["none", "sigmoid"])
def test_one_channel_is_scaled_to_the_photo_before_it_is_cut(tmp_path, device, scores):
    logits = noise(2, 9, 14)[:1]
    scaled = bilinear(logits, 211, 97)[0]
    probability = 1 / (1 + np.exp(-scaled)) if scores == "sigmoid" else scaled
    with loaded(planted_logits(tmp_path, logits, scores=scores), device, max_batch_size=1) as model:
        for threshold in 0, 0.3021, 0.5, 1:
            (result,) = model.predict([painted((211, 97))], threshold=threshold)
            np.testing.assert_array_equal(result.pixels, probability > threshold)


def test_logits_are_scaled_to_the_part_of_the_photo_that_a_crop_covers(tmp_path):
    logits = noise(5, 8, 8)
    model = convserve.load(planted_logits(tmp_path, logits, crop="center"), "cpu")
    (result,) = model.predict([painted((200, 100))])
    assert_best_classes(result.pixels[:, 50:150], bilinear(logits, 100, 100))
    assert (np.delete(result.pixels, range(50, 150), 1) == UNSEEN).all()


@pytest.mark.parametrize(("crop", "rows"), [("letterbox", slice(2, 6)), ("top-left", slice(0, 4))])
def test_the_logits_of_a_border_are_left_out(tmp_path, crop, rows):
    logits = noise(5, 8, 8)
    (result,) = convserve.load(planted_logits(tmp_path, logits, crop=crop), "cpu").predict(
        [painted((200, 100))]
    )
    assert_best_classes(result.pixels, bilinear(logits[:, rows], 200, 100))


def test_each_photo_of_a_batch_gets_its_own_edges_and_fails_alone(tmp_path, device):
    body = "p = AveragePool<kernel_shape=[4,4], strides=[4,4]>(x) y = Log(p)"
    random = np.random.default_rng(0)
    blocks = random.choice([17, 51, 255], (3, 8, 8, 3)).astype(np.uint8)
    blocks[1, 3, 3] = 0  # whose logarithm is not finite
    photos = [Image.fromarray(each).resize((96, 64), Image.Resampling.NEAREST) for each in blocks]
    where = device.replace("cuda", "cuda in fp32")
    with loaded(save(tmp_path, body, SETTINGS | {"mask_scaling": "logits"}), where, check=False) as model:
        results = list(runner_of(model).predict_each(photos, runner_of(model).task.options()))
    assert isinstance(results[1], OutputError)
    for result, each in zip(results[::2], blocks[::2], strict=True):
        assert_best_classes(result.pixels, bilinear(np.log(each / 255).transpose(2, 0, 1), 96, 64))


def test_150_classes_on_a_large_photo_take_a_few_bytes_a_pixel(tmp_path):
    logits = bilinear(noise(150, 4, 4), 32, 32)
    model = convserve.load(planted_logits(tmp_path, logits), "cpu")
    batch, options = [runner_of(model).prepare(painted((2000, 1500)))], [runner_of(model).task.options()]
    tracemalloc.start()
    try:
        (result,) = runner_of(model).predict_batch(batch, options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(result.segments) > 8
    assert peak < 4 * 2000 * 1500  # all the scaled logits would take 600 bytes a pixel


def test_a_mask_that_is_fetched_alone_outlasts_the_next_batch(tmp_path, gpu):
    path = save(tmp_path, "y = Relu(x)", SETTINGS | {"mask_scaling": "logits"})
    with loaded(path, "cuda", check=False, max_batch_size=1) as model:
        first, _ = (
            runner_of(model).compute([runner_of(model).prepare(x).picture], [MASK]).value
            for x in (STRIPES, painted((32, 32)))
        )
        np.testing.assert_array_equal(first[MASK].reshape(32, 32), np.argmax(STRIPES, 2))


def test_logits_are_scaled_at_each_of_several_input_sizes(tmp_path):
    network = onnx_model("y = AveragePool<kernel_shape=[4,4], strides=[4,4]>(x)", "float[1,3,H,W] x", "y")
    onnx.save(network, tmp_path / "model.onnx")
    (tmp_path / "model.convserve.json").write_text(json.dumps(SETTINGS | {"sizes": [[16, 32], [32, 16]]}))
    model = convserve.load(tmp_path / "model.onnx", "cpu")
    for shape in (4, 8, 3), (8, 4, 3):
        blocks = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        size = 20 * shape[1], 20 * shape[0]
        (result,) = model.predict([Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)])
        assert_best_classes(result.pixels, bilinear(blocks.transpose(2, 0, 1) / 255, *size))


@pytest.mark.parametrize("shape", [(1024, 3), (32, 32, 300)], ids=["a row a pixel", "too many classes"])
def test_a_segmenters_output_that_is_no_mask_refuses_photos_and_still_gives_tensors(tmp_path, shape):
    path = planted(tmp_path, {"task": "segmentation", "mean": 0, "std": 1}, y=np.ones(shape))
    model = convserve.load(path, "cpu")
    with pytest.raises(convserve.InputError, match=r'up to 255 classes.* add another "task"'):
        model.predict([painted((32, 32))])
    np.testing.assert_array_equal(model.run({"x": np.zeros((1, 3, 32, 32))})["y"][0], np.ones(shape))
    assert runner_of(model).checkpoint.preprocessing.fit == "squash"
