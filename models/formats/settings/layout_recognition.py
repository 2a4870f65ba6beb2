"""Finds the layout of a detector whose files don't name it, from its output's shape and values together.

A shape alone proves little: YOLOX, YOLOv6 and a transposed YOLOv8 all give [batch, 8400, n], and YOLO-NAS looks
like DETR. So the model runs once, and a layout counts only if every column holds what that layout puts there.
"""

import numpy as np

from convserve.engine.cut import OPEN
from convserve.engine.ops import Array
from convserve.models.checkpoint import Checkpoint
from convserve.models.detector import Detector, Layout
from convserve.models.formats.settings.ambiguous import AmbiguousOutput
from convserve.models.formats.settings.detectors import (
    LAYOUTS,
    are_corners,
    boxes_beside,
    decodes_sizes,
    pyramid_strides,
)
from convserve.models.formats.settings.endings import final_function
from convserve.models.formats.settings.trial_runs import ROUNDING, outputs_for_noise
from convserve.models.sources.config import Config

_IN_FRACTIONS = ("detr", "rtdetr", "rtdetr by class")


def recognize(checkpoint: Checkpoint, settings: Config, labels: int) -> Layout:
    """The one layout that fits an output of three axes. Raises AmbiguousOutput if none does, or several."""
    outputs = outputs_for_noise(checkpoint.graph)
    output = outputs[checkpoint.main_output]
    if OPEN in checkpoint.main_output_shape:
        fitting: list[Layout] = []
    elif checkpoint.box_tail:  # the file's NMS shows the boxes' format, so only the scores need checking
        fitting = ["yolov8"] if _are_fractions(output[4:]) else []
    elif boxes := boxes_beside(checkpoint):
        fitting = _with_separate_boxes(output, outputs[boxes], settings, labels)
    else:
        fitting = _with_boxes_inside(output, checkpoint)
    if len(fitting) == 1:
        return fitting[0]
    if fitting:
        choices = " or ".join(f'"layout": "{layout}"' for layout in fitting)
        raise AmbiguousOutput("has values that fit several layouts of a detector", choices)
    raise AmbiguousOutput(
        "has values that fit no layout of a detector for certain",
        f'"layout" ({", ".join(LAYOUTS)}) if the model has one of those, or else its "task"',
    )


def recognize_table(checkpoint: Checkpoint) -> Layout | None:
    """The layout of a table of detections, by which column has the classes. Noise may well give no row to go by."""
    is_class = [_are_whole(column) for column in _outputs(checkpoint)[0][:, 5:].T]
    return "yolov7" if is_class == [True, False] else "yolo-nas" if is_class == [False, True] else None


def require_fitting_values(checkpoint: Checkpoint, detector: Detector) -> None:
    """Raises AmbiguousOutput if a layout that the settings name would misread the output.

    Naming a layout settles doubts, so this refuses only what that layout cannot hold.
    """
    layout, graph = detector.layout, checkpoint.graph
    if layout == "torchvision":  # the types of its outputs have shown which is which
        return
    has_logits = layout == "detr" and checkpoint.scores != "none"
    if has_logits and final_function(graph, graph.outputs[detector.boxes]) == "sigmoid":
        return  # logits may be anything, and the boxes are fractions, so a slow run would show nothing
    if problem := _misfit(detector, *_outputs(checkpoint, detector.boxes), checkpoint):
        raise AmbiguousOutput(
            problem.format(f"the layout {layout.split()[0]}"),
            'another "layout", or export the model again with its metadata',
        )


def _outputs(checkpoint: Checkpoint, boxes: str = "") -> tuple[Array, Array | None]:
    outputs = outputs_for_noise(checkpoint.graph)
    return outputs[checkpoint.main_output], outputs.get(boxes)


def _misfit(detector: Detector, output: Array, boxes: Array | None, checkpoint: Checkpoint) -> str | None:
    """What is wrong with the values, with `{}` for the layout."""
    layout, classes = detector.layout, output[:0]
    if boxes is not None:
        scores = output if checkpoint.scores == "none" else output[:0]
    elif layout == "yolov8":
        boxes, scores = output[:4].T, output[4 : 4 + detector.classes]
    elif layout in ("yolov10", "rtdetr"):
        boxes, scores, classes = output[:, :4], output[:, 4], output[:, 5]
    elif layout == "yolov7 table":
        boxes, scores, classes = output[:, 1:5], output[:, 6], output[:, 5]
    elif layout == "yolo-nas table":
        boxes, scores, classes = output[:, 1:5], output[:, 5], output[:, 6]
    else:
        boxes, scores = output[:, :4], output[:, 4:]

    # A score slightly below 0 is tolerated, since no threshold would let it through.
    if not _are_fractions(np.abs(scores)):
        return "has values outside [0, 1] where {} has its scores"
    if not _are_whole(classes):
        return "has fractions where {} has its classes"
    if not boxes.any() or layout == "yolox":  # whose boxes are offsets and logarithms, of any size
        return None
    if layout in _IN_FRACTIONS and not _are_fractions(boxes):
        return "has boxes outside [0, 1], and {} has them in fractions of the input"
    if layout not in _IN_FRACTIONS and _are_fractions(np.abs(boxes)):
        return "has boxes within [0, 1], and {} has them in pixels"
    if detector.corners and np.mean((boxes[:, 2:] >= boxes[:, :2]).all(1)) < 0.5:
        return "has boxes that end before they begin, as {} reads their corners"
    return None


def _with_separate_boxes(logits: Array, boxes: Array, settings: Config, labels: int) -> list[Layout]:
    if are_corners(boxes) and not _are_fractions(boxes) and _are_fractions(logits):
        if "mean" not in settings:
            raise AmbiguousOutput(
                "may be YOLO-NAS's, or that of a detector which takes other pixels, such as DAMO-YOLO",
                '"layout": "yolo-nas", and for any other detector its "mean" and "std"',
            )
        return ["yolo-nas"]
    if not _are_fractions(boxes) or are_corners(boxes):
        return []
    # On noise, DETR's last class, "no object", wins. Its successors have no such class.
    finds_nothing = np.mean((logits.argmax(1) == logits.shape[1] - 1) & (logits[:, -1] > 0)) > 0.5
    if not ("scores" in settings or finds_nothing or 0 < labels == logits.shape[1] - 1):
        raise AmbiguousOutput(
            "may be DETR's, whose last class means no object, or a successor's, with a sigmoid for each class",
            '"layout": "detr", and "scores": "softmax" for DETR or "sigmoid" for a successor',
        )
    return ["detr"]


def _with_boxes_inside(output: Array, checkpoint: Checkpoint) -> list[Layout]:
    graph, (rows, columns) = checkpoint.graph, output.shape
    side = min(graph.inputs[0].shape[2:], default=0)

    def are_centres_in_pixels(boxes: Array) -> bool:
        return bool(boxes[:, :2].max() > side / 2 and boxes[:, 2:].min() >= 0 and not are_corners(boxes))

    fitting: list[Layout] = []
    by_column = rows > 4 and pyramid_strides(graph, columns) and _are_fractions(output[4:])
    if by_column and are_centres_in_pixels(output[:4].T) and not decodes_sizes(graph):
        fitting.append("yolov8")
    if columns < 6:
        return fitting
    boxes, scores = output[:, :4], output[:, 4:]
    if pyramid_strides(graph, rows / 3) and _are_fractions(scores) and are_centres_in_pixels(boxes):
        # YOLOv5 and YOLOv7 differ only in how they score a one-class model.
        fitting += ["yolov5", "yolov7"] if columns == 6 else ["yolov5"]
    if (strides := pyramid_strides(graph, rows)) and _are_fractions(scores):
        width = -(-graph.inputs[0].shape[3] // strides[0])
        if are_centres_in_pixels(boxes) if decodes_sizes(graph) else _are_offsets(boxes, width, side):
            fitting.append("yolox")
    has_classes = columns == 6 and _are_fractions(scores[:, 0]) and _are_whole(scores[:, 1])
    if has_classes and are_corners(boxes) and boxes.max() > side / 2:
        fitting.append("yolov10")
    if has_classes and _are_fractions(boxes) and not are_corners(boxes):
        fitting.append("rtdetr")
    return fitting


def _are_fractions(values: Array) -> bool:
    return bool(((values >= -ROUNDING) & (values <= 1 + ROUNDING)).all())


def _are_whole(values: Array) -> bool:
    return not (values % 1).any()


def _are_offsets(boxes: Array, width: int, side: int) -> bool:
    """Whether boxes are relative to their cells. Otherwise x is in pixels, or rises along a row of cells."""
    return bool(np.abs(boxes).max() < side / 2 and np.mean(np.diff(boxes[:width, 0]) > 0) < 0.9)
