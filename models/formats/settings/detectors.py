"""The layouts of detectors' outputs, with each family's default preprocessing and post-processing settings."""

from dataclasses import replace
from math import ceil
from typing import Any

import numpy as np

from convserve.engine.cut import OPEN
from convserve.engine.errors import ModelError, require
from convserve.engine.graph import Graph
from convserve.engine.ops import Activation, Array
from convserve.models.checkpoint import Checkpoint, Tail
from convserve.models.detector import MIN_TILE, Detector, Layout
from convserve.models.formats.settings import text, torchvision
from convserve.models.formats.settings.instances import count_extra_columns, with_extra_columns
from convserve.models.formats.settings.trial_runs import ROUNDING, outputs_for_noise
from convserve.models.formats.settings.ultralytics import LETTERBOX, UltralyticsMetadata
from convserve.models.sources.config import Config

SETTINGS = ("layout", "threshold", "iou", "max_detections", "tile")
LAYOUTS: dict[str, Layout] = {
    "yolov5": "yolov5",
    "yolov7": "yolov7",
    "yolov8": "yolov8",
    "yolo11": "yolov8",
    "yolov10": "yolov10",
    "yolo26": "yolov10",
    "yolox": "yolox",
    "yolo-nas": "yolo-nas",
    "detr": "detr",
    "rtdetr": "rtdetr",
    "torchvision": "torchvision",
    "db": "db",
}
_SHAPES = {
    "yolov5": "[batch, anchors, 5 + classes]",
    "yolov7": "[batch, anchors, 5 + classes]",
    "yolov8": "[batch, 4 + classes, anchors]",
    "yolov10": "[batch, boxes, 6]",
    "yolox": "[batch, cells of the grids at strides 8, 16 and 32, 5 + classes]",
    "yolo-nas": "[batch, anchors, classes], beside another of [batch, anchors, 4]",
    "detr": "[batch, queries, classes + 1], beside another of [batch, queries, 4]",
    "rtdetr": "[batch, boxes, 6] or [batch, queries, 4 + classes]",
    "torchvision": "three outputs: [boxes, 4], and their scores and integer classes",
}
IMAGE_SETTINGS: dict[Layout, dict[str, Any]] = {
    "yolov5": LETTERBOX,
    "yolov7": LETTERBOX,
    "yolov8": LETTERBOX,
    "yolov10": LETTERBOX,
    "yolox": {"crop": "top-left", "resizer": "opencv", "mean": 0, "std": 1 / 255, "channels": "BGR"},
    "detr": {"crop": "squash", "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]},
    "yolo-nas": LETTERBOX,
    "rtdetr": LETTERBOX | {"crop": "squash"},
    "torchvision": torchvision.IMAGE_SETTINGS,
    "db": text.DETECTOR_IMAGE_SETTINGS,
}
_PYRAMIDS = (8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32)


def exported(checkpoint: Checkpoint, export: UltralyticsMetadata) -> Layout | None:
    """The layout of a file that has Ultralytics' metadata."""
    shape = checkpoint.main_output_shape
    if not export.classes or len(shape) != 3:
        return None
    has_queries = (
        shape[2] in (6, 4 + export.classes) and "task" in export.settings and not checkpoint.box_tail
    )
    # RT-DETR's metadata may be just like a YOLO's, but its boxes are fractions of the input.
    if has_queries and np.abs(_trial_output(checkpoint)[:, :4]).max() <= 1 + ROUNDING:
        return "rtdetr"
    extra = count_extra_columns(checkpoint, export)
    if checkpoint.box_tail or shape[1] == 4 + export.classes + extra:
        return "yolov8"
    if "task" not in export.settings or 6 != shape[2] == 5 + export.classes:
        return "yolov5"
    return "yolov10" if shape[2] == 6 + extra else "yolov8"


def _trial_output(checkpoint: Checkpoint) -> Array:
    return outputs_for_noise(checkpoint.graph)[checkpoint.main_output]


def with_scores_as_main(checkpoint: Checkpoint, layout: Layout | None) -> Checkpoint:
    """Makes the scores the main output, if that is now the boxes which lie beside them."""
    outputs, main = checkpoint.graph.outputs, checkpoint.main_output
    shape = outputs[main].shape
    others = [name for name, x in outputs.items() if name != main and x.shape[:-1] == shape[:-1]]
    if shape[2:] != (4,) or len(others) != 1:
        return checkpoint
    swapped = replace(checkpoint, output=others[0])
    if outputs[others[0]].shape != shape:
        return swapped
    if layout not in (None, "yolo-nas"):
        return checkpoint
    values = _trial_output(
        checkpoint
    )  # with four classes, only corners in pixels tell the boxes from the scores
    side = min(checkpoint.graph.inputs[0].shape[2:], default=0)
    return swapped if are_corners(values) and values.max() > side / 2 else checkpoint


def are_corners(boxes: Array) -> bool:
    """Whether each box's right and bottom would follow its left and top. Among centres and sizes, many do not."""
    return bool((boxes[:, 2:] >= boxes[:, :2]).all())


def read_detector(checkpoint: Checkpoint, layout: Layout, export: UltralyticsMetadata) -> Detector:
    """How to read the output in this layout, with its library's defaults."""
    graph, shape = checkpoint.graph, checkpoint.main_output_shape
    if layout == "yolov10" and checkpoint.box_tail:  # without its NMS, this is YOLOv8's head
        layout = "yolov8"
    mismatch = (
        f"its output {checkpoint.main_output} has shape {list(shape)}, "
        f"but the layout {layout} is {_SHAPES[layout]}"
    )
    require(len(shape) == 3 and OPEN not in shape and layout != "torchvision", mismatch)
    if layout == "yolox" and decodes_sizes(graph):
        detector = Detector("yolov5", shape[2] - 5, iou=0.45)  # exported with its boxes decoded
    elif layout == "yolox":
        detector = Detector(layout, shape[2] - 5, strides=pyramid_strides(graph, shape[1]), iou=0.45)
        require(bool(detector.strides), mismatch)
    elif layout == "detr":
        # DETR's successors apply a sigmoid to each class, and have no "no object" class.
        independent = checkpoint.scores == "sigmoid"
        classes, boxes = shape[2] - (not independent), boxes_beside(checkpoint)
        detector = Detector(layout, classes, boxes=boxes, every_class=independent, threshold=0.5, iou=None)
        require(bool(boxes), mismatch)
    elif layout == "yolo-nas":
        detector = Detector(layout, shape[2], corners=True, boxes=boxes_beside(checkpoint))
        require(bool(detector.boxes), mismatch)
    elif layout == "rtdetr" and shape[2] == 6 and not (_trial_output(checkpoint)[:, 5] % 1).any():
        detector = Detector(layout, export.classes, iou=None)
    elif layout == "rtdetr":
        detector = Detector("rtdetr by class", shape[2] - 4, iou=None)
    elif layout == "yolov10":
        require(shape[2] >= 6, mismatch)
        detector = Detector(layout, export.classes, corners=True, iou=None)
    else:
        class_columns = shape[1] - 4 if layout == "yolov8" else shape[2] - 5
        require(
            export.classes <= class_columns, f"{mismatch}, and its metadata names {export.classes} classes"
        )
        detector = Detector(layout, export.classes or class_columns)
        if layout == "yolov5":  # the defaults of each one's detect.py
            detector = replace(detector, iou=0.45, max_detections=1000)
        elif layout == "yolov7":
            detector = replace(detector, iou=0.45, objectness_alone=detector.classes == 1)
    require(detector.classes > 0 or detector.layout in ("yolov10", "rtdetr"), mismatch)
    detector = with_extra_columns(detector, checkpoint, export)
    if checkpoint.box_tail:
        detector = _with_tail_settings(detector, graph, checkpoint.main_output, checkpoint.box_tail)
    return detector


def with_settings(detector: Detector, settings: Config) -> Detector:
    if 0 < (tile := settings.count("tile", 0)) < MIN_TILE:
        settings.refuse("tile", f"a tile's side in pixels, of at least {MIN_TILE}")
    limit = settings.count("max_detections", detector.max_detections)
    return replace(
        detector,
        tile=tile,
        # A written folder states the layout's own default, which nobody chose with tiles in mind.
        max_tiled_detections=detector.max_tiled_detections if limit == detector.max_detections else limit,
        threshold=settings.zero_to_one("threshold", detector.threshold),
        iou=settings.zero_to_one("iou", detector.iou),
        max_detections=limit,
    )


def _with_tail_settings(detector: Detector, graph: Graph, output: str, tail: Tail) -> Detector:
    """Copies the settings of the file's own NMS, found by running it on two anchors that have the same box."""
    head, box = np.zeros(graph.outputs[output].shape, np.float32), [10, 20, 30, 60]
    require(head.shape[2] > 1, "it has only one anchor to choose from")
    last = 3 + detector.classes
    head[0, :4, :2] = np.reshape(box, (4, 1))
    head[0, last, :2] = 0.97, 0.98
    head[0, 4, 0] = 0.99
    inputs = {value.name: np.zeros(value.shape, np.float32) for value in graph.inputs}
    outputs = {name: np.zeros(value.shape, np.float32) for name, value in graph.outputs.items()}
    rows = tail(inputs, outputs | {output: head})[output]
    if rows.ndim != 3 or rows.shape[2] < 6 or abs(rows[0, 0, 4] - 0.99) > 1e-3:
        raise ModelError("it chooses its boxes in the graph, but not as rows of box, score and class")
    found = int((rows[0, :, 4] > 0.9).sum())
    return replace(
        detector,
        corners=not detector.oriented and rows[0, 0, :4].tolist() == box,
        every_class=found == 3,
        across_classes=found == 1 and detector.classes > 1,
        threshold=max(detector.threshold, tail.threshold or 0),
        iou=tail.iou if tail.threshold is None else tail.iou or detector.iou,
        max_detections=rows.shape[1],
    )


def decodes_sizes(graph: Graph) -> bool:
    """Whether the graph has an Exp. Of the supported layouts, only YOLOX has one, to decode its boxes' sizes."""
    return any(node.op == Activation("Exp") for node in graph.nodes)


def pyramid_strides(graph: Graph, cells: float) -> tuple[int, ...]:
    """The strides of the standard feature pyramid that has this many cells at the graph's input size, if any."""
    size = graph.inputs[0].shape[2:]
    for strides in _PYRAMIDS if len(size) == 2 else ():
        if sum(ceil(size[0] / stride) * ceil(size[1] / stride) for stride in strides) == cells:
            return strides
    return ()


def boxes_beside(checkpoint: Checkpoint) -> str:
    """The name of another output that has a box for each row of the main output, or ""."""
    outputs = checkpoint.graph.outputs
    shape = (*outputs[checkpoint.main_output].shape[:2], 4)
    return next(
        (name for name, value in outputs.items() if name != checkpoint.main_output and value.shape == shape),
        "",
    )
