"""`python -m benchmarks.tasks`: its checks, its table, and short runs. Nothing here depends on a time."""

import re
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.processes import ROOT
from benchmarks.tasks import answers, table
from benchmarks.tasks.timing import Timing, take_turns

TOLERANCE = answers.tolerance_for((500, 375), on_cpu=True)
MASK = np.arange(10_000).reshape(100, 100) // 2500


def box(left, score, index=0, **others):
    return {"index": index, "score": score, "box": [left, 10, 200, 100], **others}


def classes(**scores):
    return [{"label": label, "score": score} for label, score in scores.items()]


@pytest.mark.parametrize(
    ("check", "ours", "theirs"),
    [
        (answers.same_vector, [1, 2.0001], [1, 2]),
        (answers.same_predictions, classes(hen=0.90001, cat=0.1), classes(hen=0.9, cat=0.1)),
        (answers.same_boxes, [box(90, 0.5), box(10.3, 0.9)], [box(10, 0.901), box(90, 0.5)]),
        (answers.same_boxes, [box(10, 0.9), box(90, 0.2501)], [box(10, 0.9)]),
        (answers.same_mask, np.where(np.eye(100, k=95), 3, MASK), MASK),
        (
            answers.same_boxes,
            [box(10, 0.9, keypoints=[[5.3, 6, 0.5]])],
            [box(10, 0.9, keypoints=[[5, 6, 0.5]])],
        ),
        (
            answers.same_boxes,
            [box(9.9, 0.9, mask=np.pad(np.eye(9), [(0, 0), (1, 0)]))],
            [box(10, 0.9, mask=np.eye(9))],
        ),
        (answers.same_image, np.uint8([0, 255]), np.uint8([1, 254])),
        (answers.same_image, MASK + 0.01, MASK + 0.0),
    ],
)
def test_answers_that_differ_by_rounding_are_the_same(check, ours, theirs):
    check(ours, theirs, TOLERANCE)


@pytest.mark.parametrize(
    ("check", "ours", "theirs", "complaint"),
    [
        (answers.same_vector, [1, 2.01], [1, 2], "differ by"),
        (answers.same_vector, [1, np.nan], [1, 2], "differ by"),
        (answers.same_vector, [0, 0], [0, 0], "no value"),
        (answers.same_predictions, classes(hen=0.9), classes(cat=0.9), "the labels"),
        (answers.same_boxes, [], [], "0 and 0 boxes"),
        (answers.same_boxes, [box(11, 0.9)], [box(10, 0.9)], "no box has a match"),
        (answers.same_boxes, [box(10, 0.9, index=1)], [box(10, 0.9)], "no box has a match"),
        (answers.same_boxes, [box(90, 0.3)], [box(10, 0.9), box(90, 0.3)], "only one side"),
        (answers.same_boxes, [box(10, 0.9), box(90, 0.6)], [box(10, 0.9)], "only one side"),
        (answers.same_mask, np.roll(MASK, 1, axis=0), MASK, "4.00% of the pixels"),
        (answers.same_mask, 0 * MASK, 0 * MASK, "only one class"),
        (answers.same_boxes, [box(10, 0.9)], [box(10, 0.9, polygon=[[5, 6]])], "has no polygon"),
        (
            answers.same_boxes,
            [box(10, 0.9, polygon=[[5, 7]])],
            [box(10, 0.9, polygon=[[5, 6]])],
            "other polygon",
        ),
        (answers.same_boxes, [box(9.9, 0.9, mask=np.eye(9))], [box(10, 0.9, mask=np.eye(9))], "IoU of 0.000"),
        (answers.same_image, np.uint8([0, 255]), np.uint8([2, 255]), "2.0 grey levels"),
        (answers.same_image, MASK + 0.02, MASK + 0.0, "1.7 grey levels"),
    ],
)
def test_different_or_empty_answers_are_refused(check, ours, theirs, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check(ours, theirs, TOLERANCE)


def test_the_sides_take_turns():
    calls = []
    take_turns(lambda: calls.append("ours"), lambda: calls.append("theirs"), rounds=2, seconds=0)
    assert calls == ["ours", "theirs"] * 2


def test_the_table_names_every_row_that_is_slower_than_its_rival():
    rows = [
        table.Row("Net", "load", {"small": Timing(1200, 300)}),
        table.Row("Net", "Python", {"small": Timing(10, 20), "large": Timing(50, 50)}),
        table.Row("Net", "HTTP", {"small": Timing(10, 20), "large": Timing(100, 90)}),
    ]
    text = table.markdown(rows)
    assert "| Net | Python | 10.0 / 20.0 | 2.00× | 50.0 / 50.0 | 1.00× |" in text
    assert text.endswith("Under 1.0×:\n\n- Net: load (0.25×), HTTP (0.90×)")
    assert table.markdown(rows[1:2]).endswith("No row is under 1.0×.")


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("case", "interfaces"),
    [
        ("mobilenetv2", ["load", "Python", "command", "HTTP", "gRPC"]),
        ("yolov8n", ["Python", "gRPC"]),
        ("lraspp", ["Python", "HTTP"]),
        ("masks", ["Python"]),
        ("upscale", ["gRPC"]),
    ],
)
def test_a_short_run_gets_the_same_answers_from_both_sides(case, interfaces):
    pytest.importorskip("ultralytics")
    options = ["--cases", case, "--interfaces", *interfaces, "--rounds", "1", "--seconds", "0"]
    command = [sys.executable, "-m", "benchmarks.tasks", *options]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert re.findall(r"\| (\w+) \| [\d.,]+ / [\d.,]+ \| [\d.]+× \|", finished.stdout) == interfaces
