"""Finds the layout of a detector whose files don't name it, from its output's shape and values together.

A shape alone proves little: YOLOX, YOLOv6 and a transposed YOLOv8 all give [batch, 8400, n], and YOLO-NAS looks
like DETR. So the model runs once, and a layout counts only if every column holds what that layout puts there.
"""

import numpy as np

from convserve.engine.ops import Array
from convserve.models.checkpoint import Checkpoint
from convserve.models.detector import Layout
from convserve.models.formats.settings.ambiguous import AmbiguousOutput
from convserve.models.formats.settings.detectors import LAYOUTS, boxes_beside, decodes_sizes, pyramid_strides
from convserve.models.formats.settings.trial_runs import ROUNDING, outputs_for_noise
from convserve.models.sources.config import Config


def recognize(checkpoint: Checkpoint, settings: Config, labels: int) -> Layout:
    """The one layout that fits an output of three axes. Raises AmbiguousOutput if none does, or several."""
    outputs = outputs_for_noise(checkpoint.graph)
    output = outputs[checkpoint.main_output]
    if checkpoint.box_tail:  # the file's NMS shows the boxes' format, so only the scores need checking
        fitting: list[Layout] = ["yolov8"] if _are_fractions(output[4:]) else []
    elif boxes := boxes_beside(checkpoint):
        fitting = _with_separate_boxes(output, outputs[boxes], "scores" in settings, labels)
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


def require_probabilities(checkpoint: Checkpoint, layout: Layout) -> None:
    """Raises AmbiguousOutput if a YOLO layout that the settings name would take keypoints, masks or logits for scores.

    A score slightly below 0 is tolerated, since no threshold would let it through.
    """
    output = outputs_for_noise(checkpoint.graph)[checkpoint.main_output]
    if not _are_fractions(np.abs(output[4:] if layout == "yolov8" else output[:, 4:])):
        raise AmbiguousOutput(
            f"has values outside [0, 1] where the layout {layout} has its scores",
            'another "layout", or export the model again with its metadata',
        )


def _with_separate_boxes(logits: Array, boxes: Array, scores_known: bool, labels: int) -> list[Layout]:
    if not _are_fractions(boxes) or _are_corners(boxes):
        return []
    # On noise, DETR's last class, "no object", wins. Its successors have no such class.
    finds_nothing = np.mean((logits.argmax(1) == logits.shape[1] - 1) & (logits[:, -1] > 0)) > 0.5
    if not (scores_known or finds_nothing or 0 < labels == logits.shape[1] - 1):
        raise AmbiguousOutput(
            "may be DETR's, whose last class means no object, or a successor's, with a sigmoid for each class",
            '"layout": "detr", and "scores": "softmax" for DETR or "sigmoid" for a successor',
        )
    return ["detr"]


def _with_boxes_inside(output: Array, checkpoint: Checkpoint) -> list[Layout]:
    graph, (rows, columns) = checkpoint.graph, output.shape
    side = min(graph.inputs[0].shape[2:], default=0)

    def are_centres_in_pixels(boxes: Array) -> bool:
        return bool(boxes[:, :2].max() > side / 2 and boxes[:, 2:].min() >= 0 and not _are_corners(boxes))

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
    has_classes = columns == 6 and _are_fractions(scores[:, 0]) and not (scores[:, 1] % 1).any()
    if has_classes and _are_corners(boxes) and boxes.max() > side / 2:
        fitting.append("yolov10")
    return fitting


def _are_fractions(values: Array) -> bool:
    return bool(values.min() >= -ROUNDING and values.max() <= 1 + ROUNDING)


def _are_corners(boxes: Array) -> bool:
    """Whether each box's right and bottom would follow its left and top. Among centres and sizes, many do not."""
    return bool((boxes[:, 2:] >= boxes[:, :2]).all())


def _are_offsets(boxes: Array, width: int, side: int) -> bool:
    """Whether boxes are relative to their cells. Otherwise x is in pixels, or rises along a row of cells."""
    return bool(np.abs(boxes).max() < side / 2 and np.mean(np.diff(boxes[:width, 0]) > 0) < 0.9)
