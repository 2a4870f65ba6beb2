"""The forms in which `predict` takes its arguments and gives its answers."""

import csv
import io
import json

import numpy as np
import onnx
import onnx.parser
import pytest
from PIL import Image

import convserve
from convserve.service.cli import main

RED, BLUE = np.full((4, 4, 3), (200, 90, 0), np.uint8), np.full((4, 4, 3), (90, 0, 200), np.uint8)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Has a model whose logits are a picture's mean colour, with transformers' files beside it."""
    text = """
        <ir_version: 8, opset_import: ["" : 17]>
        colour (float[N, 3, H, W] x) => (float[N, 3] logits) {
            logits = ReduceMean <axes = [2, 3], keepdims = 0> (x)
        }
    """
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(text), "model.onnx")
    config = {
        "architectures": ["ViTForImageClassification"],
        "id2label": {0: "=1+1", 1: "green", 2: 'blue, "navy"'},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    processor = {"image_processor_type": "ViTImageProcessor", "size": 4, "image_std": 0.25}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    Image.fromarray(RED).save("@red.png")
    Image.fromarray(BLUE).save("blue.png")
    return tmp_path


def test_csv_has_a_row_for_each_class_and_flags_may_stand_between_images(folder, capsys):
    assert (
        main(["predict", "model.onnx", "@red.png", "--csv", "--top-k", "1", "blue.png", "--device", "cpu"])
        == 0
    )
    header, *rows = csv.reader(io.StringIO(capsys.readouterr().out))
    assert header == ["file", "index", "label", "score"]
    assert [row[:3] for row in rows] == [["'@red.png", "0", "'=1+1"], ["blue.png", "2", 'blue, "navy"']]
    powers = np.exp((RED[0, 0] / 255 - 0.5) / 0.25)
    assert [float(row[3]) for row in rows] == pytest.approx([powers[0] / powers.sum()] * 2, abs=1e-5)


def test_an_unknown_flag_between_images_is_still_refused(folder):
    with pytest.raises(SystemExit, match="2"):
        main(["predict", "model.onnx", "blue.png", "--cvs", "blue.png"])


def test_python_takes_arrays_alone_listed_or_stacked(folder):
    model = convserve.load("model.onnx", "cpu")
    expected = model.predict(["@red.png", "blue.png"])
    assert model.predict([RED, BLUE]) == model.predict(np.stack([RED, BLUE])) == expected
    assert model.predict(RED) == expected[:1]
    for wrong in (RED / 255, RED.transpose(2, 0, 1)[..., :2]):
        with pytest.raises(convserve.InputError, match=r"must be uint8 \[height, width, 3\]"):
            model.predict([wrong])


def test_a_processor_that_cannot_be_followed_costs_only_the_photos(folder):
    (folder / "preprocessor_config.json").write_text('{"image_processor_type": "OddImageProcessor"}')
    model = convserve.load("model.onnx", "cpu", input_size=(3, 4, 4))
    assert model.run({"x": np.ones((1, 3, 4, 4))})["logits"].tolist() == [[1, 1, 1]]
    with pytest.raises(convserve.InputError, match="OddImageProcessor"):
        model.predict([RED])
