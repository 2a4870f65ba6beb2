"""What is settled from a transformers model's configuration alone, without torch or weights."""

import json
import sys

import pytest

from convserve.engine.errors import ModelError
from convserve.models.formats import converted
from convserve.models.formats.readers import open_model_files, read_checkpoint
from convserve.service.cli import main
from tests.models.onnx.files import save

VIT = {
    "model_type": "vit",
    "architectures": ["ViTForImageClassification"],
    "id2label": {"0": "a", "1": "b", "2": "c"},
}
CLIP = {"model_type": "clip", "architectures": ["CLIPModel"], "text_config": {}, "vision_config": {}}
PROCESSOR = {"image_processor_type": "ViTImageProcessor"}


def without_weights(folder, config, processor=PROCESSOR):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if processor:
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


@pytest.fixture
def refusal(monkeypatch, tmp_path, capsys):
    """Runs `convert` where the extra seems to be installed, but the modules that import torch cannot be imported."""
    monkeypatch.setattr(converted, "can_convert", lambda: True)
    monkeypatch.setitem(sys.modules, "convserve.models.convert.export", None)
    monkeypatch.chdir(tmp_path)

    def refusal(source, *flags):
        assert main(["convert", str(source), "--output", "out", *flags]) == 1
        return capsys.readouterr().err

    return refusal


@pytest.mark.parametrize(
    ("changes", "processor", "complaint"),
    [
        ({"architectures": ["ViTForMaskedImageModeling"]}, PROCESSOR, "only these convert"),
        ({"quantization_config": {}}, PROCESSOR, "its weights are quantised"),
        ({"num_channels": 13}, PROCESSOR, "its input has 13 channels"),
        (
            {"model_type": "vitmatte", "architectures": ["VitMatteForImageMatting"]},
            PROCESSOR,
            "needs a trimap",
        ),
        ({"architectures": ["OwlViTForObjectDetection"], "text_config": {}}, PROCESSOR, "needs text"),
        ({}, None, "it has no preprocessor_config.json"),
        (
            {},
            PROCESSOR | {"size": {"max_pixels": 9}},
            "size in preprocessor_config.json is {'max_pixels': 9}",
        ),
    ],
)
def test_a_model_that_cannot_convert_is_refused_by_its_configuration(
    tmp_path, refusal, changes, processor, complaint
):
    folder = without_weights(tmp_path / "model", VIT | changes, processor)
    assert complaint in refusal(folder)
    with pytest.raises(ModelError) as error:
        read_checkpoint(folder, convert=True)
    assert complaint in str(error.value)


@pytest.mark.parametrize(
    ("config", "labels", "flags", "complaint"),
    [
        (VIT, "ant\nbee", (), "has 2 labels, and the model has 3 classes"),
        (VIT | {"architectures": ["ViTModel"]}, "ant", (), "takes no --labels"),
        (VIT, "ant\nbee\ncat", ("--template", "a {}"), "--template goes with --labels"),
        (VIT, None, ("--input-size", "1,8,8"), "it takes 3 channels"),
        (CLIP, None, ("--template", "a {}"), "--template goes with --labels"),
        (CLIP, "ant\nbee", ("--template", "a photo"), "has no {} for the label"),
        (CLIP, "ant", (), "scores labels against each other"),
        (CLIP, "\n", (), "lists no labels"),
    ],
)
def test_flags_that_do_not_suit_the_model_are_refused(tmp_path, refusal, config, labels, flags, complaint):
    if labels:
        (tmp_path / "labels.txt").write_text(labels)
        flags += "--labels", "labels.txt"
    assert complaint in refusal(without_weights(tmp_path / "model", config), *flags)


def test_a_trainers_output_folder_means_its_last_checkpoint(tmp_path):
    for step in (500, 1000, 90):
        without_weights(tmp_path / f"checkpoint-{step}", VIT, None)
    (tmp_path / "checkpoint-2000").mkdir()  # one that is only now being saved
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    files = open_model_files(tmp_path)
    assert files.find("config.json") == tmp_path / "checkpoint-1000/config.json"
    assert files.find("preprocessor_config.json") == tmp_path / "preprocessor_config.json"
    without_weights(tmp_path, VIT)  # as Trainer.save_model does at the end
    assert open_model_files(tmp_path).find("config.json") == tmp_path / "config.json"


@pytest.mark.parametrize(
    ("model_type", "processor", "columns", "scores", "size"),
    [("yolos", "Yolos", 4, "softmax", (736, 1328)), ("rt_detr", "RTDetr", 3, "sigmoid", (640, 640))],
)
def test_an_optimum_detector_needs_no_settings(tmp_path, model_type, processor, columns, scores, size):
    config = VIT | {"model_type": model_type, "architectures": [f"{processor}ForObjectDetection"]}
    without_weights(tmp_path, config, {"image_processor_type": f"{processor}ImageProcessor"})
    body = "p = GlobalMaxPool(x) r = Reshape(p, rows) y = Tile(r, wide) pred_boxes = Tile(r, four)"
    shapes = {"rows": [-1, 3, 1], "wide": [1, 1, columns], "four": [1, 1, 4]}
    checkpoint = read_checkpoint(save(tmp_path, body, "float[N,3,H,W] x", "y pred_boxes", **shapes))
    assert (checkpoint.task, checkpoint.scores, checkpoint.labels) == ("detection", scores, ("a", "b", "c"))
    assert checkpoint.preprocessing.crop(1080, 1920).size == size


@pytest.mark.parametrize(
    "processor",
    [
        {"image_processor_type": "MyImageProcessor"},
        {"image_processor_type": "DetrImageProcessor", "pad_size": [9, 9]},
    ],
)
def test_an_optimum_export_takes_no_photos_by_a_processor_that_needs_transformers(tmp_path, processor):
    without_weights(tmp_path, {}, processor)
    checkpoint = read_checkpoint(save(tmp_path, "y = GlobalMaxPool(x)", "float[N,3,8,8] x"))
    assert checkpoint.preprocessing is None
    assert "run `convserve convert`" in checkpoint.why_no_images
