"""Writes a quantised model as a folder: a standard ONNX file, and the settings that say how to use it."""

import json
from dataclasses import replace
from pathlib import Path

import onnx

from convserve.engine.cpu.onnx_file import to_onnx
from convserve.engine.errors import require
from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Transpose
from convserve.models.checkpoint import Checkpoint
from convserve.models.formats.converted import MODEL, SETTINGS
from convserve.models.formats.exported import read_exported
from convserve.models.images.preprocessing import FITS, Preprocessing

_KEPT = (
    "task",
    "main_output",
    "input_shapes",
    "output_shapes",
    "preprocessing",
    "labels",
    "scores",
    "detector",
    "mask_threshold",
    "mask_scaling",
    "classes_last",
)
"""What the written model must share with the original, besides its answers."""


def write_folder(original: Checkpoint, graph: Graph, folder: Path) -> Checkpoint:
    """Writes `graph` with the original's settings into an empty folder, and loads it again from there."""
    if original.channels_last:
        graph = _with_channels_last_input(graph)
    (folder / MODEL).write_bytes(to_onnx(graph, _metadata(original)))
    settings = _image_settings(original) | _task_settings(original)
    lines = (
        f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in settings.items() if value is not None
    )
    (folder / SETTINGS).write_text("{\n" + ",\n".join(lines) + "\n}\n")

    written = read_exported([folder / MODEL], None)
    for name in _KEPT:
        require(
            getattr(written, name) == getattr(original, name),
            f"a settings file cannot describe its {name.replace('_', ' ')}",
        )
    return written


def _with_channels_last_input(graph: Graph) -> Graph:
    (photo,) = graph.inputs
    own = Value(photo.name, tuple(photo.shape[axis] for axis in (0, 2, 3, 1)))
    turn = Node(Transpose((0, 3, 1, 2)), (own,), photo, (photo.name,))
    turned = replace(graph, inputs=(own,), nodes=(turn, *graph.nodes))
    return turned.with_values({photo: replace(photo, name=f"{photo.name}.transpose")})


def _metadata(original: Checkpoint) -> dict[str, str]:
    """An ONNX file's own metadata, in which Ultralytics describes its outputs."""
    if original.format != "onnx" or not isinstance(original.origin, Path):
        return {}
    model = onnx.load(original.origin, format="protobuf", load_external_data=False)
    return {entry.key: entry.value for entry in model.metadata_props}


def _image_settings(checkpoint: Checkpoint) -> dict[str, object]:
    recipe = checkpoint.preprocessing
    assert recipe, "photos have been through this model"
    return {
        "size": recipe.size,
        "resize": recipe.resize,
        "crop": {fit: name for name, fit in FITS.items()}.get(recipe.fit, recipe.fit),
        "interpolation": recipe.interpolation,
        "resizer": recipe.resizer,
        "rounding": _rounding(recipe),
        "mean": recipe.mean,
        "std": recipe.std,
        "channels": recipe.channels,
        "bit_depth": recipe.bit_depth,
        "transparency": recipe.transparency,
    }


def _rounding(recipe: Preprocessing) -> str:
    if recipe.longer_side == "round":
        return "paddle"
    return "torchvision" if recipe.crop_offset == "round" else "transformers"


def _task_settings(checkpoint: Checkpoint) -> dict[str, object]:
    settings: dict[str, object] = {
        "task": checkpoint.task,
        "output": checkpoint.main_output,
        "scores": checkpoint.scores,
    }
    if detector := checkpoint.detector:
        settings |= {key: getattr(detector, key) for key in ("layout", "threshold", "iou", "max_detections")}
        settings["tile"] = detector.tile or None
    if checkpoint.task == "segmentation":
        settings |= {
            "threshold": checkpoint.mask_threshold,
            "mask_scaling": checkpoint.mask_scaling,
            "classes_last": checkpoint.classes_last,
        }
    if image := checkpoint.image_output:
        settings["output_interpolation"] = image.interpolation
        if image.ranges:
            settings["output_range"] = image.ranges[0] if len(set(image.ranges)) == 1 else "input"
    if checkpoint.class_ids and checkpoint.labels:  # `convserve eval` matches folders by these ids
        return settings | {"labels": list(zip(checkpoint.class_ids, checkpoint.labels, strict=True))}
    return settings | {"labels": checkpoint.labels}
