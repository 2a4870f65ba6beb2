"""`convserve eval`, with a model whose class is a picture's strongest colour."""

import json

import onnx
import onnx.parser
import pytest
from PIL import Image

from convserve.service.cli import main

RED, GREEN, BLUE = (200, 90, 0), (0, 200, 90), (90, 0, 200)


@pytest.fixture
def evaluate(tmp_path, capsys):
    text = """
        <ir_version: 8, opset_import: ["" : 17]>
        colour (float[N, 3, 4, 4] x) => (float[N, 3] logits) {
            logits = ReduceMean <axes = [2, 3], keepdims = 0> (x)
        }
    """
    onnx.save(onnx.parser.parse_model(text), tmp_path / "colour.onnx")
    settings = {"mean": 0, "std": 1, "labels": ["red, scarlet", "sea green", "blue"]}
    (tmp_path / "colour.convserve.json").write_text(json.dumps(settings))

    def run(folders, *flags):
        (tmp_path / "photos").mkdir(exist_ok=True)
        for name, colours in folders.items():
            (tmp_path / "photos" / name).mkdir(exist_ok=True)
            for number, colour in enumerate(colours):
                path = tmp_path / "photos" / name / f"{number}.png"
                Image.new("RGB", (4, 4), colour).save(path) if colour else path.touch()
        status = main(
            ["eval", str(tmp_path / "colour.onnx"), str(tmp_path / "photos"), "--device=cpu", *flags]
        )
        return status, *capsys.readouterr()

    return run


def test_it_gives_the_shares_the_worst_classes_and_the_commonest_confusions(evaluate):
    folders = {"scarlet": [RED, RED, BLUE, None], "Sea_Green": [RED, RED, GREEN], "2": [BLUE]}
    status, out, err = evaluate(folders, "--json")
    assert (status, "3.png: the file is empty" in err) == (1, True)
    assert json.loads(out) == {
        "images": 7,
        "skipped": 1,
        "top_1": 4 / 7,
        "top_5": 1,
        "classes": [
            {"index": 1, "label": "sea green", "images": 3, "top_1": 1 / 3},
            {"index": 0, "label": "red, scarlet", "images": 3, "top_1": 2 / 3},
            {"index": 2, "label": "blue", "images": 1, "top_1": 1},
        ],
        "confusions": [
            {"actual": "sea green", "predicted": "red, scarlet", "images": 2},
            {"actual": "red, scarlet", "predicted": "blue", "images": 1},
        ],
    }
    lines = [" ".join(line.split()) for line in evaluate(folders)[1].splitlines()]
    assert {
        "Top-1 57.14%, top-5 100.00%, on 7 images",
        "sea green 3 33.3%",
        "sea green red, scarlet 2",
    } < set(lines)


def test_folders_that_match_no_label_are_taken_in_order_with_a_notice(evaluate):
    status, out, err = evaluate({"n03": [BLUE], "n01": [RED], "n02": [GREEN]})
    assert (status, out) == (0, "Top-1 100.00%, top-5 100.00%, on 3 images\n")
    assert "sorted order" in err


@pytest.mark.parametrize(
    ("folders", "complaint"),
    [
        ({}, "has no subfolder with images"),
        ({"red": [RED], "teal": [GREEN], "blue": [BLUE]}, "the subfolder 'teal' is not a class of the model"),
        ({"red": [None]}, "could be read"),
    ],
)
def test_a_folder_that_cannot_be_scored_is_refused(evaluate, folders, complaint):
    status, out, err = evaluate(folders)
    assert (status, out, complaint in err) == (1, "", True)
