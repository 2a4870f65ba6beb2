"""Embeddings, heat maps and traces."""

import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image

import convserve
from convserve.engine.ops import (
    GLOBAL_AVERAGE,
    RELU,
    Activation,
    Arithmetic,
    Conv,
    Linear,
    Pool,
    Reshape,
    Softmax,
)
from convserve.engine.tracer import Tracer
from convserve.engine.window import Window
from convserve.models.tasks.classification import TOP
from convserve.models.tasks.head import find_head
from tests.models.accuracy import assert_close, preprocess
from tests.models.checkpoints import save_tiny_resnet
from tests.models.onnx import files
from tests.models.runners import classify, runner_of
from tests.models.test_model import UNCHANGED, chain, photos

WEIGHT = np.array([[1, -1, 0], [-1, 1, 0]], np.float32)  # red or green?
FLATTEN, CLASSIFIER = Reshape((1, 3)), Linear(WEIGHT, None)


def constant(operator, *values):
    return Arithmetic(operator, np.array([values], np.float32))


@pytest.mark.parametrize(
    "head",
    [
        (GLOBAL_AVERAGE, FLATTEN, CLASSIFIER),
        (Pool("Avg", Window((4, 4))), FLATTEN, CLASSIFIER, Activation("Sigmoid")),
        (GLOBAL_AVERAGE, Conv(WEIGHT[..., None, None], None, Window((1, 1)))),
        (GLOBAL_AVERAGE, FLATTEN, constant("Mul", 0.8), CLASSIFIER, constant("Add", 1, 1), Softmax(1)),
    ],
    ids=["linear", "window", "convolution", "exported"],
)
def test_each_heat_map_lies_on_its_images_top_class(head):
    model = chain(*head)
    pixels = np.zeros((2, 4, 4, 3), np.uint8)
    pixels[0, 0, 3, 0], pixels[0, 1, 1, 0], pixels[1, 2, 0, 1] = 255, 51, 255
    results = classify(
        model,
        [runner_of(model).prepare(Image.fromarray(each)) for each in pixels],
        embedding=True,
        heatmap=True,
    )
    for index, result in enumerate(results):
        assert result.predictions[0].index == index
        np.testing.assert_allclose(result.heatmap.values, pixels[index, ..., index] / 255, atol=1e-6)
        np.testing.assert_allclose(result.embedding, pixels[index].mean((0, 1)) / 255, atol=1e-6)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_what_speaks_against_a_class_is_as_cold_as_the_background(device, request, tmp_path):
    if device == "cuda":
        request.getfixturevalue("gpu")
    body = "a = Conv(x, same) b = GlobalAveragePool(a) c = Flatten(b) d = Add(c, shift) y = Gemm(d, weight)"
    same = np.eye(3)[..., None, None]
    path = files.save(tmp_path, body, "float[N,3,4,4] x", same=same, shift=[0.5, 0, 0], weight=WEIGHT.T)
    path.with_suffix(".convserve.json").write_text('{"mean": 0, "std": 1, "labels": ["red", "green"]}')
    photo = np.zeros((4, 4, 3), np.uint8)
    photo[0, 0, 0], photo[1, 1, 0], photo[3, 3, 1] = 255, 51, 255
    with closing(convserve.load(path, device, tune=False, check=False, jpeg="host")) as model:
        (result,) = classify(model, [runner_of(model).prepare(Image.fromarray(photo))], heatmap=True)
        red, absent = model.explain([photo, photo * np.uint8([0, 1, 1])], "red")
    np.testing.assert_allclose(result.heatmap.values, photo[..., 0] / 255, atol=1e-3)
    np.testing.assert_allclose(red.values, photo[..., 0] / 255, atol=1e-3)
    assert red.range == pytest.approx((0, 1 / 16), 1e-3)
    assert (absent.range, absent.values.any()) == ((0, 0), False)


def test_a_featureless_map_is_zero_and_nothing_is_given_unasked():
    model = chain(GLOBAL_AVERAGE, FLATTEN, CLASSIFIER)
    batch = [runner_of(model).prepare(Image.new("RGB", (4, 4), "red"))]
    assert classify(model, batch, heatmap=True)[0].heatmap.values == [[0] * 4] * 4
    (plain,) = classify(model, batch)
    assert (plain.embedding, plain.heatmap) == (None, None)
    assert list(model.run({"input": np.zeros((1, 3, 4, 4))})) == ["output"]


@pytest.mark.parametrize(
    ("fit", "box"),
    [("cover", (0, 0.25, 1, 0.75)), ("squash", (0, 0, 1, 1)), ("contain", (-0.5, 0, 1.5, 1))],
)
def test_the_box_is_the_crop_of_the_upright_photo(fit, box):
    model = chain(GLOBAL_AVERAGE, FLATTEN, CLASSIFIER, preprocessing=replace(UNCHANGED, fit=fit))
    (portrait,) = photos(1, size=(80, 40))
    portrait.getexif()[ExifTags.Base.Orientation] = 6
    assert classify(model, [runner_of(model).prepare(portrait)], heatmap=True)[0].heatmap.box == box


@pytest.mark.parametrize(
    "layers",
    [(CLASSIFIER, RELU, Linear(WEIGHT[:, :2], None)), (RELU, CLASSIFIER), (CLASSIFIER, constant("Mul", -1))],
)
def test_a_deeper_head_has_an_embedding_but_no_heat_map(layers):
    model = chain(GLOBAL_AVERAGE, FLATTEN, *layers)
    assert classify(model, [runner_of(model).prepare(*photos(1))], embedding=True)[0].embedding.shape == (3,)
    with pytest.raises(convserve.InputError, match="not a global pool followed by one linear layer"):
        runner_of(model).task.options(heatmap=True)


def test_a_head_without_a_pool_has_no_embedding():
    model = chain(Reshape((1, 48)), Linear(np.ones((2, 48), np.float32), None))
    with pytest.raises(convserve.InputError, match="no global pool"):
        runner_of(model).task.options(embedding=True)


def test_a_squeeze_and_excite_gate_is_not_taken_for_the_head():
    tracer = Tracer()
    x = tracer.input("input", (1, 3, 4, 4))
    gated = tracer.apply("gate", Arithmetic("Mul"), x, tracer.apply("squeeze", GLOBAL_AVERAGE, x))
    assert find_head(tracer.graph({"output": tracer.apply("flatten", Reshape((1, 48)), gated)})) is None


@pytest.mark.oracle
@pytest.mark.parametrize(("device", "tolerance"), [("cpu", 1e-4), ("cuda", 5e-3)])
@pytest.mark.parametrize("name", ["resnet18", "mobilenetv2_035"])
def test_embeddings_and_heat_maps_match_torch(name, device, tolerance, tmp_path):
    torch = pytest.importorskip("torch")
    from benchmarks.random_weights import random_timm_model, save

    network, images = random_timm_model(name, num_classes=10), photos(2, size=(150, 120))
    folder = save(network, tmp_path)
    with closing(convserve.load(folder, device, input_size=(3, 96, 96), tune=False)) as model:
        results = classify(
            model, [runner_of(model).prepare(image) for image in images], embedding=True, heatmap=True
        )
    with torch.no_grad():
        features = network.forward_features(
            torch.from_numpy(preprocess(runner_of(model).checkpoint.preprocessing, images))
        )
        embeddings = network.forward_head(features, pre_logits=True).numpy()
        classifier = network.get_classifier()
        logits_by_position = classifier(features.permute(0, 2, 3, 1)).numpy()
        bias = classifier.bias.detach().numpy()
    assert_close(np.stack([result.embedding for result in results]), embeddings, tolerance)
    for result, logits in zip(results, logits_by_position, strict=True):
        shares = (logits - bias)[..., logits.mean((0, 1)).argmax()]
        top = shares.clip(min=0)
        # The stretch to [0, 1] magnifies an error in the shares by their size over the map's range.
        allowed = tolerance * np.abs(shares).max() / np.ptp(top)
        assert allowed < 0.05
        np.testing.assert_allclose(
            result.heatmap.values, (top - top.min()) / np.ptp(top), rtol=0, atol=allowed
        )


def test_a_trace_covers_every_layer_as_a_table_and_as_a_timeline(tmp_path):
    model = convserve.load(save_tiny_resnet(tmp_path), "cpu")
    trace = runner_of(model).trace_source(*photos(1))
    layers = [*(node.name for node in runner_of(model).checkpoint.graph.nodes), TOP]
    header, *rows, total = str(trace).splitlines()
    assert header.split() == ["ms", "Share", "MACs", "Bytes", "Output", "Type", "Layers"]
    assert [row.split()[-1] for row in rows] == layers
    assert total.endswith(f"ms in {len(layers)} steps")
    events = json.loads(json.dumps(trace.chrome()))["traceEvents"]
    assert [(event["name"], event["ph"]) for event in events] == [(layer, "X") for layer in layers]
    assert [event["dur"] for event in events] == pytest.approx([1000 * step.ms for step in trace.steps])
