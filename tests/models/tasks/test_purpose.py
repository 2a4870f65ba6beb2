"""Which task a model's files name or suggest, and what embedders and regressions answer."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import convserve
from tests.models.checkpoints import save_tiny_mobilenet, save_tiny_resnet
from tests.models.runners import runner_of
from tests.models.tasks.tiny import NAMES, painted, save

PLAIN = {"mean": 0, "std": 1}
PHOTO = painted((32, 32), red=(0, 0, 32, 8), green=(0, 8, 32, 32))
POOLED = np.array([0.25, 0.75, 0])
SOFTMAX = np.exp(POOLED) / np.exp(POOLED).sum()
POOL = "g = GlobalAveragePool(x) f = Flatten(g)"
NORMALIZE = "n = ReduceL2<axes=[1]>(f) c = Clip(n, tiny) s = Shape(f) e = Expand(c, s) y = Div(f, e)"
CASES = Path("../shared/cases")


def load(folder, ending, settings=PLAIN, **options):
    constants = {"tiny": 1e-12, "two": 2.0, "first": np.eye(3, 2)}
    return convserve.load(save(folder, f"{POOL} {ending}", settings, **options, **constants), "cpu")


def scores(model):
    return [each.score for each in sorted(model.predict([PHOTO])[0], key=lambda each: each.index)]


@pytest.mark.parametrize(
    ("ending", "output", "settings", "task", "assumed"),
    [
        ("y = Relu(f)", "y", {}, "classification", True),
        ("y = Relu(f)", "y", {"labels": ["a", "b", "c"]}, "classification", False),
        ("y = Softmax(f)", "y", {}, "classification", False),
        ("logits = Relu(f)", "logits", {}, "classification", False),
        (NORMALIZE, "y", {}, "embedding", True),
        (NORMALIZE, "y", {"scores": "softmax"}, "classification", False),
        ("embedding = Relu(f)", "embedding", {}, "embedding", True),
        ("h = Relu(x) pooler_output = Relu(f)", "h pooler_output", {}, "embedding", True),
        ("y = Relu(f)", "y", {"task": "embedding"}, "embedding", False),
    ],
)
def test_a_task_that_is_not_evident_is_said_to_be_assumed(
    tmp_path, caplog, ending, output, settings, task, assumed
):
    model = load(tmp_path, ending, PLAIN | settings, outputs=output)
    (result,) = runner_of(model).predict_each([PHOTO], runner_of(model).task.options())
    assert (runner_of(model).task.name, bool(result.warnings)) == (task, assumed)
    for said in (*result.warnings, caplog.text) if assumed else ():
        assert f"assumed to be {task}" in said
        assert 'set "task" in model.convserve.json' in said


def test_an_embedder_gives_its_own_output_and_a_classifier_its_pool(tmp_path):
    unit = POOLED / np.linalg.norm(POOLED)
    embedder = load(tmp_path, NORMALIZE)
    np.testing.assert_allclose(embedder.embed([PHOTO] * 2), np.float32([unit] * 2), 1e-6, strict=True)
    np.testing.assert_allclose(embedder.predict(PHOTO), [unit], 1e-6)
    assert embedder.embed([]).shape == (0, 3)
    np.testing.assert_allclose(load(tmp_path, "y = MatMul(f, first)").embed(PHOTO), [POOLED], 1e-6)


@pytest.mark.parametrize("save_timm", [save_tiny_resnet, save_tiny_mobilenet])
def test_a_timm_model_without_its_classifier_gives_what_that_would_read(tmp_path, save_timm):
    save_timm(tmp_path)
    logits = convserve.load(tmp_path, "cpu").predict([PHOTO], top_k=10)[0]
    weights = load_file(tmp_path / "model.safetensors")
    weight, bias = (
        weights.pop(name)
        for kind in ("weight", "bias")
        for name in (f"fc.{kind}", f"classifier.{kind}")
        if name in weights
    )
    save_file(weights, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_classes": 0}))
    (features,) = convserve.load(tmp_path, "cpu").embed([PHOTO])
    powers = np.exp(weight @ features + bias)
    np.testing.assert_allclose([each.score for each in logits], np.sort(powers / powers.sum())[::-1], 1e-4)


def test_a_regression_gives_every_raw_value_in_order(tmp_path):
    model = load(tmp_path, "y = Mul(f, two)", PLAIN | {"task": "regression", "labels": ["a", "b", "c"]})
    assert [(each.label, each.score) for each in model.predict([PHOTO], 1)[0]] == [
        ("a", 0.5),
        ("b", 1.5),
        ("c", 0),
    ]


@pytest.mark.parametrize(
    ("settings", "classes"), [({}, 2), ({"output": "other"}, 3), ({"labels": ["a", "b", "c"]}, 3)]
)
def test_the_logits_are_scored_unless_the_settings_mean_another_output(tmp_path, settings, classes):
    model = load(
        tmp_path, "other = Relu(f) logits = MatMul(f, first)", PLAIN | settings, outputs="other logits"
    )
    np.testing.assert_allclose(scores(model), SOFTMAX[:classes] / SOFTMAX[:classes].sum(), 1e-5)
    assert list(model.run({"x": np.zeros((1, 3, 32, 32))})) == ["other", "logits"]


def test_an_ultralytics_classifier_needs_no_settings_file(tmp_path):
    model = load(tmp_path, "y = Softmax(f)", None, metadata={"task": "classify", "names": NAMES})
    assert model.predict([PHOTO])[0][0] == convserve.Prediction(1, "green", pytest.approx(SOFTMAX[1]))


@pytest.mark.parametrize("names", ["__import__('os')", "{", "[" * 999, "7"])
def test_metadata_that_is_not_ultralytics_is_ignored(tmp_path, names):
    model = load(tmp_path, "y = Softmax(f)", metadata={"task": "detect", "names": names})
    assert runner_of(model).task.labels == ("0", "1", "2")


@pytest.mark.skipif(not CASES.exists(), reason="needs the shared cases")
@pytest.mark.parametrize(
    "case",
    [
        "regression-head-gets-sigmoid",
        "averaged-softmax-gets-a-second",
        "features-first-scored-as-classes",
        "ultralytics-names-in-metadata",
    ],
)
def test_files_that_people_have_reported_get_their_makers_answers(case):
    expected = json.loads((CASES / "expected.json").read_text())[case]
    best = convserve.load(CASES / case / expected["model"], "cpu").predict(CASES / case / expected["image"])[
        0
    ][0]
    assert (best.label, best.score) == (expected["label"], pytest.approx(expected["score"], abs=1e-3))
