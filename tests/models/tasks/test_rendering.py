"""Every task's result renders itself, for a caller that doesn't know the task."""

import json

import numpy as np
import pytest

import convserve
from convserve.service.cli.terminal import json_line
from tests.models.runners import runner_of
from tests.release.files import YOLO_HEAD, noise, save_constant

PHOTO = noise(64, 64)
IMAGES = {"mean": 0, "std": 1}
LABELS = {"labels": ["hen", "two\nlines\0"]}
MASK = np.zeros((1, 2, 64, 64))
MASK[0, 0, :48] = MASK[0, 1, 48:] = 1
# The model's output and settings, then the result's main JSON field, first row and first line of text.
CASES = {
    "classification": (
        [[0.75, 0.25]],
        IMAGES | LABELS | {"scores": "none"},
        ("predictions", [0, "hen", 0.75], "  75.00%  hen"),
    ),
    "regression": ([[2.5, 7]], IMAGES | LABELS, ("predictions", [0, "hen", 2.5], "     2.5  hen")),
    "detection": (
        YOLO_HEAD,
        LABELS | {"layout": "yolov8"},
        ("detections", [0, "hen", 0.9, 6, 6, 26, 26], "  90.00%  hen  [6, 6, 26, 26]"),
    ),
    "segmentation": (MASK, IMAGES | LABELS, ("segments", [0, "hen", 0.75], "  75.00%  hen")),
    "embedding": ([[2.5, 7]], IMAGES, ("embedding", [2.5, 7], "       2  values, starting 2.5, 7")),
}


@pytest.mark.parametrize("task", CASES)
def test_a_result_gives_json_rows_text_and_perhaps_a_drawing(tmp_path, task):
    output, settings, (field, row, line) = CASES[task]
    with convserve.load(
        save_constant(tmp_path / "m.onnx", output, settings | {"task": task}), "cpu"
    ) as model:
        runner = runner_of(model)
        (result,) = runner.predict_each([PHOTO], runner.task.options())

    document = json.loads(json_line(result.to_json()))
    assert (document["size"], bool(document[field])) == ([64, 64], True)
    columns, rows = result.to_table()
    assert (len(columns), list(rows[0])) == (len(row), pytest.approx(row))
    assert result.to_text()[0] == line
    assert result.can_draw == (task in ("detection", "segmentation"))
    if result.can_draw:
        drawing = result.draw(photo := PHOTO.copy())
        assert (drawing.size, drawing != PHOTO, photo == PHOTO) == ((64, 64), True, True)
