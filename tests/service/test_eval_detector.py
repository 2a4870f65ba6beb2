"""`convserve eval` on a detector whose boxes are the cells of a grid that have a pure colour."""

import json

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import convserve
from convserve.service.cli import main
from tests.models.tasks.tiny import NAMES, colour_finder, painted, turned

SIZE = 256, 256
RED_CELL, BLUE_CELL = (0, 0, 64, 64), (128, 64, 192, 128)


@pytest.fixture
def evaluate(tmp_path, capsys):
    def run(data, *flags, **model):
        status = main(["eval", str(colour_finder(tmp_path, **model)), str(data), "--device=cpu", *flags])
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in flags and out else out, err, status

    return run


def write_coco(path, photos, categories, folder=None):
    """`photos` has each image with its annotations."""
    document = {
        "images": [],
        "annotations": [],
        "categories": [{"id": i, "name": n} for i, n in categories.items()],
    }
    for each in (path.parent, folder := folder or path.parent):
        each.mkdir(parents=True, exist_ok=True)
    for number, (image, annotations) in enumerate(photos):
        image.save(folder / f"{number}.png")
        document["images"].append({"id": number, "file_name": f"{number}.png", "width": 256, "height": 256})
        for each in annotations:
            defaults = {"id": len(document["annotations"]) + 1, "image_id": number, "iscrowd": 0}
            document["annotations"].append(defaults | {"area": each["bbox"][2] * each["bbox"][3]} | each)
    path.write_text(json.dumps(document))
    return path


def perfect(red, blue):
    boxes = [{"category_id": red, "bbox": [0, 0, 64, 64]}, {"category_id": blue, "bbox": [128, 64, 64, 64]}]
    return [(painted(SIZE, red=RED_CELL, blue=BLUE_CELL), boxes)]


def random_scene(random, ids):
    """Cells of any brightness, whose true boxes are shifted, mislabelled, crowds or absent."""
    cells, boxes = np.zeros((4, 4, 3), np.uint8), []
    for row, column in np.argwhere(random.random((4, 4)) < 0.6).tolist():
        cells[row, column, colour := random.integers(3)] = random.integers(5, 256)
        box = np.array([64 * column, 64 * row, 64, 64]) + random.normal(0, 5, 4)
        extra = {"iscrowd": int(random.random() < 0.1), "area": float(random.choice([500, 4000, 10000]))}
        if random.random() < 0.85:
            category = ids[colour if random.random() < 0.9 else 0]
            boxes.append({"category_id": category, "bbox": box.tolist()} | extra)
    return Image.fromarray(cells).resize(SIZE, Image.Resampling.NEAREST), boxes


def test_its_figures_are_pycocotools_on_the_same_detections(tmp_path, evaluate):
    random, ids = np.random.default_rng(0), [7, 2, 40]
    photos = [random_scene(random, ids) for _ in range(25)]
    path = write_coco(tmp_path / "val/boxes.json", photos, dict(zip(ids, NAMES.values(), strict=True)))
    report, _, status = evaluate(path, "--json")

    results = convserve.load(colour_finder(tmp_path), "cpu").predict(
        [each for each, _ in photos], threshold=0.001
    )
    found = [
        {"image_id": number, "category_id": ids[each.index], "score": each.score}
        | {"bbox": [*each.box[:2], each.box[2] - each.box[0], each.box[3] - each.box[1]]}
        for number, detections in enumerate(results)
        for each in detections
    ]
    truth = COCO(path)
    reference = COCOeval(truth, truth.loadRes(found), "bbox")
    reference.evaluate(), reference.accumulate(), reference.summarize()
    assert (status, report["images"], 0.2 < report["map"] < 0.8) == (0, 25, True)
    figures = [report["map"], report["map_50"], report["map_75"], *report["map_by_size"].values()]
    assert figures == pytest.approx(reference.stats[:6], abs=1e-9)
    for each in report["classes"]:
        expected = reference.eval["precision"][:, :, sorted(ids).index(ids[each["index"]]), 0, -1].mean()
        assert each["ap"] == pytest.approx(expected, abs=1e-9)


def test_it_names_the_worst_classes_and_photos(tmp_path, evaluate):
    (good,) = perfect(1, 3)
    crowd = good[0], [good[1][0], {"category_id": 3, "bbox": [100, 0, 156, 256], "iscrowd": 1}]
    photos = [good, (painted(SIZE, red=RED_CELL), good[1]), (painted(SIZE, blue=RED_CELL), good[1]), crowd]
    path = write_coco(tmp_path / "val/boxes.json", photos, {1: "red", 2: "green", 3: "blue"})
    report, _, _ = evaluate(path, "--json")
    assert [(each["label"], each["boxes"]) for each in report["classes"]] == [("blue", 3), ("red", 4)]
    assert [(each["file"][-5:], each["missed"], each["false"]) for each in report["photos"]] == [
        ("2.png", 2, 1),
        ("1.png", 1, 0),
    ]
    text, _, _ = evaluate(path)
    assert all(part in text for part in (f"Box mAP {report['map']:.3f}", "Worst classes", "2.png"))


def test_a_model_that_finds_nothing_scores_zero(tmp_path, evaluate):
    path = write_coco(tmp_path / "boxes.json", [(painted(SIZE), perfect(1, 3)[0][1])], {1: "red", 3: "blue"})
    report, _, _ = evaluate(path, "--json")
    assert (report["map"], report["photos"][0]["missed"]) == (0, 2)


UNLABELLED = {"metadata": None, "settings": {"layout": "yolov8"}}


@pytest.mark.parametrize(
    ("categories", "used", "model"),
    [
        ({0: "things", 1: "Blue", 2: "Red"}, (2, 1), {}),  # as Roboflow writes them
        ({1: "a", 2: "b", 3: "c"}, (1, 3), UNLABELLED),
        ({0: "a", 2: "c"}, (0, 2), UNLABELLED),
    ],
)
def test_categories_are_matched_by_name_or_else_by_number(tmp_path, evaluate, categories, used, model):
    path = write_coco(
        tmp_path / "annotations/instances_val.json", perfect(*used), categories, tmp_path / "val"
    )
    assert evaluate(path, "--json", **model)[0]["map"] == pytest.approx(1)


def test_categories_that_are_not_the_models_are_refused(tmp_path, evaluate):
    _, err, status = evaluate(write_coco(tmp_path / "a.json", perfect(0, 2), {0: "cat", 1: "dog", 2: "hen"}))
    assert (status, "'cat'" in err) == (1, True)


def test_photos_elsewhere_need_their_folder(tmp_path, evaluate):
    path = write_coco(tmp_path / "a/b/boxes.json", perfect(0, 2), NAMES, tmp_path / "photos")
    assert "--photos" in evaluate(path)[1]
    assert evaluate(path, "--json", f"--photos={tmp_path / 'photos'}")[0]["map"] == pytest.approx(1)


@pytest.mark.parametrize("folders", ["/another/machine/", "..\\..\\media\\upload\\1\\"])
def test_folders_in_a_file_name_that_lead_nowhere_are_dropped(tmp_path, evaluate, folders):
    path = write_coco(tmp_path / "result.json", perfect(0, 2), NAMES, tmp_path / "images")
    path.write_text(path.read_text().replace('"0.png"', json.dumps(folders + "0.png")), "utf-8-sig")
    assert evaluate(path, "--json")[0]["map"] == pytest.approx(1)


def test_files_that_were_merged_without_new_ids_are_refused(tmp_path, evaluate):
    path = write_coco(tmp_path / "boxes.json", 2 * perfect(0, 2), NAMES)
    path.write_text(
        path.read_text().replace('"id": 1, "file', '"id": 0, "file').replace('"image_id": 1', '"image_id": 0')
    )
    _, err, status = evaluate(path)
    assert (status, "several images have the id 0" in err) == (1, True)


def test_boxes_for_a_photo_of_another_size_are_not_measured(tmp_path, evaluate):
    path = write_coco(
        tmp_path / "boxes.json", [*perfect(0, 2), (painted((64, 64)), perfect(0, 2)[0][1])], NAMES
    )
    report, err, status = evaluate(path, "--json")
    assert (status, report["skipped"], report["map"]) == (1, 1, pytest.approx(1))
    assert "are for 256×256 pixels" in err


@pytest.mark.parametrize("text", ["[]", "{}", '{"images": 3}', '{"images": [{"id": 1}]}', "{"])
def test_other_json_is_refused(tmp_path, evaluate, text):
    (tmp_path / "boxes.json").write_text(text)
    _, err, status = evaluate(tmp_path / "boxes.json")
    assert (status, "boxes.json" in err) == (1, True)


def write_yolo(folder, settings, labels):
    for name in ("valid/images", "valid/labels"):
        (folder / name).mkdir(parents=True)
    (folder / "valid/images/a.b.png").write_bytes(turned(painted((256, 128), red=(64, 0, 128, 64))))
    (folder / "valid/labels/a.b.txt").write_bytes(labels.encode())
    painted(SIZE).save(folder / "valid/images/background.png")
    (folder / "list.txt").write_text("./valid/images/a.b.png\n./valid/images/background.png\n")
    (folder / "data.yaml").write_text(settings)
    return folder / "data.yaml"


BOX = "0 0.375 0.25 0.25 0.5"
YAML = "val: valid/images\nnames: [red, green, blue]\n"


@pytest.mark.parametrize(
    ("settings", "labels"),
    [
        (YAML, f"\ufeff{BOX}\r\n\r\n{BOX}\r\n"),
        (YAML, "0 0.25 0 0.5 0 0.5 0.5 0.25 0.5"),
        (YAML + "kpt_shape: [2, 3]", f"{BOX} 0.1 0.1 2 0.9 0.9 2"),
        ("val: ../valid/images\nnc: 3", BOX),
        ("path: /another/machine\nval: [list.txt]\nnames: {0: no, 1: red}", "1" + BOX[1:]),
    ],
)
def test_ultralytics_data_sets_are_read_as_people_write_them(tmp_path, evaluate, settings, labels):
    report, _, status = evaluate(write_yolo(tmp_path / "set", settings, labels), "--json")
    assert (status, report["images"], report["map"], report["photos"]) == (0, 2, pytest.approx(1), [])


@pytest.mark.parametrize(
    ("settings", "labels", "cause"),
    [
        (YAML, f"{BOX}\n0 96 32 64 64", "line 2: its coordinates are not fractions"),
        (YAML, "0 nan 0.5 0.5 0.5", "not fractions"),
        (YAML, "5" + BOX[1:], "no class 5"),
        (YAML, f"{BOX} 0.9", "neither a box nor a polygon"),
        (YAML, BOX.replace(".", ","), "not numbers"),
        (YAML.replace("valid", "absent"), BOX, "does not exist"),
        (YAML.replace("val:", "test:"), BOX, "has no `val`"),
        ("names: [", BOX, "is not a data.yaml"),
    ],
)
def test_a_mistake_in_a_data_set_is_named(tmp_path, evaluate, settings, labels, cause):
    _, err, status = evaluate(write_yolo(tmp_path / "set", settings, labels))
    assert (status, cause in err) == (1, True), err
