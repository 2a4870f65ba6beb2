"""Boxes from each layout of a detector's output, on graphs whose answers are known."""

import numpy as np
import pytest

import convserve
from convserve.models.tasks.suppression import suppress, suppress_oriented
from tests.models.onnx.files import original_outputs
from tests.models.runners import runner_of
from tests.models.tasks.tiny import SIDE, ULTRALYTICS, colour_finder, painted, planted, turned

SQUARE = painted((SIDE, SIDE))
# Centre, size and the three classes' scores. The second overlaps the first by 0.82, and the third is on top of it.
ANCHORS = np.array(
    [
        [10, 10, 10, 10, 0.9, 0.6, 0],
        [11, 10, 10, 10, 0.8, 0, 0],
        [10, 10, 10, 10, 0, 0, 0.7],
        [30, 20, 8, 4, 0, 0.5, 0],
        [20, 20, 4, 4, 0, 0.2, 0],
    ]
)
FOUND = [(0, 0.9, 5, 5, 15, 15), (2, 0.7, 5, 5, 15, 15), (1, 0.5, 26, 18, 32, 22)]
CORNERS = np.hstack([ANCHORS[:, :2] - ANCHORS[:, 2:4] / 2, ANCHORS[:, :2] + ANCHORS[:, 2:4] / 2])


def answer(path, photo=SQUARE, **options):
    model = convserve.load(path, "cpu")
    (result,) = runner_of(model).predict_each([photo], runner_of(model).task.options(**options))
    return result


def assert_found(result, expected, tolerance=1e-4):
    found = [(each.index, each.score, *each.box) for each in result.detections]
    np.testing.assert_allclose(np.reshape(found, (-1, 6)), np.reshape(expected, (-1, 6)), 0, tolerance)


@pytest.mark.parametrize("store", [lambda image: image, turned], ids=["upright", "turned"])
@pytest.mark.parametrize(
    ("size", "box"), [((128, 64), (96, 32, 128, 64)), ((48, 96), (0, 24, 24, 48)), ((16, 16), (4, 8, 8, 12))]
)
def test_a_box_is_where_the_object_is_in_the_upright_photo(tmp_path, size, box, store):
    result = answer(colour_finder(tmp_path), store(painted(size, green=box)))
    assert [(each.label, each.box) for each in result.detections] == [("green", box)]
    assert (result.size, result.warnings) == (size, None)


@pytest.mark.parametrize(
    ("crop", "box"),
    [("center", (48, 16, 64, 32)), ("squash", (32, 16, 64, 32)), ("top-left", (32, 0, 64, 32))],
)
def test_the_settings_file_replaces_only_what_it_names(tmp_path, crop, box):
    path = colour_finder(tmp_path, settings={"crop": crop, "labels": ["r", "g", "b"]})
    (found,) = convserve.load(path, "cpu").predict([painted((128, 64), blue=box)])[0]
    assert (found.label, found.box) == ("b", box)


def test_each_option_changes_what_is_found(tmp_path):
    path = planted(tmp_path, metadata=ULTRALYTICS, y=ANCHORS.T)
    assert_found(answer(path), FOUND)
    assert_found(answer(path, threshold=0.1), [*FOUND, (1, 0.2, 18, 18, 22, 22)])
    assert_found(answer(path, threshold=0.95), [])
    assert_found(answer(path, iou=0.85), [FOUND[0], (0, 0.8, 6, 5, 16, 15), *FOUND[1:]])
    assert_found(answer(path, max_detections=2), FOUND[:2])
    assert_found(answer(planted(tmp_path, {"threshold": 0.6}, ULTRALYTICS, y=ANCHORS.T)), FOUND[:2])
    for bad in ({"threshold": 25}, {"iou": float("nan")}, {"max_detections": 0}, {"embedding": True}):
        with pytest.raises(convserve.InputError, match=next(iter(bad))):
            answer(path, **bad)


def as_yolov5():
    rows = np.insert(ANCHORS, 4, 1, axis=1)
    rows[0, 4:] = 0.9, 1, 0.5, 0
    return {"y": np.pad(rows, [(0, 63 - 5), (0, 0)])}


def as_yolox():
    """The anchors go to cells of all three grids, which have 16, 4 and 1."""
    rows = np.zeros((21, 8))
    places = [(6, 2, 1, 8), (0, 0, 0, 8), (19, 1, 1, 16), (20, 0, 0, 32), (13, 1, 3, 8)]
    for anchor, (index, column, row, stride) in zip(as_yolov5()["y"], places, strict=False):
        rows[index] = *(anchor[:2] / stride - (column, row)), *np.log(anchor[2:4] / stride), *anchor[4:]
    return {"y": rows}


def as_detr():
    queries = np.array([[0.9, 0, 0, 0.1], [0, 0, 0.7, 0.3], [0.1, 0.5, 0, 0.4], [0, 0.2, 0, 0.8]])
    return {"pred_boxes": ANCHORS[[0, 2, 3, 4], :4] / SIDE, "logits": np.log(queries + 1e-9) + 3}


LAYOUTS = {
    "yolov8": {"y": np.pad(ANCHORS, [(0, 16), (0, 0)]).T},
    "yolov5": as_yolov5(),
    "yolox": as_yolox(),
    "yolov10": {"y": np.c_[CORNERS, ANCHORS[:, 4:].max(1), ANCHORS[:, 4:].argmax(1)][[3, 0, 4, 2]]},
    "detr": as_detr(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_named_layout_gives_the_same_boxes(tmp_path, layout):
    (tmp_path / "names.txt").write_text("a\nb\nc\n")
    named = answer(
        planted(tmp_path, {"layout": layout, "labels": "names.txt"}, **LAYOUTS[layout]), threshold=0.25
    )
    assert_found(named, FOUND)
    assert ([each.label for each in named.detections], named.warnings) == (["a", "c", "b"], None)


def test_the_original_yolov5_is_known_by_its_names_and_stride(tmp_path):
    result = answer(planted(tmp_path, metadata={"names": ["a", "b", "c"], "stride": 32}, **as_yolov5()))
    assert_found(result, FOUND)
    assert (result.detections[1].label, result.warnings) == ("c", None)


def test_oriented_boxes_compete_as_they_lie_and_have_upright_boxes_around_them(tmp_path):
    cross = [[16, 16, 20, 2, score, 0, 0, angle] for score, angle in [(0.9, 0.6), (0.8, -0.6), (0.7, 0.61)]]
    result = answer(planted(tmp_path, metadata=ULTRALYTICS | {"task": "obb"}, y=np.transpose(cross)))
    x, y = 10 * np.cos(0.6) + np.sin(0.6), 10 * np.sin(0.6) + np.cos(0.6)
    assert_found(result, [(0, score, 16 - x, 16 - y, 16 + x, 16 + y) for score in (0.9, 0.8)], 0.006)
    assert result.warnings is None


SPLIT = (
    "head = Concat<axis=1>(b, s) t = Transpose<perm=[0,2,1]>(head) boxes, scores = Split<axis=2>(t, parts)"
)
END_TO_END = """flat = Flatten(scores) best, at = TopK(flat, four) class = Mod(at, three) anchor = Div(at, three)
    chosen = Gather<axis=1>(boxes, anchor) box = Squeeze(chosen, first) score = Unsqueeze(best, last)
    number = Cast<to=1>(class) column = Unsqueeze(number, last) y = Concat<axis=2>(box, score, column)"""
SUPPRESSING = """best = ReduceMax<axes=[2]>(scores) class = ArgMax<axis=2>(scores) number = Cast<to=1>(class)
    rows = Concat<axis=2>(boxes, best, number) rivals = Transpose<perm=[0,2,1]>(best)
    kept = NonMaxSuppression(boxes, rivals, four, half) anchor = Gather<axis=1>(kept, two)
    chosen = Gather<axis=1>(rows, anchor) padded = Pad(chosen, room) y = Slice(padded, first, four, one)"""
TAIL = {
    "parts": [4, 3],
    "first": [0],
    "one": [1],
    "two": 2,
    "last": [2],
    "three": 3,
    "four": [4],
    "half": [0.5],
}


@pytest.mark.parametrize(
    ("tail", "expected"),
    [
        (END_TO_END, [FOUND[0], (0, 0.8, 6, 5, 16, 15), FOUND[1], (1, 0.6, 5, 5, 15, 15)]),
        (SUPPRESSING, FOUND[::2]),
    ],
    ids=["end to end", "suppressing across classes"],
)
def test_a_file_that_chooses_its_boxes_gives_them_for_photos_and_tensors(tmp_path, tail, expected):
    constants = TAIL | {"room": [0, 0, 0, 0, 4, 0]}
    path = planted(tmp_path, None, ULTRALYTICS, f"{SPLIT} {tail}", constants, b=CORNERS.T, s=ANCHORS[:, 4:].T)
    assert_found(answer(path), expected)
    model, batch = convserve.load(path, "cpu"), {"x": np.zeros((2, 3, SIDE, SIDE), np.float32)}
    np.testing.assert_array_equal(model.run(batch)["y"], original_outputs(path, batch)[0], strict=True)
    assert runner_of(model).checkpoint.output_shapes == {"y": (1, 4, 6)}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layout": "yolox"}, r"shape \[1, 7, 5\], but the layout yolox is"),
        ({"layout": "detr"}, "beside another"),
        ({"layout": "ssd"}, "not one of 'yolov5'"),
        ({"layout": "yolov8", "threshold": 25}, "threshold .* not a number from 0 to 1"),
        ({"layout": "yolov8", "labels": ["a"]}, "3 classes"),
    ],
)
def test_settings_that_do_not_fit_are_refused_by_name(tmp_path, settings, message):
    with pytest.raises(convserve.ModelError, match=message):
        convserve.load(planted(tmp_path, settings, y=ANCHORS.T), "cpu")


@pytest.mark.parametrize(("count", "limit"), [(0, 5), (1, 5), (128, 300), (400, 300), (400, 20)])
def test_suppression_keeps_what_a_plain_loop_keeps(count, limit):
    def iou(a, b):
        shared = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
        return shared / (sum((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)) - shared)

    random = np.random.default_rng(count)
    corners = np.cumsum(random.uniform([[0], [10]], [[30], [20]], (count, 2, 2)), 1).reshape(-1, 4)
    groups, boxes, kept = random.integers(0, 2, count), corners.tolist(), []
    for index, box in enumerate(boxes):
        if all(groups[index] != groups[other] or iou(box, boxes[other]) <= 0.5 for other in kept):
            kept.append(index)
    assert suppress(corners, groups, 0.5, limit).tolist() == kept[:limit]


@pytest.mark.parametrize("iou", [0.01, 0.3, 0.7])
def test_turned_boxes_are_suppressed_as_if_every_pair_were_compared(iou):
    random, count = np.random.default_rng(0), 2200
    boxes = random.uniform([0, 0, 2, 2], [400, 400, 60, 20], (count, 4)).astype(np.float32)
    angles, groups = random.uniform(0, np.pi, count), random.integers(0, 8, count)
    turns = np.moveaxis([[np.cos(angles), -np.sin(angles)], [np.sin(angles), np.cos(angles)]], -1, 0)
    covariances = turns * boxes[:, None, 2:] ** 2 / 12 @ turns.swapaxes(1, 2)
    better, worse = np.nonzero(np.triu(groups[:, None] == groups, 1))
    mean, apart = (covariances[better] + covariances[worse]) / 2, boxes[better, :2] - boxes[worse, :2]
    volumes = np.linalg.det(covariances)
    bhattacharyya = (apart * np.linalg.solve(mean, apart[..., None])[..., 0]).sum(1) / 8
    bhattacharyya += np.log(np.linalg.det(mean) / np.sqrt(volumes[better] * volumes[worse])) / 2
    expected = np.setdiff1d(range(count), worse[1 - np.sqrt(1 - np.exp(-bhattacharyya)) > iou])
    assert 0 < len(expected) < count
    assert suppress_oriented(boxes, angles, groups, iou, count).tolist() == expected.tolist()
