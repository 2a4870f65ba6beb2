"""`convserve eval` on a segmenter that takes each colour for a class."""

import json

import numpy as np
import pytest
from PIL import Image

from convserve.service.cli import main
from tests.models.tasks.tiny import SIDE, save

SETTINGS = {"task": "segmentation", "mean": 0, "std": 1}
CLASSES = np.random.default_rng(0).integers(0, 3, (4, SIDE, SIDE), np.uint8)


@pytest.fixture
def evaluate(tmp_path, capsys):
    def run(masks, *flags, body="y = Relu(x)", below="", data="", mask_name="{}.png", masks_in="masks"):
        for number, (classes, mask) in enumerate(zip(CLASSES, masks, strict=False)):
            photo = Image.fromarray(255 * np.eye(3, dtype=np.uint8)[classes])
            mask = mask if isinstance(mask, Image.Image) else Image.fromarray(mask)
            for image, folder, name in (photo, "images", "{}.bmp"), (mask, masks_in, mask_name):
                (tmp_path / folder / below).mkdir(parents=True, exist_ok=True)
                image.save(tmp_path / folder / below / name.format(number))
        model = save(tmp_path, body, SETTINGS | {"scores": "none"}, zero=[0], one=[1])
        status = main(["eval", str(model), str(tmp_path / data), "--device=cpu", "--json", *flags])
        out, err = capsys.readouterr()
        return json.loads(out or "null"), err, status

    return run


def test_each_classs_pixels_are_summed_over_the_photos(evaluate):
    true = CLASSES.copy()
    true[2, :20], true[1, :4], true[0, 5:9] = 1, 2, 255
    report, _, status = evaluate(true)
    counted = true != 255
    ious = [
        ((true == i) & (i == CLASSES)).sum() / (((true == i) | (i == CLASSES)) & counted).sum()
        for i in range(3)
    ]
    assert (status, report["mean_iou"]) == (0, pytest.approx(np.mean(ious)))
    assert report["pixel_accuracy"] == pytest.approx((true == CLASSES)[counted].mean())
    assert [(each["index"], each["iou"]) for each in report["classes"]] == [
        (i, ious[i]) for i in np.argsort(ious)
    ]
    assert [each["file"][-5] for each in report["photos"]] == ["2", "1", "0", "3"]


def with_palette(classes):
    (image := Image.fromarray(classes)).putpalette([9, 9, 9, 128, 0, 0, 0, 128, 0])
    return image


@pytest.mark.parametrize(
    "store", [with_palette, lambda x: x.astype(np.uint16), lambda x: Image.fromarray(x).convert("RGBA")]
)
def test_a_mask_may_be_stored_in_any_mode(evaluate, store):
    assert evaluate(map(store, CLASSES), mask_name="{}_mask.png")[0]["mean_iou"] == 1


@pytest.mark.parametrize("store", [lambda x: x, np.uint8, lambda x: 255 * np.uint8(x)])
def test_white_is_the_foreground_of_two_classes(evaluate, store):
    report, _, _ = evaluate(store(CLASSES == 0), body="y = Slice(x, zero, one, one)")
    assert (report["mean_iou"], len(report["classes"])) == (1, 2)


def test_masks_that_count_from_one_need_the_flag(evaluate):
    assert "--reduce-labels" in evaluate(CLASSES + 1)[1]
    assert evaluate(CLASSES + 1, "--reduce-labels")[0]["mean_iou"] == 1


def test_one_part_of_a_data_set_must_be_named(evaluate):
    assert "masks/val" in evaluate(CLASSES, below="val")[1]
    assert evaluate(CLASSES, below="val", data="masks/val")[0]["mean_iou"] == 1


def test_masks_may_lie_among_their_photos(evaluate, tmp_path):
    flag = f"--photos={tmp_path / 'images'}"
    report, _, _ = evaluate(CLASSES, flag, data="images", masks_in="images", mask_name="{}_mask.png")
    assert (report["images"], report["mean_iou"]) == (len(CLASSES), 1)


def test_masks_in_colours_are_refused(evaluate):
    _, err, status = evaluate(with_palette(each).convert("RGB") for each in CLASSES)
    assert (status, "has colours" in err) == (1, True)


def test_a_mask_of_another_size_is_skipped(evaluate):
    report, err, status = evaluate([CLASSES[0], CLASSES[1, :8]])
    assert (status, report["skipped"], report["mean_iou"], "32×8 pixels" in err) == (1, 1, 1, True)
