"""`gradients`, `activations` and `explain`, as a caller of the library sees them."""

import json
from contextlib import closing

import numpy as np
import onnx
import onnx.parser
import pytest
from PIL import Image

import convserve
from convserve.engine import devices
from convserve.models.inspection import KEPT_BACKENDS
from convserve.models.model import OutputError
from tests.models.checkpoints import save_tiny_mobilenet
from tests.models.runners import classify, runner_of

FILTER = "blocks.2.0.conv_dw.weight"
PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)).resize((120, 90))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_mobilenet(tmp_path_factory.mktemp("inspected") / "tiny", size=96)


@pytest.fixture(scope="module")
def model(folder):
    with closing(convserve.load(folder, "cpu", max_batch_size=2)) as model:
        yield model


def batch(count, size=96):
    random = np.random.default_rng(1)
    x, seed = (random.normal(size=(count, *shape)).astype(np.float32) for shape in ((3, size, size), (10,)))
    return {"input": x}, {"logits": seed}


def saved(path, text, **settings):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}'), path)
    if settings:
        path.with_suffix(".convserve.json").write_text(json.dumps(settings))
    return path


def test_grad_cam_equals_the_heat_map_for_the_top_class(model):
    (result,) = classify(model, [runner_of(model).prepare(PHOTO)], heatmap=True)
    (found,) = model.explain([PHOTO])
    assert (found.index, found.layer, found.box) == (
        result.predictions[0].index,
        "bn2.act",
        result.heatmap.box,
    )
    assert (found.values.shape, found.values.min(), found.values.max()) == ((3, 3), 0, 1)
    np.testing.assert_allclose(found.values, result.heatmap.values, atol=1e-5)


def test_a_map_at_the_head_is_each_places_positive_share_of_its_class_logit(model):
    weight = runner_of(model).checkpoint.graph.nodes[-1].op.weight
    (layers,) = model.activations([PHOTO], ["bn2.act"])
    shares = np.einsum("kc,chw->khw", weight, layers["bn2.act"]) / 9
    assert shares.min() < 0 < shares.max()
    for index, expected in enumerate(shares.clip(min=0)):
        (found,) = model.explain([PHOTO], str(index))
        np.testing.assert_allclose(found.range[0] + found.values * np.ptp(found.range), expected, atol=1e-5)


def test_an_exported_model_is_explained_by_label_before_its_softmax_and_at_each_photos_size(tmp_path):
    text = """m (float[N, 3, H, W] x) => (float[N, 3] y) {
        colours = Relu(x)
        means = GlobalAveragePool(colours)
        logits = Flatten(means)
        y = Softmax(logits)
    }"""
    settings = {"mean": 0, "std": 1, "sizes": [[4, 8], [8, 4]], "labels": ["warm", "green", "warm"]}
    model = convserve.load(saved(tmp_path / "m.onnx", text, **settings), "cpu")
    wide = np.random.default_rng(0).integers(0, 256, (4, 8, 3), np.uint8)
    photos = [wide, wide.swapaxes(0, 1).copy()]
    for photo, found in zip(photos, model.explain(photos, "green"), strict=True):
        shares = found.range[0] + found.values * np.ptp(found.range)
        np.testing.assert_allclose(shares, photo[..., 1] / 255 / 32, atol=1e-7)
    with pytest.raises(convserve.InputError, match=r"the classes \[0, 2\] share the label"):
        model.explain(photos, "warm")


def test_activations_are_the_named_layers_and_blocks_outputs(model):
    (found,) = model.activations([PHOTO], ["blocks.3", "blocks.3.1.add", "bn2.act"])
    assert np.array_equal(found["blocks.3"], found["blocks.3.1.add"])
    np.testing.assert_allclose(found["bn2.act"].mean((1, 2)), model.embed([PHOTO])[0], atol=1e-5)


def test_a_filter_gradient_is_summed_over_a_batch_of_any_size(model):
    inputs, seeds = batch(3)
    whole = model.gradients(inputs, seeds, ["input", FILTER])
    alone = [
        model.gradients({"input": x[None]}, {"logits": seed[None]}, ["input", FILTER])
        for x, seed in zip(inputs["input"], seeds["logits"], strict=True)
    ]
    assert whole[FILTER].shape == (48, 1, 3, 3)
    np.testing.assert_allclose(whole[FILTER], sum(each[FILTER] for each in alone), 1e-4, 1e-5)
    np.testing.assert_allclose(whole["input"], np.concatenate([each["input"] for each in alone]), 1e-4, 1e-6)


def test_a_graph_is_built_on_first_use_and_only_the_latest_are_kept(tmp_path, monkeypatch):
    opened, open_backend = [], devices.open_backend
    monkeypatch.setattr(
        devices, "open_backend", lambda *args: opened.append(open_backend(*args)) or opened[-1]
    )
    steps = "\n".join(f"x{n + 1} = Tanh(x{n})" for n in range(KEPT_BACKENDS + 1))
    path = saved(
        tmp_path / "m.onnx", f"m (float[N, 2] x0) => (float[N, 2] x{KEPT_BACKENDS + 1}) {{ {steps} }}"
    )
    model, inputs = convserve.load(path, "cpu"), {"x0": np.ones((1, 2))}
    seeds, layers = model.run(inputs), [layer.name for layer in model.summary().layers]
    assert not opened
    for layer in layers[0], *layers:
        model.gradients(inputs, seeds, [layer])
    assert [backend._session is None for backend in opened] == [True] + [False] * KEPT_BACKENDS
    model.close()
    assert all(backend._session is None for backend in opened)
    with pytest.raises(RuntimeError, match="has been closed"):
        model.gradients(inputs, seeds, ["x0"])


def test_only_the_outputs_that_are_given_a_gradient_count(tmp_path):
    text = """m (float[N, 3] a, float[N, 3] b) => (float[N, 3] product, float[N, 3] root) {
        product = Mul(a, b)
        root = Sqrt(a)
    }"""
    model = convserve.load(saved(tmp_path / "m.onnx", text), "cpu")
    inputs = {"a": [[1, 2, 3]], "b": [[4, 5, 6]]}
    found = model.gradients(inputs, {"product": [[1, 0, -2]]}, ["a", "b"])
    assert (found["a"].tolist(), found["b"].tolist()) == ([[4, 0, -12]], [[1, 0, -6]])
    with pytest.raises(convserve.InputError, match=r"cannot pass through the layer .* \(Sqrt\)"):
        model.gradients(inputs, {"root": [[1, 1, 1]]}, ["a"])
    with pytest.raises(OutputError, match="non-finite gradient for a"):
        model.gradients(inputs | {"b": [[np.nan, 1, 1]]}, {"product": [[1, 1, 1]]}, ["a"])


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda m: m.explain([PHOTO], 10), "no class '10'"),
        (lambda m: m.explain([PHOTO], -1), "no class '-1'"),
        (lambda m: m.explain([PHOTO], layer="blocks.9"), "no layer 'blocks.9'"),
        (lambda m: m.explain([PHOTO], layer="classifier"), "no height and width"),
        (lambda m: m.explain([PHOTO], layer="bn1", method="saliency"), "takes no layer"),
        (lambda m: m.explain([PHOTO], method="lime"), "gradcam or saliency"),
        (lambda m: m.explain([b"no photo"]), "^image 0: "),
        (lambda m: m.activations([PHOTO], []), "names nothing"),
        (lambda m: m.gradients(*batch(1), []), "names nothing"),
        (lambda m: m.gradients(*batch(1), ["conv_stem.weight"]), "only depthwise filters"),
        (lambda m: m.gradients(batch(1)[0], {}, ["input"]), r"of the outputs \['logits'\]"),
        (lambda m: m.gradients(batch(1)[0], batch(2)[1], ["input"]), r"shape \[1, 10\], not \[2, 10\]"),
        (lambda m: m.gradients(batch(1)[0], {"logits": [[np.inf] * 10]}, ["input"]), "NaN or infinity"),
    ],
)
def test_a_bad_question_is_refused(model, call, complaint):
    with pytest.raises(convserve.InputError, match=complaint):
        call(model)


@pytest.mark.matrix
def test_a_gpu_gives_the_cpus_map_and_gradients_for_a_seed_of_any_size(gpu, folder, model):
    inputs, seeds = batch(3)
    sizes = np.array([[2.0**-70], [1], [2.0**70]], np.float32)
    with closing(convserve.load(folder, "cuda", tune=False, check=False, jpeg="host")) as cuda:
        plain, scaled = (
            cuda.gradients(inputs, {"logits": seeds["logits"] * n}, ["blocks.6"]) for n in (1, sizes)
        )
        (found,) = cuda.explain([PHOTO])
    expected = model.gradients(inputs, seeds, ["blocks.6"])["blocks.6"]
    assert np.array_equal(scaled["blocks.6"], plain["blocks.6"] * sizes[..., None, None])
    assert np.linalg.norm(plain["blocks.6"] - expected) <= 5e-2 * np.linalg.norm(expected)
    np.testing.assert_allclose(found.values, model.explain([PHOTO])[0].values, atol=2e-2)


@pytest.mark.matrix
def test_a_gpu_checks_its_plans_for_gradients_and_layers_and_counts_their_memory(emulator, tmp_path):
    path = saved(tmp_path / "m.onnx", "m (float[N, 9] x) => (float[N, 9] y) { t = Tanh(x) y = Relu(t) }")
    inputs, before = {"x": np.ones((1, 9))}, emulator.memory_in_use()
    with closing(convserve.load(path, "cuda", tune=False)) as model:
        seeds, layer, alone = model.run(inputs), model.summary().layers[0].name, runner_of(model).device_bytes
        with emulator.inject(corrupt="elementwise|activation_gradient"):
            with pytest.raises(convserve.ModelError, match="disagrees with the CPU"):
                model.gradients(inputs, seeds, ["x"])
            with pytest.raises(convserve.ModelError, match="disagrees with the CPU"):
                model.run(inputs, [layer])
        assert runner_of(model).device_bytes == alone
        model.gradients(inputs, seeds, ["x"])
        assert alone < runner_of(model).device_bytes <= emulator.memory_in_use() - before


@pytest.mark.matrix
def test_a_layer_that_overflows_is_reported_though_the_outputs_do_not(gpu, tmp_path):
    text = (
        "m (float[N, 1] x) => (float[N, 1] y) <float[1] k = {1000}> { large = Mul(x, k) y = Div(large, k) }"
    )
    with closing(
        convserve.load(saved(tmp_path / "m.onnx", text), "cuda", tune=False, precision="fp16")
    ) as model:
        inputs, layer = {"x": [[1], [1000]]}, model.summary().layers[0].name
        np.testing.assert_allclose(model.run(inputs)["y"], inputs["x"])
        with pytest.raises(OutputError, match=r"samples \[1\] because of an overflow"):
            model.run(inputs, [layer])
