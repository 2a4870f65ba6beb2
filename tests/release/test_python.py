"""The names in `convserve.__all__`, and everything public that they return."""

import inspect
from collections.abc import Mapping

import numpy as np
import pytest
from PIL import Image

import convserve
from tests.release.facts import assert_still_offered
from tests.release.files import LABELS, noise

# Handles that a program passes back or ignores, and the graph's own layers.
OPAQUE = "picture", "nodes", "producers", "readers"
PLAIN = bool, int, float, str, type(None)


def signature(function, path):
    parameters = inspect.signature(function).parameters.values()
    yield f"{path}() needs {[p.name for p in parameters if p.default is p.empty and 'VAR' not in p.kind.name]}"
    for place, p in enumerate(parameters):
        default = "" if p.default is p.empty else f"={p.default!r}"
        if p.kind is not p.KEYWORD_ONLY:
            yield f"{path}() argument {place} is {p.name}"
        if default and p.kind is not p.POSITIONAL_ONLY:
            yield f"{path}() takes {p.name}{default}"


def surface(value, path, depth=4):
    """Types and signatures, but not the names or modules of convserve's own classes."""
    if isinstance(value, PLAIN):
        yield f"{path}: {next(kind for kind in PLAIN if isinstance(value, kind)).__name__}"
    elif isinstance(value, np.ndarray):
        yield f"{path}: {value.dtype} array of {value.ndim} axes"
    elif isinstance(value, list | tuple | Mapping):
        kind = next(kind for kind in (list, tuple, Mapping) if isinstance(value, kind))
        yield f"{path}: {kind.__name__}"
        for item in value.values() if kind is Mapping else value:
            yield from surface(item, f"{path}[]", depth)
    elif inspect.isroutine(value):
        yield from signature(value, path)
    else:
        yield path
        if depth and not path.endswith(OPAQUE):
            for name in dir(value):
                if name in OPAQUE:
                    yield f"{path}.{name}"
                elif not name.startswith("_"):
                    yield from surface(getattr(value, name), f"{path}.{name}", depth - 1)


@pytest.fixture
def model(folder):
    model = convserve.load(folder / "tiny", "cpu", max_batch_size=2, tune=False, check=False)
    yield model
    model.close()


def test_names_keep_their_signatures_and_attributes(model):
    prepared = model.prepare(noise())
    returned = {
        "load": convserve.load,
        "Model": model,
        "predict": model.predict([noise()]),
        "run": model.run({"input": np.zeros((3, 3, 64, 64))}),
        "summary": model.summary(2),
        "plan": model.plan(2),
        "prepare": prepared,
        "classify": model.classify([prepared], embedding=True, heatmap=True),
        "trace": model.trace(prepared),
        "crop": model.require_preprocessing().crop(30, 47),
    }
    facts = [f"__all__ has {name}" for name in convserve.__all__ if getattr(convserve, name)]
    facts += signature(convserve.Prediction, "Prediction")
    facts += signature(convserve.Model, "Model")
    for name, value in returned.items():
        facts += surface(value, name)
    assert_still_offered("python", facts)


def test_every_way_to_classify_agrees(model, folder):
    path = folder / "photos/a.png"
    assert isinstance(model, convserve.Model)
    assert (model.name, model.device, model.classes, model.backend.max_batch_size) == ("tiny", "cpu", 6, 2)
    assert model.checkpoint.labels == tuple(LABELS)
    assert model.require_preprocessing() == model.checkpoint.preprocessing
    assert model.require(top_k=6, embedding=True, heatmap=True) is None

    (best,) = model.predict(path)
    assert len(best) == 5
    assert best[0] in {convserve.Prediction(best[0].index, LABELS[best[0].index], max(p.score for p in best))}
    expected = pytest.approx({p.index: p.score for p in best}, abs=1e-6)
    good, bad = model.prepare_all([path, b"junk"])
    assert isinstance(bad, convserve.InputError)
    with Image.open(path) as image:
        answers = model.predict(iter([str(path), path.read_bytes(), image]))
    answers += (result.predictions for result in model.classify([good, model.prepare(noise())]))
    assert [{p.index: p.score for p in answer} for answer in answers] == [expected] * 5
    assert len(model.predict([path], top_k=99)[0]) == 6
    assert len(model.trace(good).chrome()["traceEvents"]) > 0
    for table in (model.summary(), model.plan(), model.trace(good)):
        assert len(str(table).splitlines()) > 3


def test_the_backend_runs_pictures_and_tensors(model):
    backend = model.backend
    picture = backend.prepare(*model.require_preprocessing().begin(noise()))
    logits = backend.run_pictures([picture, model.prepare(noise()).picture])["logits"]
    assert logits.argmax(1).tolist() == [model.predict(noise())[0][0].index] * 2
    inputs = {"input": np.ones((2, 3, 64, 64), np.float32)}
    assert model.check_inputs(inputs) == 2
    np.testing.assert_array_equal(backend.run(inputs)["logits"], model.run(inputs)["logits"])
    assert backend.trace(picture)[0].layers


def test_failures_keep_their_classes(model, folder):
    flat = convserve.load(str(folder / "plain, flat.onnx"), device="cpu")
    assert issubclass(convserve.InputError, ValueError)
    for call in (
        lambda: model.predict([b"junk"]),
        lambda: model.predict([folder / "absent.jpg"]),
        lambda: model.require(top_k=7),
        lambda: model.run({"other": [1]}),
        lambda: model.check_inputs({"input": np.zeros((1, 3))}),
        lambda: flat.predict([noise()]),
        flat.require_preprocessing,
    ):
        with pytest.raises(convserve.InputError):
            call()
    with pytest.raises(convserve.ModelError):
        convserve.load(folder / "absent.onnx", "cpu")
    with pytest.raises(RuntimeError):
        convserve.load(folder / "nan.onnx", "cpu").predict([noise()])
    model.close()
    with pytest.raises(RuntimeError):
        model.predict([noise()])
