"""The Python API as the manual of release 932a6cf shows it."""

import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import convserve
from tests.release.files import LABELS, YOLO_HEAD, noise, save_constant, save_onnx


@pytest.fixture
def model(folder):
    model = convserve.load(folder / "tiny", device="cpu", max_batch_size=2, tune=False, check=False)
    yield model
    model.close()


def load_mirror(folder, settings, operators=("Flatten",), shape=(3, 2, 2), outputs=12):
    """A model whose output is its own input."""
    path = save_onnx(folder / "mirror.onnx", operators, shape, outputs, {"mean": 0, "std": 1} | settings)
    return convserve.load(path, "cpu")


def test_load_takes_its_options_by_name(folder):
    options = {"max_batch_size": 1, "tune": False, "check": False, "precision": "fp32", "jpeg": "host"}
    model = convserve.load(str(folder / "tiny"), "cpu", input_size=(3, 32, 32), convert=False, **options)
    assert isinstance(model, convserve.Model)
    assert model.run({"input": np.zeros((3, 3, 32, 32))})["logits"].shape == (3, len(LABELS))


def test_every_form_of_an_image_gives_the_same_predictions_on_any_thread(model, folder):
    path = folder / "photos/a.png"
    (best,) = model.predict([path], top_k=5)
    assert len(best) == 5
    assert best[0] == convserve.Prediction(best[0].index, LABELS[best[0].index], max(p.score for p in best))
    expected = pytest.approx({p.index: p.score for p in best}, abs=1e-6)
    with Image.open(path) as image, ThreadPoolExecutor(1) as thread:
        results = thread.submit(
            model.predict, [str(path), path.read_bytes(), image, np.asarray(noise())]
        ).result()
    assert [{p.index: p.score for p in result} for result in results] == [expected] * 4
    assert len(model.predict([path], top_k=99)[0]) == 6


def test_a_regression_gives_each_value_and_an_embedder_its_vector(tmp_path):
    photo = noise(2, 2)
    values = np.asarray(photo).transpose(2, 0, 1).ravel() / 255
    (predictions,) = load_mirror(tmp_path, {"task": "regression"}).predict([photo])
    assert [(p.index, p.label) for p in predictions] == [(index, str(index)) for index in range(12)]
    np.testing.assert_allclose([p.score for p in predictions], values, atol=1e-6)
    embedder = load_mirror(tmp_path, {"task": "embedding"})
    np.testing.assert_allclose(embedder.predict([photo])[0], values, atol=1e-6)
    np.testing.assert_allclose(embedder.embed([photo]), [values], atol=1e-6)


def test_a_detector_gives_boxes_and_takes_its_options(tmp_path):
    settings = {"layout": "yolov8", "labels": ["hen", "wren"]}
    model = convserve.load(save_constant(tmp_path / "boxes.onnx", YOLO_HEAD, settings), "cpu")

    def found(**options):
        (detections,) = model.predict([noise(128, 128)], **options)
        return [(each.index, each.label, round(each.score, 3), list(each.box)) for each in detections]

    hen, wren = (0, "hen", 0.9, [12, 12, 52, 52]), (1, "wren", 0.4, [88, 88, 104, 104])
    assert found() == [hen, wren]
    assert found(threshold=0.5) == found(max_detections=1) == [hen]
    assert len(found(iou=0.95)) == 3


def test_a_segmenter_gives_pixels_and_segments_and_takes_a_threshold(tmp_path):
    scores = np.full((1, 1, 64, 64), 0.1)
    scores[..., 16:] = 0.7
    settings = {"task": "segmentation", "mean": 0, "std": 1, "scores": "none", "labels": ["ink"]}
    model = convserve.load(save_constant(tmp_path / "mask.onnx", scores, settings), "cpu")
    (result,) = model.predict([noise(64, 64)])
    np.testing.assert_array_equal(result.pixels, scores[0, 0] > 0.5)
    assert [(s.index, s.label, s.fraction) for s in result.segments] == [
        (1, "ink", 0.75),
        (0, "background", 0.25),
    ]
    assert not model.predict([noise(64, 64)], threshold=0.8)[0].pixels.any()


def test_a_classifier_gives_embeddings_layers_gradients_and_a_summary(model):
    embeddings = model.embed([noise(), noise(seed=1)])
    assert (embeddings.dtype, embeddings.shape) == (np.float32, (2, 8))
    assert model.activations([noise()], ["layer3"])[0]["layer3"].shape == (8, 4, 4)
    x = np.ones((2, 3, 64, 64))
    outputs = model.run({"input": x}, layers=["layer3"])
    assert {name: array.shape for name, array in outputs.items()} == {
        "layer3": (2, 8, 4, 4),
        "logits": (2, 6),
    }
    gradients = model.gradients({"input": x}, {"logits": np.ones((2, 6))}, wrt=["input", "layer3"])
    assert (gradients["input"].shape, gradients["layer3"].shape) == (x.shape, (2, 8, 4, 4))
    assert "layer3.0.conv1" in str(model.summary())


def test_explain_takes_a_target_a_layer_and_a_method(model):
    (found,) = model.explain([noise()], target="owl", layer="layer3", method="gradcam")
    assert (found.index, found.label, found.method, tuple(found.size)) == (2, "owl", "gradcam", (47, 30))
    assert found.layer.startswith("layer3")
    assert (np.shape(found.values), len(found.range), len(found.box)) == ((4, 4), 2, 4)
    (saliency,) = model.explain([noise()], target=1, method="saliency")
    assert (saliency.label, np.shape(saliency.values)) == ("wren", (64, 64))


def test_warnings_go_to_the_convserve_logger(tmp_path, caplog):
    with caplog.at_level(logging.WARNING, "convserve"):
        load_mirror(tmp_path, {})
    assert any(
        record.name.startswith("convserve") and "assumed" in record.message for record in caplog.records
    )


def test_failures_keep_their_classes(model, folder):
    flat = convserve.load(str(folder / "plain, flat.onnx"), device="cpu")
    assert issubclass(convserve.InputError, ValueError)
    for call in (
        lambda: model.predict([b"junk"]),
        lambda: model.predict([folder / "absent.jpg"]),
        lambda: model.run({"other": [1]}),
        lambda: model.run({"input": np.zeros((1, 3))}),
        lambda: flat.predict([noise()]),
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
