"""A detector's layout is read from its values when no file names it, and photos are refused if they don't settle it."""

import numpy as np
import pytest

import convserve
from tests.models.runners import runner_of
from tests.models.tasks.tiny import SIDE, ULTRALYTICS, painted, planted

PHOTO = painted((SIDE, SIDE))
UNNAMED = {"task": "detection"}
STRIDES = np.repeat([8, 16, 32], [16, 4, 1])[:, None]
CELLS = np.concatenate([np.argwhere(np.ones((n, n)))[:, ::-1] for n in (4, 2, 1)])
RANDOM = np.random.default_rng(1)
OFFSETS, LOG_SIZES = RANDOM.uniform(0.2, 0.8, (21, 2)), RANDOM.uniform(-0.7, 0, (21, 2))
BOXES = np.hstack([(CELLS + OFFSETS) * STRIDES, np.exp(LOG_SIZES) * STRIDES])
CORNERS = np.hstack([BOXES[:, :2] - BOXES[:, 2:] / 2, BOXES[:, :2] + BOXES[:, 2:] / 2])
SCORES = np.full((21, 3), 0.01)
SCORES[[1, 10], [2, 0]] = 0.9, 0.8
FOUND = [(2, 0.9, *CORNERS[1]), (0, 0.8, *CORNERS[10])]
OBJECTNESS = np.ones((21, 1))
NO_OBJECT = 1 - SCORES.sum(1, keepdims=True)


def three_anchors_a_cell(rows):
    return np.concatenate([rows, *[rows * (np.arange(rows.shape[1]) != 4)] * 2])


SETTLED = {
    "yolov8": {"y": np.c_[BOXES, SCORES].T},
    "yolov5": {"y": three_anchors_a_cell(np.c_[BOXES, OBJECTNESS, SCORES])},
    "yolox": {"y": np.c_[OFFSETS, LOG_SIZES, OBJECTNESS, SCORES]},
    "yolov10": {"y": np.c_[CORNERS, SCORES.max(1), SCORES.argmax(1)]},
    "rtdetr": {"y": np.c_[BOXES / SIDE, SCORES.max(1), SCORES.argmax(1)]},
    "detr": {"pred_boxes": BOXES / SIDE, "logits": np.log(np.c_[SCORES, NO_OBJECT]) + 3},
}
UNSETTLED = {
    "YOLOv8 transposed": {"y": np.c_[BOXES, SCORES]},
    "YOLOv8 transposed, in fractions": {"y": np.c_[BOXES / SIDE, SCORES]},
    "YOLOv8 in fractions": {"y": np.c_[BOXES / SIDE, SCORES].T},
    "YOLOv8 with corners": {"y": np.c_[CORNERS, SCORES].T},
    "YOLOv8 with logits": {"y": np.c_[BOXES, np.log(SCORES)].T},
    "YOLOv8 with keypoints": {"y": np.c_[BOXES, SCORES, BOXES[:, :2], OBJECTNESS].T},
    "YOLOv6: decoded, with an objectness": {"y": np.c_[BOXES, OBJECTNESS, SCORES]},
    "YOLOv5 or v7 with one class": {"y": three_anchors_a_cell(np.c_[BOXES, OBJECTNESS, SCORES[:, :1]])},
    "a successor of DETR": {"pred_boxes": BOXES / SIDE, "logits": np.log(SCORES / (1 - SCORES))},
    "a depth map": {"y": RANDOM.uniform(1, 20, (SIDE, SIDE))},
}


def found(path, photo=PHOTO, **options):
    (detections,) = convserve.load(path, "cpu").predict([photo], **options)
    return [(each.index, each.score, *each.box) for each in detections]


@pytest.mark.parametrize("layout", SETTLED)
def test_values_that_fit_one_layout_give_its_boxes_without_a_warning(tmp_path, caplog, layout):
    np.testing.assert_allclose(found(planted(tmp_path, UNNAMED, **SETTLED[layout])), FOUND, 0, 0.006)
    assert not caplog.records


def test_a_recognised_detector_sees_the_whole_photo_unless_its_settings_crop_it(tmp_path):
    def fit(**settings):
        path = planted(tmp_path, {"mean": 0, "std": 1} | settings, **SETTLED["yolov8"])
        return runner_of(convserve.load(path, "cpu")).checkpoint.preprocessing.fit

    assert (fit(), fit(crop="center"), fit(resize=40)) == ("letterbox", "cover", "cover")


@pytest.mark.parametrize("settings", [UNNAMED, {"mean": 0, "std": 1}], ids=["a detector", "any task"])
@pytest.mark.parametrize("name", UNSETTLED)
def test_other_values_refuse_photos_with_the_line_to_add_and_still_give_tensors(tmp_path, name, settings):
    model = convserve.load(planted(tmp_path, settings, **UNSETTLED[name]), "cpu")
    key = "task" if name == "a depth map" and settings != UNNAMED else "layout"
    with pytest.raises(convserve.InputError, match=rf'in model\.convserve\.json, add "{key}"'):
        model.predict([PHOTO], threshold=0.3)
    outputs = model.run({"x": np.zeros((1, 3, SIDE, SIDE))})
    for output, expected in UNSETTLED[name].items():
        np.testing.assert_array_equal(outputs[output][0], np.float32(expected))


@pytest.mark.parametrize("name", ["YOLOv8 with logits", "YOLOv8 with keypoints"])
def test_a_named_layout_is_refused_if_its_scores_are_no_probabilities(tmp_path, name):
    with pytest.raises(
        convserve.InputError, match=r"outside \[0, 1\] where the layout yolov8 has its scores"
    ):
        found(planted(tmp_path, {"layout": "yolov8"}, **UNSETTLED[name]))


@pytest.mark.parametrize(
    ("layout", "outputs", "problem"),
    [
        ("detr", {"boxes": CORNERS, "scores": SCORES}, r"boxes outside \[0, 1\], and the layout detr"),
        ("yolo-nas", SETTLED["detr"], r"outside \[0, 1\] where the layout yolo-nas has its scores"),
        ("yolo-nas", {"boxes": BOXES, "scores": SCORES}, "boxes that end before they begin"),
        ("yolov10", SETTLED["rtdetr"], r"boxes within \[0, 1\], and the layout yolov10"),
        ("yolov10", {"y": np.c_[BOXES, SCORES.max(1), SCORES.argmax(1)]}, "boxes that end before they begin"),
        ("yolov10", {"y": np.c_[CORNERS, OBJECTNESS, SCORES.max(1)]}, "fractions where the layout yolov10"),
        ("yolov10", {"y": np.c_[CORNERS, SCORES.argmax(1), SCORES.max(1)]}, "yolov10 has its scores"),
        ("rtdetr", SETTLED["yolov10"], r"boxes outside \[0, 1\], and the layout rtdetr"),
        ("yolov8", UNSETTLED["YOLOv8 in fractions"], r"boxes within \[0, 1\], and the layout yolov8"),
    ],
)
def test_a_named_layout_is_refused_if_the_values_are_anothers(tmp_path, layout, outputs, problem):
    with pytest.raises(convserve.InputError, match=problem):
        found(planted(tmp_path, {"layout": layout}, **outputs))


def test_yolo_nas_must_be_named_since_others_with_its_outputs_take_other_pixels(tmp_path):
    with pytest.raises(convserve.InputError, match='add "layout": "yolo-nas"'):
        found(planted(tmp_path, UNNAMED, boxes=CORNERS, scores=SCORES))


@pytest.mark.parametrize("classes", [3, 4])
@pytest.mark.parametrize("order", ["a b", "b a"])
@pytest.mark.parametrize(
    "settings", [{"layout": "yolo-nas"}, {"mean": 0, "std": 1}], ids=["named", "its pixels are known"]
)
def test_yolo_nas_is_read_whatever_its_outputs_are_called(tmp_path, settings, order, classes):
    outputs = {"a": CORNERS, "b": np.pad(SCORES, [(0, 0), (0, classes - 3)])}
    path = planted(tmp_path, settings, **{name: outputs[name] for name in order.split()})
    np.testing.assert_allclose(found(path), FOUND, 0, 0.006)


@pytest.mark.parametrize("classes", [[0, 2], [0, 2, 1]], ids=["in six columns", "in seven"])
@pytest.mark.parametrize("files", ["settings", "metadata"])
def test_an_older_rtdetr_gives_each_querys_best_class_in_a_stretched_photo(tmp_path, device, files, classes):
    described = {
        "settings": {"layout": "rtdetr"},
        "metadata": ULTRALYTICS | {"names": dict(enumerate("abc"[: len(classes)]))},
    }
    path = planted(tmp_path, **{files: described[files]}, y=np.c_[BOXES / SIDE, SCORES[:, classes]])
    (detections,) = convserve.load(path, device).predict([painted((2 * SIDE, SIDE))])
    expected = [(1, 0.9, *CORNERS[1] * [2, 1, 2, 1]), (0, 0.8, *CORNERS[10] * [2, 1, 2, 1])]
    np.testing.assert_allclose(
        [(each.index, each.score, *each.box) for each in detections], expected, 0, 0.03
    )


def test_naming_its_scores_settles_a_successor_of_detr(tmp_path):
    path = planted(tmp_path, UNNAMED | {"scores": "sigmoid"}, **UNSETTLED["a successor of DETR"])
    np.testing.assert_allclose(found(path), FOUND, 0, 0.006)


def rows_of_63(*rows):
    return np.pad(rows, [(0, 63 - len(rows)), (0, 0)])


@pytest.mark.parametrize(
    "files",
    [
        {"settings": {"layout": "yolov5"}},
        {"settings": {"layout": "yolov7"}},
        {"metadata": {"names": ["a", "b"], "stride": 32}},
    ],
    ids=["yolov5", "yolov7", "yolov5's metadata"],
)
def test_the_original_yolos_suppress_boxes_that_overlap_by_over_45_percent(tmp_path, files):
    # Against the first, the second overlaps by 7/13 and the third by 6/14.
    head = rows_of_63(*([x, 10, 10, 10, score, 1, 0] for x, score in [(10, 0.9), (13, 0.8), (14, 0.7)]))
    scores = [row[1] for row in found(planted(tmp_path, **files, y=head))]
    assert scores == pytest.approx([0.9, 0.7])


@pytest.mark.parametrize(("layout", "score"), [("yolov5", 0.4), ("yolov7", 0.8)])
def test_only_yolov7_scores_a_lone_class_by_its_objectness(tmp_path, layout, score):
    path = planted(tmp_path, {"layout": layout}, y=rows_of_63([10, 10, 10, 10, 0.8, 0.5]))
    np.testing.assert_allclose(found(path), [(0, score, 5, 5, 15, 15)], 1e-6)


@pytest.mark.parametrize("mean", [{}, {"mean": 0, "std": 1}], ids=["the layout's mean", "its own"])
def test_a_named_layout_that_is_refused_keeps_its_preprocessing_for_tensors(tmp_path, mean):
    settings = {"layout": "yolov8", "channels": "BGR"} | mean
    model = convserve.load(planted(tmp_path, settings, **UNSETTLED["YOLOv8 with keypoints"]), "cpu")
    assert runner_of(model).checkpoint.preprocessing.fit == "letterbox"


@pytest.mark.parametrize("images", [{"channels": "BGR"}, {"mean": 0, "std": 1}], ids=["no mean", "no crop"])
def test_a_detector_of_unknown_layout_loads_without_a_guess_at_its_preprocessing(tmp_path, images):
    model = convserve.load(planted(tmp_path, UNNAMED | images, **UNSETTLED["YOLOv8 transposed"]), "cpu")
    assert runner_of(model).checkpoint.preprocessing is None
