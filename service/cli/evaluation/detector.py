"""A detector's mean average precision, by COCO's rules, as faster-coco-eval computes it."""

from argparse import Namespace
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from convserve.engine.errors import InputError
from convserve.engine.reports.tables import table
from convserve.models.runner import Runner
from convserve.models.tasks.detection import Detection
from convserve.service.cli.evaluation.boxes import BoxDataSet, TrueBox, model_classes
from convserve.service.cli.evaluation.class_names import ClassNames
from convserve.service.cli.evaluation.coco_json import read_coco_json
from convserve.service.cli.evaluation.report import SHOWN, Report, results_for, size_mismatch
from convserve.service.cli.evaluation.yolo_yaml import read_yolo_yaml
from convserve.service.cli.terminal import notice

THRESHOLD = 0.001
"""Precision is averaged over every recall, so the unlikely boxes count too."""
_READERS = {".json": read_coco_json, ".yaml": read_yolo_yaml, ".yml": read_yolo_yaml}

Annotation = dict[str, Any]
"""A true or a found box, as COCO's format has it."""


@dataclass(frozen=True)
class ClassPrecision:
    index: int
    label: str
    boxes: int
    ap: float
    ap_50: float


@dataclass(frozen=True)
class PhotoErrors:
    """At the model's default threshold, and an IoU of 0.5."""

    file: str
    boxes: int
    missed: int
    false: int


@dataclass(frozen=True)
class Precision(Report):
    map: float
    """The mean over the classes, and over IoU thresholds from 0.5 to 0.95."""
    map_50: float
    map_75: float
    map_by_size: dict[str, float | None]
    """For small, medium and large objects. None if the data set has no such object."""
    classes: list[ClassPrecision]
    """Worst first."""
    photos: list[PhotoErrors]
    """Those with an error, worst first."""

    def __str__(self) -> str:
        classes = [
            {
                "Worst classes": each.label,
                "Boxes": f"{each.boxes:,}",
                "AP": f"{each.ap:.3f}",
                "AP50": f"{each.ap_50:.3f}",
            }
            for each in self.classes[:SHOWN]
        ]
        photos = [
            {
                "Worst photos": each.file,
                "Boxes": str(each.boxes),
                "Missed": str(each.missed),
                "False": str(each.false),
            }
            for each in self.photos[:SHOWN]
        ]
        head = f"Box mAP {self.map:.3f}, mAP50 {self.map_50:.3f}, mAP75 {self.map_75:.3f}, on {self.images:,} images"
        numbers = "Boxes", "AP", "AP50", "Missed", "False"
        return "\n\n".join([head, *(table(rows, numbers) for rows in (classes, photos) if rows)])


def measure(model: Runner, args: Namespace) -> Precision:
    if not find_spec("faster_coco_eval"):
        raise InputError("measuring a detector needs COCO's evaluator: pip install 'convserve[eval]'")
    data = _read(args.data, args.photos)
    names = ClassNames(model.classes, model.checkpoint.labels, model.checkpoint.class_ids)
    classes = model_classes(data, names)
    files: list[str] = []
    true: list[Annotation] = []
    found: list[Annotation] = []
    for file, result in results_for(model, list(data.photos), model.task.options(threshold=THRESHOLD)):
        photo = data.photos[file]
        if photo.size not in (None, result.size):
            notice(f"skipped {file}: {size_mismatch(photo.size or result.size, result.size)}")
            continue
        scale = result.size * 2 if data.in_fractions else (1, 1, 1, 1)
        true += (_true(len(files), classes[each.category], each, scale) for each in photo.boxes)
        found += (_found(len(files), each) for each in result.detections)
        files.append(file)
    counts = Counter(each["category_id"] for each in true if not each["iscrowd"])
    if not counts:
        raise InputError("no photo that has a box could be measured")

    # [IoU thresholds, recalls, classes, sizes], with -1 where a class has no object of a size.
    precision = _evaluated(len(files), true, found, sorted(counts)).eval["precision"][..., -1]
    by_class = [
        ClassPrecision(index, names.labels[index], counts[index], float(each.mean()), float(each[0].mean()))
        for index, each in zip(sorted(counts), np.moveaxis(precision[..., 0], 2, 0), strict=True)
    ]
    by_size = {
        size: float(each[each >= 0].mean()) if each.max() >= 0 else None
        for size, each in zip(
            ("small", "medium", "large"), np.moveaxis(precision[..., 1:], 3, 0), strict=True
        )
    }
    shown = model.task.options().threshold
    return Precision(
        len(files),
        len(data.photos) - len(files),
        float(precision[..., 0].mean()),
        float(precision[0, ..., 0].mean()),
        float(precision[5, ..., 0].mean()),
        by_size,
        sorted(by_class, key=lambda each: (each.ap, -each.boxes)),
        _worst_photos(files, true, [each for each in found if each["score"] > shown], sorted(counts)),
    )


def _read(path: Path, photo_folder: Path | None) -> BoxDataSet:
    if path.is_dir() and (path / "data.yaml").is_file():
        path /= "data.yaml"
    if path.suffix.lower() not in _READERS:
        raise InputError(
            f"a detector is measured on COCO's JSON file or Ultralytics' data.yaml, and {path} is neither"
        )
    return _READERS[path.suffix.lower()](path, photo_folder)


def _true(image: int, index: int, true: TrueBox, scale: Sequence[int]) -> Annotation:
    box = [value * factor for value, factor in zip(true.box, scale, strict=True)]
    area = true.area or box[2] * box[3]
    return {"image_id": image, "category_id": index, "bbox": box, "area": area, "iscrowd": int(true.is_crowd)}


def _found(image: int, detection: Detection) -> Annotation:
    left, top, right, bottom = detection.box
    box = TrueBox(detection.index, (left, top, right - left, bottom - top))
    return _true(image, detection.index, box, (1, 1, 1, 1)) | {"score": detection.score}


def _evaluated(
    images: int,
    true: Sequence[Annotation],
    found: Sequence[Annotation],
    classes: Sequence[int],
    **parameters: object,
) -> Any:
    """The evaluator, after it has run. Each annotation's id is its place in its list, counting from 1."""
    from faster_coco_eval import COCO, COCOeval_faster

    def data_set(annotations: Sequence[Annotation]) -> Any:
        for number, each in enumerate(annotations, 1):
            each["id"] = number
        listed: Mapping[str, object] = {
            "images": [{"id": image} for image in range(images)],
            "categories": [{"id": index} for index in classes],
            "annotations": annotations,
        }
        return COCO(listed, use_deepcopy=False)

    evaluator = COCOeval_faster(data_set(true), data_set(found), "bbox")
    vars(evaluator.params).update(parameters)
    evaluator.evaluate()
    evaluator.accumulate()
    return evaluator


def _worst_photos(
    files: Sequence[str], true: Sequence[Annotation], found: Sequence[Annotation], classes: Sequence[int]
) -> list[PhotoErrors]:
    """Boxes of classes that the data set lacks are not false, and a crowd is not missed."""
    found = [each for each in found if each["category_id"] in classes]
    parameters = {"iouThrs": np.array([0.5]), "areaRng": [[0, 1e10]], "maxDets": [len(found) + 1]}
    pairs = [
        pair.split("_") for pair in _evaluated(len(files), true, found, classes, **parameters).eval["matched"]
    ]
    right, matched = ({int(pair[side]) for pair in pairs} for side in (0, 1))
    objects = [each for each in true if not each["iscrowd"]]
    boxes = Counter(each["image_id"] for each in objects)
    missed = Counter(each["image_id"] for each in objects if each["id"] not in matched)
    false = Counter(each["image_id"] for each in found if each["id"] not in right)
    return [PhotoErrors(files[i], boxes[i], missed[i], false[i]) for i, _ in (missed + false).most_common()]
