"""A model whose input size follows each photo's shape."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import convserve
from convserve.engine.backend import Options
from convserve.models import size_cache
from convserve.models.formats.readers import read_checkpoint
from convserve.models.images.decoding import ImageError, ImageTooLarge
from convserve.models.images.keep_shape import KeepShape
from convserve.models.model import Model
from convserve.models.runner import Runner
from tests.models.onnx.files import normal, original_outputs, save
from tests.models.runners import runner_of
from tests.models.test_sizes import scores, write
from tests.service import scenes
from tests.service.servers import PATIENCE, Gate, encode, picture, wait_until

DETR = KeepShape(shorter=800, longer=1333, round="detr")
YOLOS = KeepShape(shorter=512, longer=864, round="yolos", multiple=16)
TORCHVISION = KeepShape(shorter=800, longer=1333, pad_to=32)
ULTRALYTICS = KeepShape(inside=(640, 640), round="nearest", pad_to=32)
DPT = KeepShape(nearest=(518, 518), round="nearest", multiple=14)
SWIN2SR = KeepShape(pad_to=8, min_padding=1)
TEXT = KeepShape(min_shorter=736, round="paddle", multiple=32)
SHAPES = [
    *np.random.default_rng(0).integers(60, 2600, (3000, 2)).tolist(),
    [865, 500],
    [800, 800],
    [750, 1333],
]
"""Photos' heights and widths."""


def write_own_size(folder, **settings):
    """A classifier that takes each photo at its own size."""
    return write(folder, None, keep_shape={}, **settings)


def expected_scores(path, photo):
    """onnxruntime's answer on the file itself."""
    x = (np.asarray(photo, np.float32).transpose(2, 0, 1)[None] / 255 - 0.5) / 0.25
    exponentials = np.exp(original_outputs(path, {"x": x})[0][0])
    return exponentials / exponentials.sum()


@pytest.mark.parametrize(
    ("rule", "photo", "resized", "size"),
    [
        (DETR, (480, 640), (800, 1066), (800, 1066)),
        (DETR, (1080, 1920), (750, 1333), (750, 1333)),
        (DETR, (1, 5000), (1, 1333), (1, 1333)),
        (YOLOS, (640, 480), (672, 512), (672, 512)),
        (TORCHVISION, (480, 640), (800, 1066), (800, 1088)),
        (ULTRALYTICS, (1080, 1920), (360, 640), (384, 640)),
        (DPT, (480, 640), (518, 686), (518, 686)),
        (SWIN2SR, (16, 21), (16, 21), (24, 24)),
        (TEXT, (100, 330), (736, 2432), (736, 2432)),
        (TEXT, (1000, 1500), (992, 1504), (992, 1504)),
        (KeepShape(inside=(100, 200), pad_to=(100, 200)), (30, 31), (100, 103), (100, 200)),
    ],
)
def test_a_rule_gives_the_resized_and_the_padded_size(rule, photo, resized, size):
    assert rule.sizes_for(*photo) == (resized, size)


@pytest.mark.parametrize("rule", [DETR, YOLOS, TORCHVISION, ULTRALYTICS])
def test_a_rule_that_bounds_both_sides_refuses_no_photo(rule):
    largest = max(np.prod(rule.sizes_for(*shape)[1]) for shape in SHAPES)
    assert 0.98 * rule.max_input_pixels <= largest <= rule.max_input_pixels


@pytest.mark.oracle
def test_the_sizes_are_exactly_the_libraries():
    import torch
    from torchvision.models.detection.transform import _resize_image_and_masks
    from transformers.image_transforms import get_size_with_aspect_ratio
    from transformers.image_utils import get_image_size_for_max_height_width
    from transformers.models.dpt.image_processing_pil_dpt import get_resize_output_image_size
    from transformers.models.yolos.image_processing_pil_yolos import get_size_with_aspect_ratio_yolos

    for shape in map(tuple, SHAPES):
        dpt = get_resize_output_image_size(np.empty((0, *shape)), (518, 518), True, 14)
        for rule, expected in [
            (DETR, get_size_with_aspect_ratio(shape, 800, 1333)),
            (KeepShape(shorter=256, round="detr"), get_size_with_aspect_ratio(shape, 256)),
            (YOLOS, get_size_with_aspect_ratio_yolos(shape, 512, 864)),
            (KeepShape(inside=(600, 900)), get_image_size_for_max_height_width(shape, 600, 900)),
            (DPT, (dpt.height, dpt.width)),
        ]:
            assert rule.sizes_for(*shape)[0] == tuple(expected), (rule, shape)
    for shape in SHAPES[-40:]:
        resized, _ = _resize_image_and_masks(torch.zeros(1, 1, 1).expand(1, *shape), 800, 1333)
        assert TORCHVISION.sizes_for(*shape)[0] == resized.shape[1:], shape


@pytest.mark.parametrize(
    ("padding", "margins", "mode"),
    [
        ({"pad_with": "mirror", "min_padding": 1}, [(0, 8), (0, 5)], {"mode": "symmetric"}),
        ({"pad_with": "grey", "centered": True}, [(0, 0), (2, 3)], {"constant_values": 114}),
        ({}, [(0, 0), (0, 5)], {"constant_values": 128}),
    ],
)
def test_a_photo_is_padded_as_the_settings_say(tmp_path, padding, margins, mode):
    photo = picture(0, (11, 8))
    runner = runner_of(convserve.load(write(tmp_path, None, keep_shape={"pad_to": 8, **padding}), "cpu"))
    expected = np.pad(photo, [*margins, (0, 0)], **mode)
    np.testing.assert_array_equal(runner.prepare(photo).picture.pixels, expected)


def test_each_photo_runs_at_its_own_size_in_the_one_session_that_loading_opens(tmp_path, monkeypatch):
    path, photos = write_own_size(tmp_path), [picture(seed, (9 + 3 * seed, 40 - seed)) for seed in range(20)]
    expected = [expected_scores(path, photo) for photo in photos]
    with convserve.load(path, "cpu") as model:
        path.unlink()
        monkeypatch.delattr(onnxruntime, "InferenceSession")
        found = model.predict(photos, top_k=32)
        assert len(runner_of(model).sizes.sizes) == 1 + size_cache.MAX_SIZES
    np.testing.assert_allclose(list(map(scores, found)), expected, rtol=1e-4)


def test_padding_that_depends_on_the_size_is_right_for_every_photo(tmp_path):
    path = write_own_size(tmp_path, padding='auto_pad="SAME_UPPER"')
    photos = [picture(0, size) for size in ((8, 8), (9, 8), (9, 7), (11, 13))]
    found = convserve.load(path, "cpu").predict(photos, top_k=32)
    np.testing.assert_allclose(
        list(map(scores, found)), [expected_scores(path, x) for x in photos], rtol=1e-4
    )


@pytest.mark.parametrize(("pool", "sessions"), [("MaxPool", 1), ("AveragePool", 4)])
def test_sizes_share_a_session_where_a_pad_node_can_do_a_layers_padding(
    tmp_path, monkeypatch, pool, sessions
):
    same = 'strides=[2,2], auto_pad="SAME_UPPER"'
    body = f"a = {pool}<kernel_shape=[3,3], {same}>(x) y = Conv<{same}>(a, weight)"
    path = save(tmp_path, body, "float[N,3,H,W] x", weight=normal(8, 3, 3, 3))
    tensors = [normal(2, 3, *size) - 1 for size in ((8, 8), (9, 9), (8, 9), (9, 8), (13, 13), (8, 8))]
    expected = [original_outputs(path, {"x": x})[0] for x in tensors]
    model = convserve.load(path, "cpu", input_size=(3, 8, 8))
    opened, session = [], onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *a, **k: opened.append(a) or session(*a, **k))
    for x, y in zip(tensors, expected, strict=True):
        np.testing.assert_allclose(model.run({"x": x})["y"], y, atol=1e-5)
    assert len(opened) == sessions


def test_a_gpu_plans_the_sizes_of_jpegs_that_it_decodes(tmp_path, gpu):
    path = write(tmp_path, None, keep_shape={"inside": 16, "pad_to": 4})
    files = [encode(picture(0, size), "JPEG") for size in ((60, 30), (40, 60), (64, 32))]
    options = Options("cuda", 2, False, buckets="on demand", jpeg="device")
    with closing(Model(Runner("m", read_checkpoint(path), options))) as model:
        found, tall = model.predict(files, top_k=32), runner_of(model).prepare_source(files[1])
        assert (tall.picture.is_jpeg, tall.picture.input_size) == (True, (16, 12))
    expected = convserve.load(path, "cpu").predict(files, top_k=32)
    np.testing.assert_allclose(list(map(scores, found)), list(map(scores, expected)), rtol=2e-2)


def test_tensors_layers_gradients_maps_and_traces_come_at_any_size(tmp_path):
    path, photo, x = write_own_size(tmp_path), picture(0, (14, 10)), normal(3, 3, 10, 14)
    model, fixed = (convserve.load(path, "cpu", input_size=size) for size in (None, (3, 10, 14)))
    np.testing.assert_allclose(model.run({"x": x})["y"], original_outputs(path, {"x": x})[0], atol=1e-5)
    for ask in (
        lambda each: each.run({"x": x}, layers=["c"])["c"],
        lambda each: each.gradients({"x": x}, {"y": np.ones((3, 32))}, ["x"])["x"],
        lambda each: each.explain(photo)[0].values,
    ):
        np.testing.assert_allclose(ask(model), ask(fixed), atol=1e-5)
    assert runner_of(model).trace_source(photo).steps[0].input_shapes == [(1, 3, 10, 14)]


@pytest.mark.parametrize("scaling", ["classes", "logits"])
def test_a_mask_has_the_photos_own_shape(tmp_path, scaling):
    path = scenes.save_segmenter(tmp_path, keep_shape={"pad_to": 48}, mask_scaling=scaling)
    settings = path.with_suffix(".convserve.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"size": None}))
    expected = np.zeros((128, 64), np.uint8)
    for index, (left, top, right, bottom) in enumerate((scenes.RED, scenes.BLUE), 1):
        expected[top:bottom, left:right] = index
    model = convserve.load(path, "cpu")
    np.testing.assert_array_equal(model.predict(scenes.turned_photo("PNG"))[0].pixels, expected)
    assert (144, 96) in runner_of(model).sizes.sizes


def test_a_shape_that_the_model_cannot_take_fails_alone(tmp_path):
    path = write(
        tmp_path, None, padding="pads=[0,0,0,0]", keep_shape={"min_shorter": 2, "max_pixels": 70_000}
    )
    runner = runner_of(convserve.load(path, "cpu"))
    photos = [picture(0, size) for size in ((2, 2), (8, 8), (20_000, 1))]
    small, usual, long = runner.predict_each(photos, runner.task.options())
    assert isinstance(small, ImageError)
    assert "cannot take an input of height 2 and width 2" in str(small)
    assert len(usual.predictions) == 5
    assert isinstance(long, ImageTooLarge)
    assert "makes 40000x2, over the limit of 70,000" in str(long)
    with pytest.raises(convserve.InputError, match="over the limit of 4,000,000 pixels"):
        runner.run({"x": np.broadcast_to(np.float32(0), (1, 3, 2001, 2000))})


def test_attention_over_a_large_input_runs_a_sample_at_a_time_or_is_refused(tmp_path, monkeypatch):
    body = """
        a = Conv(x, w) b = Reshape(a, rows) t = Transpose<perm=[0,1,3,2]>(b)
        s = MatMul(t, b) p = Softmax<axis=-1>(s) y = MatMul(p, t)
    """
    path = save(tmp_path, body, "float[N,3,H,W] x", w=normal(8, 3, 1, 1), rows=[0, 2, 4, -1])
    model, runs, run = convserve.load(path, "cpu", input_size=(3, 4, 4)), [], onnxruntime.InferenceSession.run
    with pytest.raises(convserve.InputError, match="800,000,000 scores, over the limit of 536,870,912"):
        model.run({"x": normal(1, 3, 100, 200)})
    monkeypatch.setattr("convserve.engine.cpu.backend.MOST_BATCHED_SCORES", 2 * 16**2)
    for x, count in (normal(3, 3, 2, 8), 1), (normal(3, 3, 4, 5), 3):
        (expected,) = original_outputs(path, {"x": x})
        with monkeypatch.context() as patch:
            patch.setattr(onnxruntime.InferenceSession, "run", lambda *a: runs.append(a) or run(*a))
            np.testing.assert_allclose(model.run({"x": x})["y"], expected, atol=1e-5)
        assert len(runs) == count
        runs.clear()


def test_attention_within_windows_is_limited_only_by_the_area(tmp_path, monkeypatch):
    body = """
        a = Conv(x, w) t = Reshape(a, windows) b = Transpose<perm=[0,1,3,2]>(t)
        s = MatMul(t, b) p = Softmax<axis=-1>(s) y = MatMul(p, t)
    """
    path = save(tmp_path, body, "float[N,3,H,W] x", w=normal(8, 3, 1, 1), windows=[0, -1, 4, 8])
    monkeypatch.setattr(size_cache, "MAX_ATTENTION_SCORES", 0)
    model, x = convserve.load(path, "cpu", input_size=(3, 4, 4)), normal(1, 3, 12, 12)
    assert runner_of(model).checkpoint.graph.attention_scores == 4 * 4**2
    np.testing.assert_allclose(model.run({"x": x})["y"], original_outputs(path, {"x": x})[0], atol=1e-5)


def test_an_embedding_whose_length_follows_the_photo_is_refused_for_photos_but_not_tensors(tmp_path):
    path = save(tmp_path, "y = Flatten(x)", "float[N,3,H,W] x")
    settings = {"task": "embedding", "mean": 0, "std": 1, "keep_shape": {"inside": 8}}
    path.with_suffix(".convserve.json").write_text(json.dumps(settings))
    model = convserve.load(path, "cpu")
    assert model.run({"x": normal(1, 3, 4, 8)})["y"].shape == (1, 96)
    with pytest.raises(ImageError, match="gives 96 values, not 192"):
        model.embed([picture(0, (8, 4))])


@pytest.mark.parametrize(
    ("settings", "input_size", "size"),
    [
        ({}, None, (16, 32)),
        ({"threshold": 0.5}, None, (16, 32)),
        ({}, (3, 64, 64), (64, 64)),
        ({"size": 48}, None, (48, 48)),
        ({"sizes": [[24, 32], 32]}, None, (24, 32)),
        ({"crop": "letterbox"}, None, (32, 32)),
    ],
)
def test_ultralytics_open_file_is_padded_to_its_stride_unless_the_size_is_fixed(
    tmp_path, settings, input_size, size
):
    body = "a = Conv<strides=[8,8]>(x, six) b = Sigmoid(a) y = Reshape(b, rows)"
    path = save(tmp_path, body, "float[N,3,H,W] x", six=normal(6, 3, 8, 8), rows=[0, 6, -1])
    model = onnx.load(path)
    metadata = {"task": "detect", "names": "['a', 'b']", "stride": "8", "imgsz": "[32, 32]"}
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)
    path.with_suffix(".convserve.json").write_text(json.dumps(settings))
    crop = read_checkpoint(path, input_size).preprocessing.crop(30, 90)
    assert (crop.size, crop.fill) == (size, (114,) * 3)
    assert crop.corner == (-((size[0] - crop.resized[0]) // 2), 0)


@pytest.mark.parametrize(("settings", "input_size"), [({"size": [8, 12]}, None), ({}, (3, 8, 12))])
def test_a_fixed_size_replaces_the_rule_and_stretches(tmp_path, settings, input_size):
    crop = read_checkpoint(write_own_size(tmp_path, **settings), input_size).preprocessing.crop(50, 20)
    assert crop.size == crop.resized == (8, 12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_shape": {"shortest": 8}}, "keep_shape has no setting 'shortest'"),
        ({"keep_shape": {"shorter": 8, "inside": 8}}, "only one can give the scale"),
        ({"keep_shape": {"multiple": 0}}, "not a positive integer"),
        ({"keep_shape": {"shorter": 30, "max_pixels": 900}}, r"usual photo's input, which is \[30, 40\]"),
        ({"keep_shape": True}, "not an object"),
        ({"keep_shape": {}, "resize": 8}, "both keep_shape and resize"),
        (
            {"keep_shape": {"inside": 8}, "shape": "8,8"},
            r"as keep_shape.*fixes its input at \[8, 8\].*dynamic",
        ),
    ],
)
def test_a_rule_that_cannot_be_met_is_refused(tmp_path, options, message):
    with pytest.raises(convserve.ModelError, match=message):
        read_checkpoint(write(tmp_path, None, **options))


def flood(model, count):
    model.predict([Image.new("RGB", (5, 5 + extra)) for extra in range(count)])


def test_a_flood_of_new_shapes_leaves_a_size_that_was_used_twice(tmp_path):
    model = convserve.load(write_own_size(tmp_path), "cpu")
    for size in ((20, 10), (20, 10), (30, 10)):
        model.predict(picture(0, size))
    flood(model, 2 * size_cache.MAX_SIZES)
    assert {(10, 20), (10, 30)} & {*runner_of(model).sizes.sizes} == {(10, 20)}


def test_the_cache_is_bounded_in_bytes_but_keeps_a_size_while_its_batch_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(size_cache, "MAX_BYTES", 0)
    path, photo = write_own_size(tmp_path), picture(0, (20, 10))
    model = convserve.load(path, "cpu")
    sizes = runner_of(model).sizes
    with sizes.use(size_cache.Batch((10, 20), 1, pictures=True)) as sized:
        gate = Gate(sized.backend, "run_pictures")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(model.predict, photo, top_k=32)
        wait_until(lambda: gate.calls)
        flood(model, 3)
        assert sizes.sizes[1:] == [(10, 20), (7, 5)]
        gate.open()
        np.testing.assert_allclose(scores(running.result()[0]), expected_scores(path, photo), rtol=1e-4)
    assert sizes.sizes[1:] == [(7, 5)]


def test_threads_that_evict_each_others_sizes_get_their_own_answers(tmp_path, monkeypatch):
    monkeypatch.setattr(size_cache, "MAX_SIZES", 1)
    path, photos = write_own_size(tmp_path), [picture(seed, (8 + seed, 9)) for seed in range(4)]
    model, together = convserve.load(path, "cpu"), threading.Barrier(4, timeout=PATIENCE)

    def predict(photo):
        together.wait()
        return scores(model.predict(photo, top_k=32)[0])

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(predict, photos * 5))
    np.testing.assert_allclose(found, [expected_scores(path, photo) for photo in photos] * 5, rtol=1e-4)
