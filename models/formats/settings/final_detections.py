"""Reads a detector that ends in its own suppression, and gives its detections as a table or as parallel lists.

A table has rows of seven numbers, the first of which is the photo's place in the batch. Lists are separate outputs of
boxes, scores and integer classes. Either way, the number of detections may depend on the photo.
"""

from dataclasses import replace

from convserve.engine.cut import OPEN
from convserve.models.checkpoint import Checkpoint
from convserve.models.detector import Detector, Layout
from convserve.models.formats.settings.ambiguous import AmbiguousOutput
from convserve.models.formats.settings.trial_runs import outputs_for_noise

_TABLE = 1, OPEN, 7
TABLES: dict[Layout, Layout] = {"yolov7": "yolov7 table", "yolo-nas": "yolo-nas table"}
"""What each of these layouts means for a file whose output is a table."""
_LISTS: tuple[Layout, ...] = ("torchvision", "yolo-nas")
_MAX_DETECTIONS = 1000
"""The default limit. The file has its own too."""


def is_table(checkpoint: Checkpoint) -> bool:
    return checkpoint.main_output_shape == _TABLE


def are_given(checkpoint: Checkpoint) -> bool:
    return is_table(checkpoint) or _lists(checkpoint) is not None


def read(checkpoint: Checkpoint, layout: Layout | None) -> tuple[Checkpoint, Detector]:
    """The checkpoint, whose main output is now the one with the scores, and how to read it in this layout."""
    names = _lists(checkpoint)
    fitting = _LISTS if names else tuple(TABLES)
    if layout not in fitting:
        raise AmbiguousOutput(
            "holds final detections, but not in a layout that is certain",
            " or ".join(f'"layout": "{each}"' for each in fitting),
        )
    detector = Detector("torchvision", 0, corners=True, iou=None, max_detections=_MAX_DETECTIONS)
    if layout == "torchvision":  # which returns all that passes the threshold in the network itself
        detector = replace(detector, threshold=0)
    if not names:
        return checkpoint, replace(detector, layout=TABLES[layout])
    boxes, scores, classes = names
    detector = replace(detector, boxes=boxes, class_indices=classes)
    return _with_further_outputs(replace(checkpoint, output=scores), detector)


def _lists(checkpoint: Checkpoint) -> tuple[str, str, str] | None:
    """The names of the boxes, the scores and the classes. Exporters number them, in any order."""
    shapes = {name: value.shape for name, value in checkpoint.graph.outputs.items()}
    boxes = next((name for name, shape in shapes.items() if shape[2:] == (4,)), None)
    lists = [name for name, shape in shapes.items() if boxes and shape == shapes[boxes][:2]]
    if not boxes or len(lists) != 2 or checkpoint.tail:
        return None
    by_kind = {checkpoint.signature.outputs[name].dtype.kind: name for name in lists}
    return (boxes, by_kind["f"], by_kind["i"]) if by_kind.keys() == {"f", "i"} else None


def _with_further_outputs(checkpoint: Checkpoint, detector: Detector) -> tuple[Checkpoint, Detector]:
    """Takes Keypoint R-CNN's keypoints, and warns of Mask R-CNN's masks."""
    for name, value in checkpoint.graph.outputs.items():
        if len(value.shape) == 4:
            count = value.shape[2]
            if count == OPEN:  # a loop makes them, which hides their shape
                count = outputs_for_noise(checkpoint.graph)[name].shape[1]
            detector = replace(detector, keypoints=(count, 3), keypoints_output=name)
        elif len(value.shape) == 5:
            warning = f"results have its boxes without their masks, which /v2 gives as the output {name}"
            checkpoint = replace(checkpoint, warnings=(*checkpoint.warnings, warning))
    return checkpoint, detector
