"""Works out what an Ultralytics detector gives for each box after its classes: keypoints, an angle, or a mask."""

from dataclasses import replace
from math import prod

from convserve.engine.errors import require
from convserve.models.checkpoint import Checkpoint
from convserve.models.detector import Detector
from convserve.models.formats.settings.ultralytics import UltralyticsMetadata


def count_extra_columns(checkpoint: Checkpoint, export: UltralyticsMetadata) -> int:
    """How many numbers follow each box's classes, according to the metadata."""
    if prototypes := _prototypes(checkpoint, export):
        return checkpoint.graph.outputs[prototypes].shape[1]
    return prod(export.keypoints) if export.keypoints else int(export.oriented)


def with_extra_columns(detector: Detector, checkpoint: Checkpoint, export: UltralyticsMetadata) -> Detector:
    if not (count := count_extra_columns(checkpoint, export)):
        return detector
    shape = checkpoint.main_output_shape
    present = {"yolov8": shape[1] - 4 - detector.classes, "yolov10": shape[2] - 6}.get(detector.layout)
    require(
        present == count,
        f"its output {checkpoint.main_output} has shape {list(shape)}, which in the layout {detector.layout} does not "
        f"end in the {count} numbers of keypoints, an angle or a mask that its metadata implies",
    )
    if prototypes := _prototypes(checkpoint, export):
        size, (height, width) = (
            checkpoint.graph.inputs[0].shape[2:],
            checkpoint.graph.outputs[prototypes].shape[2:],
        )
        stride = size[0] // height
        require(
            (stride * height, stride * width) == size,
            f"its mask prototypes of {height}×{width} do not divide its input of {list(size)} evenly",
        )
    return replace(
        detector,
        corners=detector.corners and not export.oriented,
        oriented=export.oriented,
        keypoints=export.keypoints,
        prototypes=prototypes,
    )


def _prototypes(checkpoint: Checkpoint, export: UltralyticsMetadata) -> str:
    """The name of that output, or "" if the model has no masks or they have been cut out of its file."""
    maps = [name for name, value in checkpoint.graph.outputs.items() if len(value.shape) == 4]
    return maps[0] if export.has_masks and maps else ""
