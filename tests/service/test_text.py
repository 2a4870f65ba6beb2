"""A text detector and a recogniser, each alone, through the server and the commands."""

import json

import pytest

from convserve.service.cli import main
from tests.models.tasks.tiny import turned
from tests.models.tasks.tiny_text import marks, recognizer, stripes, text_detector
from tests.service.servers import ServerThread

PAGE = marks((128, 96), (30, 30, 69, 39))
LINE = {
    "index": 0,
    "label": "text",
    "score": pytest.approx(0.885, abs=1e-3),
    "box": [24, 24, 76, 46],
    "polygon": [[24, 24], [76, 24], [76, 46], [24, 46]],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    text_detector(folder, {"keep_shape": {"multiple": 32}})
    recognizer(folder)
    PAGE.save(folder / "page.png")
    stripes("rr-rg b").save(folder / "line.png")
    return folder


def test_a_server_finds_lines_and_reads_them(folder):
    with ServerThread(*folder.glob("*.onnx")) as server:

        def result(photo, model, **query):
            return server.predict(turned(photo), model, **query).raise_for_status().json()["results"][0]

        assert result(PAGE, "lines") == {"size": [128, 96], "detections": [LINE]}
        assert result(PAGE, "lines", threshold=0.9)["detections"] == []
        assert result(marks((64, 64)), "lines")["detections"] == []
        read = result(stripes("rgb" * 20), "reader")
    assert read == {"size": [480, 48], "text": "rgb" * 20, "score": pytest.approx(0.982, abs=1e-3)}


def test_predict_prints_the_text(folder, capsys):
    arguments = ["predict", str(folder / "reader.onnx"), str(folder / "line.png"), "--device=cpu"]
    assert main(arguments) == 0
    assert "98.20%  rrg b" in capsys.readouterr().out
    assert main([*arguments, "--json"]) == 0
    assert '"text": "rrg b"' in json.dumps(json.loads(capsys.readouterr().out))


@pytest.mark.parametrize("name", ["lines", "reader"])
def test_quantize_refuses_them(folder, tmp_path, capsys, name):
    model, photo = folder / f"{name}.onnx", folder / "page.png"
    assert main(["quantize", str(model), str(photo), f"--output={tmp_path / 'int8'}", "--device=cpu"]) != 0
    assert "are not quantised" in capsys.readouterr().err
