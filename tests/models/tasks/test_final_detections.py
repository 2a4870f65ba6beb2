"""Detectors that end in their own suppression, and give as many detections as a photo has."""

import json

import numpy as np
import pytest

import convserve
from tests.models.accuracy import loaded
from tests.models.onnx.files import save
from tests.models.tasks.tiny import SIDE, painted

BOXES = np.array([[0, 0, 8, 16], [8, 8, 24, 16], [16, 4, 32, 32]], np.float32)
"""One for each of red, green and blue, whose score is that colour's mean in the photo."""
CHOOSE = """mixed = Conv(pixels, identity) pooled = GlobalAveragePool(mixed) means = Reshape(pooled, flat)
    above = Greater(means, lowest) scores = Compress<axis=0>(means, above) boxes = Compress<axis=0>(all_boxes, above)
    classes = Compress<axis=0>(all_classes, above)"""
COLUMNS = """score = Unsqueeze(scores, one) numbers = Cast<to=1>(classes) class = Unsqueeze(numbers, one)
    photo = Sub(score, score)"""
TABLES = {"yolov7": "photo, boxes, class, score", "yolo-nas": "photo, boxes, score, class"}
CONSTANTS = {
    "identity": np.eye(3)[..., None, None],
    "flat": [3],
    "one": [1],
    "lowest": 0.05,
    "all_boxes": BOXES,
    "all_classes": [0, 1, 2],
}
GREEN_AND_BLUE = painted((SIDE, SIDE), green=(0, 0, 12, 32), blue=(12, 0, 32, 32))
EXPECTED = [(2, 0.625, *BOXES[2]), (1, 0.375, *BOXES[1])]


def detector(
    folder, settings, after="", outputs="y", before="pixels = Identity(x)", sides="32,32", **constants
):
    if settings is not None:
        (folder / "model.convserve.json").write_text(json.dumps(settings))
    body, inputs = f"{before} {CHOOSE} {after}", f"float[1,3,{sides}] x"
    return save(folder, body, inputs, outputs, integers=["classes"], **CONSTANTS | constants)


def table(folder, settings, layout, **constants):
    return detector(folder, settings, f"{COLUMNS} y = Concat<axis=1>({TABLES[layout]})", **constants)


def found(path, photos=(GREEN_AND_BLUE,), device="cpu"):
    with loaded(path, device) as model:
        return [[(each.index, each.score, *each.box) for each in boxes] for boxes in model.predict(photos)]


@pytest.mark.parametrize("named", [True, False], ids=["named", "recognised"])
@pytest.mark.parametrize("layout", TABLES)
def test_a_table_gives_each_photo_its_own_rows(tmp_path, layout, named):
    path = table(tmp_path, {"layout": layout} if named else {"task": "detection"}, layout)
    boxes, nothing = found(path, [GREEN_AND_BLUE, painted((SIDE, SIDE))])
    np.testing.assert_allclose(boxes, EXPECTED, 1e-5)
    assert nothing == []


def test_a_table_with_no_row_to_go_by_needs_its_layout(tmp_path):
    with pytest.raises(convserve.InputError, match='add "layout": "yolov7" or "layout": "yolo-nas"'):
        found(table(tmp_path, {"task": "detection"}, "yolov7", lowest=0.9))


@pytest.mark.parametrize(("layout", "other"), [("yolov7", "yolo-nas"), ("yolo-nas", "yolov7")])
def test_a_table_in_the_other_order_is_refused(tmp_path, layout, other):
    with pytest.raises(convserve.InputError, match=f"where the layout {layout} has its scores"):
        found(table(tmp_path, {"layout": layout}, other))


@pytest.mark.parametrize("outputs", ["boxes classes scores", "boxes scores classes", "classes boxes scores"])
def test_lists_are_told_apart_by_their_shapes_and_types(tmp_path, outputs):
    (boxes,) = found(detector(tmp_path, {"layout": "torchvision"}, outputs=outputs))
    np.testing.assert_allclose(boxes, EXPECTED, 1e-5)


def test_lists_alone_do_not_show_how_photos_are_prepared(tmp_path):
    with pytest.raises(convserve.InputError, match='add "layout": "torchvision"'):
        found(detector(tmp_path, {"task": "detection"}, outputs="boxes classes scores"))


def test_torchvisions_further_outputs_give_keypoints_and_a_warning_about_masks(tmp_path, caplog):
    points = np.arange(18.0).reshape(3, 2, 3)
    after = "keypoints = Compress<axis=0>(points, above) masks = Compress<axis=0>(maps, above)"
    outputs, maps = "boxes classes scores keypoints masks", np.zeros((3, 1, SIDE, SIDE))
    path = detector(tmp_path, {"layout": "torchvision"}, after, outputs, points=points, maps=maps)
    detections, nothing = convserve.load(path, "cpu").predict([GREEN_AND_BLUE, painted((SIDE, SIDE))])
    np.testing.assert_allclose([each.keypoints for each in detections], points[[2, 1]])
    assert nothing == []
    assert "without their masks, which /v2 gives as the output masks" in caplog.text


def test_a_file_that_resizes_as_torchvision_does_needs_no_settings_and_gets_the_photo_as_it_is(
    tmp_path, device
):
    before = "centred = Sub(x, zero) scaled = Div(centred, unit) pixels = Resize(scaled, , , sizes)"
    after = """one_class = Reshape(means, by_class) batch = Unsqueeze(all_boxes, first)
        kept = NonMaxSuppression(batch, one_class, one)"""
    constants = {"zero": 0.0, "unit": 1.0, "sizes": [1, 3, 16, 16], "by_class": [1, 1, 3], "first": [0]}
    path = detector(tmp_path, None, after, "boxes classes scores", before, "height,width", **constants)
    photo = painted((80, 40), red=(0, 0, 10, 40))  # whose score is below any default threshold
    np.testing.assert_allclose(found(path, [photo], device), [[(0, 0.125, *BOXES[0])]], 0, 2e-3)
