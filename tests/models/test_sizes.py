"""A model with several input sizes."""

import io
import json
import logging
from contextlib import closing

import numpy as np
import onnxruntime
import pytest
from PIL import Image, ImageOps

import convserve
from convserve.engine.backend import Options
from convserve.models.formats.readers import read_checkpoint
from convserve.models.formats.settings.sizes import warn_if_resized
from convserve.models.model import Model
from convserve.models.runner import Runner
from convserve.service.cli import main
from tests.models.checkpoints import save_tiny_resnet
from tests.models.onnx.files import normal, save
from tests.models.runners import runner_of
from tests.service import scenes, servers
from tests.service.servers import ServerThread, encode, picture

SIZES = [[8, 16], [16, 8], [24, 24]]
PHOTOS = [picture(seed, size) for seed, size in enumerate([(60, 25), (25, 60), (50, 52), (90, 50), (20, 50)])]
NEAREST = [(8, 16), (16, 8), (24, 24), (8, 16), (16, 8)]


def write(folder, sizes=SIZES, shape="H,W", padding="pads=[1,1,1,1]", **settings):
    """A classifier with a reshape whose constants depend on the input's size."""
    body = f"""
        a = Conv<strides=[2,2], {padding}>(x, first)
        b = BatchNormalization(a, positive, shift, shift, positive)
        c = Relu(b)
        size = Shape(c)
        flat = Reshape(c, rows)
        again = Reshape(flat, size)
        d = Conv<pads=[1,1,1,1]>(again, second)
        e = GlobalAveragePool(d)
        y = Flatten(e)
    """
    path = save(
        folder,
        body,
        f"float[N,3,{shape}] x",
        first=normal(64, 3, 3, 3) / 4,
        second=normal(32, 64, 3, 3) / 16,
        positive=np.abs(normal(64)) + 0.5,
        shift=normal(64) / 4,
        rows=[0, 0, -1],
    )
    settings = {"mean": 0.5, "std": 0.25, "sizes": sizes, **settings}
    path.with_suffix(".convserve.json").write_text(json.dumps(settings))
    return path


def scores(predictions):
    return [prediction.score for prediction in sorted(predictions, key=lambda prediction: prediction.index)]


def assert_answers_as_at_the_nearest_size(model, path, tolerance):
    for photo, size, found in zip(PHOTOS, NEAREST, model.predict(PHOTOS, top_k=32), strict=True):
        (expected,) = convserve.load(path, "cpu", input_size=(3, *size)).predict(photo, top_k=32)
        np.testing.assert_allclose(scores(found), scores(expected), rtol=tolerance)


def test_each_photo_of_a_mixed_list_is_answered_at_the_size_nearest_its_shape(tmp_path):
    path = write(tmp_path)
    model = convserve.load(path, "cpu", max_batch_size=4)
    assert_answers_as_at_the_nearest_size(model, path, 1e-4)
    assert runner_of(model).trace_source(PHOTOS[1]).steps[0].input_shapes == [(1, 3, 16, 8)]


def test_padding_that_depends_on_the_size_is_right_at_each(tmp_path):
    path = write(tmp_path, [[8, 16], [15, 7]], padding='auto_pad="SAME_UPPER"')
    (found,) = convserve.load(path, "cpu").predict(PHOTOS[1], top_k=32)
    (expected,) = convserve.load(path, "cpu", input_size=(3, 15, 7)).predict(PHOTOS[1], top_k=32)
    assert found == expected


def test_among_sizes_of_one_shape_a_photo_goes_to_the_nearest_in_area(tmp_path):
    recipe = read_checkpoint(write(tmp_path, [16, 64, [16, 64]], resize=20)).preprocessing
    crops = [recipe.crop(*shape) for shape in ((20, 20), (500, 500), (100, 400))]
    assert [(crop.size, crop.resized) for crop in crops] == [
        ((16, 16), (20, 20)),
        ((64, 64), (80, 80)),
        ((16, 64), (20, 80)),
    ]


def test_the_host_holds_the_weights_once(tmp_path, monkeypatch):
    checkpoint, sessions, session = read_checkpoint(write(tmp_path)), [], onnxruntime.InferenceSession
    monkeypatch.setattr(
        onnxruntime, "InferenceSession", lambda *a, **k: sessions.append(a) or session(*a, **k)
    )
    model = Model(Runner("m", checkpoint, Options("cpu")))
    arrays = [
        [id(w) for node in graph.nodes for w in node.op.parameters]
        for graph in (each.graph for each in runner_of(model).checkpoint.at_each_size())
    ]
    assert arrays[0] == arrays[1] == arrays[2] != []
    assert len(sessions) == 1


@pytest.mark.parametrize("buckets", ["all", "on demand"])
def test_a_gpu_answers_at_every_size(tmp_path, gpu, buckets):
    path = write(tmp_path)
    with closing(
        Model(Runner("m", read_checkpoint(path), Options("cuda", 2, False, buckets=buckets)))
    ) as model:
        for _ in range(2):  # the largest size moves the arena under the plans that were made before it
            assert_answers_as_at_the_nearest_size(model, path, 2e-2)


def test_more_sizes_take_no_more_of_a_gpu_than_the_largest_alone(tmp_path, gpu):
    def held(sizes):
        with closing(
            Model(Runner("m", read_checkpoint(write(tmp_path, sizes)), Options("cuda", 1, False)))
        ) as model:
            return runner_of(model).backend.device_bytes

    smaller_weight = 2 * 64 * 3 * 3 * 3
    assert 0 <= held([[24, 24], [8, 16], [16, 8]]) - held([[24, 24]]) < smaller_weight


def test_a_fault_in_the_plans_of_a_later_size_alone_is_refused(tmp_path, gpu, monkeypatch):
    from convserve.engine.cuda.backend import CudaBackend

    run_for_check = CudaBackend.run_for_check

    def wrong_when_tall(backend, batch, names):
        tall = isinstance(batch, list) and len(batch) == 2 and batch[0].input_size == (16, 8)
        return {name: -y if tall else y for name, y in run_for_check(backend, batch, names).items()}

    monkeypatch.setattr(CudaBackend, "run_for_check", wrong_when_tall)
    with pytest.raises(convserve.ModelError, match="for pictures at batch 2"):
        Model(Runner("m", read_checkpoint(write(tmp_path)), Options("cuda", 2, False)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": "8,16"}, r"cannot be resized to \[16, 8\].*fixes its input at \[8, 16\].*dynamic"),
        ({"sizes": [[8, 8], [2, 2]], "padding": "pads=[0,0,0,0]"}, r"cannot be resized to \[2, 2\]"),
        ({"sizes": [8, 16]}, r"write \[\[8, 16\]\] for one size"),
        ({"sizes": [[3, 8, 8]]}, "2 positive integers"),
        ({"sizes": [0]}, "2 positive integers"),
        ({"sizes": []}, "at most 8 sizes"),
        ({"sizes": list(range(8, 17))}, "at most 8 sizes"),
        ({"mean": None, "std": None}, "are for photos"),
    ],
)
def test_sizes_that_cannot_be_met_are_refused(tmp_path, options, message):
    with pytest.raises(convserve.ModelError, match=message):
        read_checkpoint(write(tmp_path, **options))


def test_an_input_size_that_replaces_a_models_own_is_warned_of(tmp_path, caplog):
    resnet, sized = save_tiny_resnet(tmp_path / "resnet"), write(tmp_path)
    (tmp_path / "open").mkdir()
    caplog.set_level(logging.WARNING)
    for name, source, size in [
        ("untouched", resnet, None),
        ("same", resnet, (3, 32, 32)),
        ("several", sized, None),
        ("open", write(tmp_path / "open", None), (3, 64, 64)),
        ("resnet", resnet, (3, 64, 96)),
        ("sized", sized, (3, 64, 64)),
    ]:
        warn_if_resized(name, read_checkpoint(source, size))
    first, second = caplog.messages
    assert "resnet runs at 64x96 in place of its own 32x32" in first
    assert "NAME.convserve.json" in first
    assert "sized runs at 64x64" in second


def test_a_mask_is_the_photos_own_at_every_size(tmp_path):
    path = scenes.save_segmenter(tmp_path, sizes=[[32, 16], [16, 32]])
    tall = ImageOps.exif_transpose(Image.open(io.BytesIO(scenes.turned_photo("PNG"))))
    expected = np.zeros((128, 64), np.uint8)
    for index, (left, top, right, bottom) in enumerate((scenes.RED, scenes.BLUE), 1):
        expected[top:bottom, left:right] = index
    photos = [scenes.turned_photo("PNG"), tall.transpose(Image.Transpose.TRANSPOSE)]
    turned, wide = convserve.load(path, "cpu").predict(photos)
    np.testing.assert_array_equal(turned.pixels, expected)
    np.testing.assert_array_equal(wide.pixels, expected.T)


def test_an_embedding_whose_length_depends_on_the_size_is_refused(tmp_path):
    path = save(tmp_path, "y = Flatten(x)", "float[N,3,H,W] x")
    settings = {"task": "embedding", "mean": 0, "std": 1, "sizes": SIZES}
    path.with_suffix(".convserve.json").write_text(json.dumps(settings))
    with pytest.raises(convserve.ModelError, match=r"resized to \[24, 24\].*1728 values, not 384"):
        read_checkpoint(path)


def test_a_server_answers_each_photo_of_a_request_at_its_own_size(tmp_path):
    path = write(tmp_path)
    with ServerThread(path) as server:
        files = [("file", encode(photo)) for photo in PHOTOS]
        results = server.post("/v1/models/model/predict?top_k=32", files=files).json()["results"]
    expected = convserve.load(path, "cpu").predict(PHOTOS, top_k=32)
    np.testing.assert_allclose(list(map(servers.scores, results)), list(map(scores, expected)), rtol=1e-4)


def test_the_check_command_covers_every_size(tmp_path, gpu, capsys):
    assert main(["check", str(write(tmp_path)), "--no-tune"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.partition(", cuda:0 agrees")[0] for line in lines] == [f"At {size}" for size in SIZES]


def test_jpegs_that_the_device_decodes_go_to_their_own_sizes(tmp_path, gpu):
    files, path = (
        [encode(picture(0, size), "JPEG") for size in ((60, 40), (40, 60), (50, 52))],
        write(tmp_path),
    )
    options = Options("cuda", 2, False, buckets="on demand", jpeg="device")
    with closing(Model(Runner("m", read_checkpoint(path), options))) as model:
        found, tall = model.predict(files, top_k=32), runner_of(model).prepare_source(files[1])
        assert (tall.picture.is_jpeg, tall.picture.input_size) == (True, (16, 8))
    expected = convserve.load(path, "cpu").predict(files, top_k=32)
    np.testing.assert_allclose(list(map(scores, found)), list(map(scores, expected)), rtol=2e-2)
