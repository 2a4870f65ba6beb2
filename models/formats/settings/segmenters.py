"""Works out how to read a segmenter's output, and whether an undescribed 4-D output is a segmenter's at all."""

from dataclasses import replace
from typing import get_args

from convserve.engine.errors import require
from convserve.engine.ops import (
    Activation,
    Arithmetic,
    BatchNorm,
    Conv,
    ConvTranspose,
    Quantize,
    Resize,
    Softmax,
    Transpose,
)
from convserve.engine.selections import INVALID_PIXEL
from convserve.models.checkpoint import Checkpoint, MaskScaling
from convserve.models.formats.settings.ambiguous import AmbiguousOutput
from convserve.models.formats.settings.endings import OutputRange
from convserve.models.formats.settings.ultralytics import UltralyticsMetadata
from convserve.models.sources.config import Config

SETTINGS = ("classes_last", "mask_scaling")


def read_segmenter(checkpoint: Checkpoint, settings: Config, export: UltralyticsMetadata) -> Checkpoint:
    shape, size = checkpoint.main_output_shape, checkpoint.graph.inputs[0].shape[2:]
    forms = f"[batch, height, width] or that with an axis of up to {INVALID_PIXEL} classes, second or last"
    require(len(shape) in (3, 4), f"its output {checkpoint.main_output} has shape {list(shape)}, not {forms}")
    checkpoint = replace(checkpoint, classes_last=len(shape) == 4 and _classes_last(checkpoint, settings))
    is_map = len(shape) == 4 or _has_proportions(shape[1:], size, within=4)
    if not is_map or checkpoint.mask_shape[1] > INVALID_PIXEL:
        raise AmbiguousOutput(f"is not {forms}", 'another "task" or "output"')
    # transformers names its output "logits", and resizes those before the argmax. So must any model with coarse logits.
    coarse = checkpoint.mask_shape[2:] != size
    scaling: MaskScaling = "logits" if coarse or checkpoint.main_output == "logits" else "classes"
    if (
        export.settings.values.get("task") == "segmentation"
    ):  # Ultralytics scales whatever the file gives, with torch
        scaling = "classes-floor" if checkpoint.tail or len(shape) == 3 else "logits"
    return replace(
        checkpoint,
        mask_scaling=settings.choice("mask_scaling", scaling, get_args(MaskScaling)),
        mask_threshold=settings.zero_to_one("threshold", checkpoint.mask_threshold),
    )


def is_evident(checkpoint: Checkpoint, settings: Config, labels: int) -> bool:
    """Whether a 4-D output certainly holds class scores, and not depths, colours, flows or features."""
    if any(key in settings for key in (*SETTINGS, "threshold")):
        return True
    axis = 3 if _classes_last(checkpoint, settings) else 1
    channels = checkpoint.main_output_shape[axis]
    if channels == 1:  # even a sigmoid may give a matte or a disparity
        return labels in (1, 2)
    if channels > INVALID_PIXEL:
        return False
    if labels == channels or checkpoint.main_output == "logits":
        return True
    if checkpoint.tail and checkpoint.main_output not in checkpoint.output_shapes:
        return True  # the file itself chooses classes
    return OutputRange(
        checkpoint.graph, checkpoint.graph.outputs[checkpoint.main_output], axis
    ).adds_up_to_one


def _classes_last(checkpoint: Checkpoint, settings: Config) -> bool:
    """Whether the class axis is last: by the settings, else by the last convolution's channels, else by the shape."""
    if "classes_last" in settings:
        return settings.flag("classes_last", False)
    if (axis := _channel_axis(checkpoint)) in (1, 3):
        return axis == 3
    shape, size = checkpoint.main_output_shape, checkpoint.graph.inputs[0].shape[2:]
    first, last = (_has_proportions(sides, size, within=1.25) for sides in (shape[2:], shape[1:3]))
    if first == last and min(shape[1], shape[3]) <= INVALID_PIXEL < max(shape[1], shape[3]):
        return shape[3] <= INVALID_PIXEL
    if first == last:
        raise AmbiguousOutput(
            "may have its classes on the second axis or on the last",
            '"task": "segmentation", and "classes_last": false or true',
        )
    return last


def _channel_axis(checkpoint: Checkpoint) -> int | None:
    """The output's axis that has the last convolution's channels, if they can be followed there."""
    graph, axes = checkpoint.graph, [0, 1, 2, 3]
    node = graph.producers.get(graph.outputs[checkpoint.main_output])
    while node and len(node.output.shape) == 4:
        match node.op:
            case Conv() | ConvTranspose() | Resize():
                return axes.index(1)
            case Transpose(order):
                axes = [order[axis] for axis in axes]
            case Activation() | Arithmetic() | BatchNorm() | Quantize() | Softmax():
                pass
            case _:
                break
        node = graph.producers.get(node.inputs[0])
    return None


def _has_proportions(sides: tuple[int, ...], size: tuple[int, ...], within: float) -> bool:
    """Whether a map's height over its width is that of the input, within a factor."""
    return len(size) != 2 or 1 / within <= sides[0] * size[1] / (sides[1] * size[0]) <= within
