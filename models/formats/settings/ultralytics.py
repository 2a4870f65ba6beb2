"""Reads the metadata that Ultralytics' exporters, and that of the original YOLOv5, write into an ONNX file."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from convserve.engine.errors import ModelError
from convserve.engine.ops import Shape
from convserve.engine.window import Pair
from convserve.models.images.keep_shape import KeepShape
from convserve.models.sources.config import Config

LETTERBOX = {"crop": "letterbox", "resizer": "opencv", "mean": 0, "std": 1}
"""How Ultralytics' predictor prepares photos for every task but classification."""


@dataclass(frozen=True)
class UltralyticsMetadata:
    """An ONNX file's metadata. It is empty for a file from any other exporter."""

    settings: Config = field(default_factory=lambda: Config({}, "its metadata"))
    """The metadata as keys of our own settings file, which overrides it key by key."""
    classes: int = 0
    oriented: bool = False
    keypoints: tuple[int, int] | None = None
    """For a pose model, how many it finds, and the numbers in each."""
    has_masks: bool = False
    stride: int = 0

    def keep_shape(self, size: Pair) -> KeepShape | None:
        """How Ultralytics letterboxes for a file whose size is open: it pads only up to a multiple of the stride."""
        if "task" not in self.settings or not self.stride:
            return None
        return KeepShape(inside=size, round="nearest", pad_to=self.stride, pad_with="grey", centered=True)

    def classifier_image_settings(self, input_shape: Shape) -> dict[str, Any]:
        """How Ultralytics prepares a classifier's photos: it crops to a square size, and stretches to any other."""
        if "task" not in self.settings:
            return {}
        return {"mean": 0, "std": 1, "crop": "center" if len(set(input_shape[2:])) == 1 else "squash"}


def read_metadata(metadata: Mapping[str, str]) -> UltralyticsMetadata:
    names, task = _literal(metadata.get("names")), metadata.get("task")
    if isinstance(names, dict):
        names = {str(index): name for index, name in names.items()}
    if not isinstance(names, dict | list):
        return UltralyticsMetadata()
    settings: dict[str, Any] = {"labels": names}
    if task == "classify":
        settings["task"] = "classification"
    elif task == "semantic":
        settings["task"] = "segmentation"
    elif task == "depth":
        settings |= {"task": "image", "output_interpolation": "align_corners"}
    elif task in ("detect", "pose", "segment", "obb"):
        settings["task"] = "detection"
    elif task or "stride" not in metadata:  # the original YOLOv5 writes only the names and the stride
        return UltralyticsMetadata()
    if size := _literal(metadata.get("imgsz")):
        settings["size"] = list(size) if isinstance(size, tuple) else size
    keypoints = _keypoint_shape(metadata) if task == "pose" else None
    stride = value if type(value := _literal(metadata.get("stride"))) is int and value > 0 else 0
    return UltralyticsMetadata(
        Config(settings, "its metadata"), len(names), task == "obb", keypoints, task == "segment", stride
    )


def _keypoint_shape(metadata: Mapping[str, str]) -> tuple[int, int]:
    match _literal(metadata.get("kpt_shape")):
        case [int(count), int(2 | 3 as numbers)] if count > 0:
            return count, numbers
    raise ModelError("its metadata says that it is a pose model, but has no kpt_shape such as [17, 3]")


def _literal(text: str | None) -> object:
    try:
        return ast.literal_eval(text or "None")
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None
