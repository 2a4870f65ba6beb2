"""A text detector alone."""

import sys

import numpy as np
import pytest
from PIL import Image, ImageDraw

import convserve
from convserve.models.detector import Detector
from convserve.models.formats.readers import read_checkpoint
from convserve.models.tasks.detected import Detection
from convserve.models.tasks.reading_order import reading_order
from convserve.models.tasks.task import OutputError
from convserve.models.tasks.text_map import MAX_LINES, find_lines
from tests.models.accuracy import loaded
from tests.models.runners import runner_of
from tests.models.tasks.tiny_text import marks, text_detector

OWN_SIZE = {"keep_shape": {"multiple": 32}}
SIZE = 128, 96


def detect(folder, image, settings=(), ending="y = Sigmoid(logits)", **options):
    with convserve.load(text_detector(folder, OWN_SIZE | dict(settings), ending=ending), "cpu") as model:
        runner = runner_of(model)
        (result,) = runner.predict_each([image], runner.task.options(**options))
    return result


def boxes(result):
    return [each.box for each in result.detections]


def test_lines_are_grown_clipped_and_in_reading_order(tmp_path, device):
    page = marks(SIZE, (80, 10, 119, 19), (10, 14, 49, 23), (0, 80, 39, 95), (70, 60, 110, 61))
    with loaded(
        text_detector(tmp_path, {"keep_shape": {"inside": [96, 128]}}), device, max_batch_size=2
    ) as model:
        lines, nothing = model.predict([page, marks(SIZE)])
    # A core of 40 × 10 grows by 400 × 1.6 ÷ 100 on every side. The last mark is too thin to be text.
    assert [each.box for each in lines] == [(4, 8, 56, 30), (74, 4, 126, 26), (0, 71, 49, 95)]
    assert lines[0].polygon == ((4, 8), (56, 8), (56, 30), (4, 30))
    assert (lines[0].index, lines[0].label) == (0, "text")
    assert lines[0].score == pytest.approx(400 / (41 * 11), abs=3e-3)
    assert nothing == []


def test_a_slanted_line_has_slanted_corners(tmp_path):
    ImageDraw.Draw(page := marks(SIZE)).polygon([(23, 30), (103, 50), (100, 62), (20, 42)], "white")
    (line,) = detect(tmp_path, page).detections
    np.testing.assert_allclose(line.polygon, [(16, 19), (114, 44), (107, 73), (9, 48)], atol=2)
    assert line.box == (*np.min(line.polygon, 0), *np.max(line.polygon, 0))


def test_the_settings_change_what_is_text_and_how_far_it_grows(tmp_path):
    faint = marks(SIZE, (30, 30, 69, 39), grey=125)  # a probability of 0.47
    assert boxes(detect(tmp_path, faint)) == []
    assert boxes(detect(tmp_path, faint, threshold=0.4)) == [(24, 24, 76, 46)]
    assert boxes(detect(tmp_path, faint, {"threshold": 0.4, "unclip_ratio": 3})) == [(18, 18, 82, 52)]
    assert boxes(detect(tmp_path, faint, {"threshold": 0.4, "dilate": False})) == [(24, 24, 75, 45)]
    assert boxes(detect(tmp_path, faint, {"threshold": 0.4, "pixel_threshold": 0.5})) == []


def test_max_detections_keeps_the_best_and_warns(tmp_path):
    page = marks(SIZE, (10, 10, 29, 14), (10, 35, 89, 44), (10, 70, 99, 81))
    assert detect(tmp_path, page, max_detections=3).warnings is None
    result = detect(tmp_path, page, max_detections=2)
    assert [box[1] for box in boxes(result)] == [28, 62]
    assert result.warnings == ("3 lines were found, and max_detections keeps only the best 2",)


def test_a_map_of_logits_is_pointed_out(tmp_path):
    page, ending = marks(SIZE, (30, 30, 69, 39)), "y = Identity(logits)"
    assert '"scores": "sigmoid"' in detect(tmp_path, page, ending=ending).warnings[0]
    (ours,), (theirs,) = (
        detect(tmp_path, page, {"scores": "sigmoid"}, *own).detections for own in ([ending], [])
    )
    assert (ours.box, ours.score) == (theirs.box, pytest.approx(theirs.score))


def test_a_map_smaller_than_the_input_is_scaled(tmp_path):
    ending = "p = Sigmoid(logits) y = AveragePool<kernel_shape=[2,2], strides=[2,2]>(p)"
    assert boxes(detect(tmp_path, marks(SIZE, (30, 30, 69, 39)), ending=ending)) == [(24, 24, 76, 46)]


def test_a_map_that_is_not_finite_is_an_error(tmp_path):
    assert isinstance(detect(tmp_path, marks(SIZE), ending="y = Sqrt(logits)"), OutputError)


@pytest.mark.parametrize(
    "is_marked",
    [
        lambda y, x: (y + x) % 2,
        lambda y, x: (y % 7 < 5) & (x % 7 < 5) & (y < 500),
        lambda y, x: np.maximum(abs(y - 400), abs(x - 400)) % 2,
    ],
    ids=["checks", "dots", "rings"],
)
def test_work_is_bounded_for_any_map(is_marked):
    lines = find_lines(
        np.fromfunction(is_marked, (800, 800)).astype(np.float32), Detector("db", 1, dilate=False)
    )
    assert not lines.is_complete
    assert len(lines.rows) <= MAX_LINES


def test_a_photo_that_is_not_searched_to_its_end_says_so(tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).random((1024, 1024)) < 0.25)
    (warning,) = detect(tmp_path, noise, {"dilate": False}, threshold=1).warnings
    assert "lower part was left out" in warning


@pytest.mark.parametrize(
    ("photo", "resized", "size"),
    [
        ((800, 620), (960, 736), None),
        ((1754, 1240), (1760, 1248), None),
        ((3508, 2480), (1984, 1408), None),
        ((1300, 300), (3200, 736), None),  # a receipt
        ((4000, 1000), (2848, 736), None),
        ((50, 1000), (147, 2944), (736, 2944)),  # a strip
        ((10_000, 100), (5888, 96), None),
        ((1, 1), (736, 736), None),
    ],
)
def test_input_sizes(tmp_path, photo, resized, size):
    recipe = read_checkpoint(text_detector(tmp_path)).preprocessing
    crop = recipe.crop(*photo)
    assert (crop.resized, crop.size) == (resized, size or resized)
    assert np.prod(crop.size) <= recipe.max_input_pixels == 736 * 5888


def test_a_strips_padding_is_taken_off_its_lines(tmp_path):
    with convserve.load(text_detector(tmp_path), "cpu") as model:
        ((line,),) = model.predict([marks((1000, 50), (100, 20, 299, 29))])
    np.testing.assert_allclose(line.box, (92, 12, 308, 38), atol=1)


def test_rows_are_wider_in_a_photo_that_rapidocr_would_shrink():
    right, left = (Detection(0, "text", 1, (x, y, x + 50, y + 20)) for x, y in [(500, 100), (0, 110)])
    assert reading_order([left, right], (1000, 2000)) == [right, left]
    assert reading_order([right, left], (1000, 4000)) == [left, right]


def test_loading_without_the_extra_says_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyclipper", None)
    with pytest.raises(convserve.ModelError, match=r"pip install 'convserve\[ocr\]'"):
        convserve.load(text_detector(tmp_path), "cpu")


def test_another_output_is_refused(tmp_path):
    with pytest.raises(convserve.ModelError, match=r"the layout db is \[batch, 1, height, width\]"):
        read_checkpoint(text_detector(tmp_path, ending="y = Sigmoid(x)"))
