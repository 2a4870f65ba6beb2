"""The Python API, on the CPU backend."""

import gc
import subprocess
import sys
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image, ImageFile

import convserve
from convserve.engine.devices import Options
from convserve.engine.ops import GLOBAL_AVERAGE, RELU, Arithmetic, Reshape
from convserve.engine.tracer import Tracer
from convserve.models.checkpoint import Checkpoint
from convserve.models.images.decoding import ImageTooLarge, open_image
from convserve.models.images.preprocessing import Preprocessing
from convserve.models.model import Model, OutputError
from convserve.models.runner import Runner
from convserve.models.tasks.classification import ClassOptions
from convserve.models.tasks.scores import probabilities, top_classes
from tests.models.accuracy import preprocess
from tests.models.checkpoints import save_tiny_resnet
from tests.models.runners import runner_of

UNCHANGED = Preprocessing((4, 4), (4, 4), "cover", "bilinear", (0, 0, 0), (1, 1, 1))


def photos(count, size=(50, 40)):
    random = np.random.default_rng(0)
    return [Image.fromarray(random.integers(0, 256, (3, 3, 3), np.uint8)).resize(size) for _ in range(count)]


def chain(*ops, preprocessing=UNCHANGED, **fields):
    """A model that applies `ops` in turn."""
    tracer = Tracer()
    value = tracer.input("input", (1, len((preprocessing or UNCHANGED).mean), 4, 4))
    for index, op in enumerate(ops):
        value = tracer.apply(f"layer{index}", op, value)
    checkpoint = Checkpoint(tracer.graph({"output": value}), "onnx", preprocessing=preprocessing, **fields)
    return Model(Runner("chain", checkpoint, Options("cpu")))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_resnet(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="module")
def model(folder):
    return convserve.load(folder, "cpu", max_batch_size=3)


def test_predictions_are_the_softmax_of_each_images_logits_in_order(model):
    images = photos(7)
    logits = model.run({"input": preprocess(runner_of(model).checkpoint.preprocessing, images)})["logits"]
    expected = np.exp(logits.astype(float))
    expected /= expected.sum(1, keepdims=True)
    assert len(set(expected.argmax(1))) > 1
    for predictions, scores in zip(model.predict(iter(images), top_k=4), expected, strict=True):
        assert [prediction.index for prediction in predictions] == list(np.argsort(-scores)[:4])
        assert [prediction.score for prediction in predictions] == pytest.approx(
            np.sort(scores)[:-5:-1], 1e-4
        )


def test_paths_bytes_and_pil_images_give_one_answer(model, tmp_path):
    (image,), path = photos(1), tmp_path / "photo.png"
    image.save(path)
    for source in (path, str(path), path.read_bytes(), image):
        assert model.predict([source]) == model.predict(source) == model.predict([image])
    assert model.predict([]) == []


def test_one_unloaded_image_may_be_listed_many_times(model, tmp_path):
    photos(1, (900, 900))[0].save(tmp_path / "photo.jpg")
    expected = model.predict([tmp_path / "photo.jpg"] * 4)
    for _ in range(10):
        assert model.predict([Image.open(tmp_path / "photo.jpg")] * 4) == expected


def test_a_bad_image_is_named(model):
    with pytest.raises(convserve.InputError, match="image 1: the file is empty"):
        model.predict([*photos(1), b""])
    with pytest.raises(convserve.InputError, match=r"missing\.jpg: the file cannot be read"):
        model.predict(["missing.jpg"])


def test_top_k_stops_at_the_number_of_classes(model):
    assert len(model.predict(photos(1), top_k=11)[0]) == 10
    for top_k in (0, 11):
        with pytest.raises(convserve.InputError, match="from 1 to 10"):
            runner_of(model).task.check_options(ClassOptions(top_k))
    with pytest.raises(convserve.InputError, match="from 1 to 10"):
        model.predict(photos(1), top_k=0)


@pytest.mark.parametrize("size", [(2, 60_000), (60_000, 2)])
def test_a_sliver_is_refused_before_it_is_decoded(model, size, tmp_path, monkeypatch):
    Image.new("L", size).save(tmp_path / "sliver.png")
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    with pytest.raises(ImageTooLarge, match="which resizing for this model makes"):
        runner_of(model).prepare(open_image(tmp_path / "sliver.png"), max_pixels=30_000_000)


def test_a_single_pixel_is_classified_as_its_colour(model):
    assert model.predict([Image.new("RGB", (1, 1), "teal")]) == model.predict(
        [Image.new("RGB", (99, 99), "teal")]
    )


def test_decoding_runs_only_a_batch_ahead(model, monkeypatch):
    monkeypatch.setattr("convserve.models.images.photos.available_cores", lambda: 2)
    sources = iter(photos(20))
    next(runner_of(model).prepare_all(sources))
    assert len(list(sources)) == 16


@pytest.mark.parametrize(
    ("channels", "expected"), [("RGB", [1, 0.2, 0]), ("BGR", [0, 0.2, 1]), ("L", [106 / 255])]
)
def test_the_model_gets_its_own_channels(channels, expected):
    count = len(channels)
    preprocessing = replace(UNCHANGED, channels=channels, mean=(0,) * count, std=(1,) * count)
    model = chain(GLOBAL_AVERAGE, preprocessing=preprocessing, scores="none", labels=tuple(channels))
    (predictions,) = model.predict([Image.new("RGB", (9, 9), (255, 51, 0))])
    scores = {prediction.label: prediction.score for prediction in predictions}
    assert [scores[channel] for channel in channels] == pytest.approx(expected)


def test_a_model_that_cannot_classify_images_says_why():
    with pytest.raises(convserve.InputError, match="takes tensors but no images"):
        chain(GLOBAL_AVERAGE, preprocessing=None).predict(photos(1))
    with pytest.raises(convserve.InputError, match=r"no predictions, because .* shape \[1, 3, 4, 4\]"):
        chain(RELU).predict(photos(1))


def test_labels_must_match_the_classes():
    with pytest.raises(convserve.ModelError, match="2 labels for 3 classes"):
        chain(GLOBAL_AVERAGE, labels=("cat", "dog"))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_output_is_an_error_but_run_returns_it(value):
    model = chain(GLOBAL_AVERAGE, Reshape((1, 3)), Arithmetic("Add", np.array([[0, value, 0]], np.float32)))
    with pytest.raises(OutputError, match="non-finite"):
        model.predict(photos(1))
    np.testing.assert_array_equal(model.run({"input": np.zeros((1, 3, 4, 4))})["output"], [[0, value, 0]])


def test_run_takes_any_batch_size_and_any_array_of_numbers():
    x = np.random.default_rng(0).integers(-9, 9, (70, 3, 4, 4))
    outputs = chain(RELU).run({"input": x.tolist()})
    assert outputs["output"].dtype == np.float32
    np.testing.assert_array_equal(outputs["output"], np.maximum(x, 0))


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({}, r"takes the inputs \['input'\], not \[\]"),
        ({"x": np.zeros((1, 3, 32, 32))}, r"not \['x'\]"),
        ({"input": np.zeros((3, 32, 32))}, r"must have shape \[batch, 3, 32, 32\], not \[3, 32, 32\]"),
        ({"input": np.zeros((0, 3, 32, 32))}, "must have shape"),
        ({"input": 1}, "must have shape"),
        ({"input": [[1], [2, 3]]}, "not a rectangular array of numbers"),
    ],
)
def test_run_refuses_inputs_that_do_not_fit(model, inputs, cause):
    with pytest.raises(convserve.InputError, match=cause):
        model.run(inputs)


def test_inputs_must_share_a_batch_size():
    tracer = Tracer()
    total = tracer.apply("add", Arithmetic("Add"), tracer.input("a", (1, 2)), tracer.input("b", (1, 2)))
    model = Model(Runner("sum", Checkpoint(tracer.graph({"total": total}), "onnx"), Options("cpu")))
    with pytest.raises(convserve.InputError, match=r"one batch size, not \[1, 3\]"):
        model.run({"a": np.zeros((3, 2)), "b": np.zeros((1, 2))})


def test_a_closed_model_refuses_work():
    model = chain(GLOBAL_AVERAGE)
    model.close()
    model.close()
    with pytest.raises(RuntimeError, match="has been closed"):
        model.predict(photos(1))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(arrays(np.float32, array_shapes(min_dims=2, max_dims=2, max_side=9), elements=st.integers(-2, 2)))
def test_top_classes_are_the_start_of_a_stable_sort(logits):
    for count in range(1, logits.shape[1] + 1):
        assert (top_classes(logits, count) == np.argsort(-logits, axis=1, kind="stable")[:, :count]).all()


@pytest.mark.filterwarnings("error")
def test_extreme_logits_give_probabilities():
    logits = np.array([[-60_000, 0, 60_000]], np.float32)
    assert probabilities(logits, "softmax").tolist() == [[0, 0, 1]]
    assert probabilities(logits, "sigmoid")[0] == pytest.approx([0, 0.5, 1])


def test_the_public_api_is_what_all_lists():
    assert all(callable(getattr(convserve, name)) for name in convserve.__all__)
    assert not hasattr(convserve, "Prepared")


def test_the_library_and_the_commands_need_no_web_stack_gpu_or_heic_plugin(folder, tmp_path):
    photos(1)[0].save(tmp_path / "photo.jpg")
    absent = ["fastapi", "starlette", "pydantic", "uvicorn", "orjson", "cupy", "pillow_heif", "torch"]
    program = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({absent}));"
        "runpy.run_module('convserve', run_name='__main__')"
    )
    command = [sys.executable, "-c", program, "predict", folder, tmp_path / "photo.jpg"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], timeout=120)
    assert (done.returncode, len(done.stdout.splitlines())) == (0, 6), done.stderr


def test_a_with_block_closes_the_model_even_if_it_raises(folder):
    with pytest.raises(convserve.InputError), convserve.load(folder, "cpu") as model:  # noqa: PT012
        assert len(model.predict(photos(1))) == 1
        model.predict([b"junk"])
    with pytest.raises(RuntimeError, match="has been closed"):
        model.predict(photos(1))


def test_a_model_shows_only_its_documented_members(model):
    shown = {name for name in dir(model) if not name.startswith("_")}
    assert shown == {
        "predict",
        "embed",
        "explain",
        "activations",
        "run",
        "gradients",
        "summary",
        "close",
        "device",
    }


def test_nothing_keeps_a_dropped_models_labels_alive(folder):
    with convserve.load(folder, "cpu") as model:
        model.predict(photos(2))
        model.explain(photos(1))
        holders = [weakref.ref(each) for each in (runner_of(model).task, runner_of(model).checkpoint)]
    del model
    gc.collect()
    assert [holder() for holder in holders] == [None, None]
