"""Translates the inference.yml that PaddleClas or PaddleOCR exports into the keys of our own settings file."""

import logging
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from convserve.engine.errors import ModelError
from convserve.models.formats.settings import paddle_ocr
from convserve.models.formats.settings.paddle_steps import (
    UnsupportedStep,
    normalization,
    read_steps,
    require_all_read,
    section_of,
)
from convserve.models.sources.config import Config

log = logging.getLogger(__name__)

_ORDER = ("DecodeImage", "ResizeImage", "CropImage", "NormalizeImage", "ToCHWImage")
_INTERPOLATIONS = {"linear": "bilinear", "cubic": "bicubic", "lanczos4": "lanczos"}  # PaddleX's names


class _Loader(yaml.SafeLoader):
    """Reads labels and characters as text. YAML's own typing would turn `010` into 8 and `no` into False."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        for key, value in node.value:
            if key.value in ("label_list", "character_dict") and isinstance(value, yaml.SequenceNode):
                for label in value.value:
                    if isinstance(label, yaml.ScalarNode):
                        label.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_mapping(node, deep)


def read_inference_yml(path: Path, needs_images: bool) -> Config:
    """`needs_images` is False if our own settings describe the preprocessing, so that this file's may be unusable."""
    try:
        document = yaml.load(path.read_bytes(), _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ModelError(f"{path.name} is not YAML ({error})") from None
    if not isinstance(document, dict):
        raise ModelError(f"{path.name} does not hold PaddleClas's or PaddleOCR's settings")
    config = Config(document, path.name)
    ocr = paddle_ocr.task_settings(config)
    settings = ocr or {"labels": _labels(config)}
    try:
        if ocr:
            settings |= paddle_ocr.image_settings(config, is_detector="layout" in ocr)
        else:
            settings |= _preprocessing(read_steps(config, _ORDER, "ResizeImage"))
    except UnsupportedStep as step:
        if ocr and needs_images:  # the task's default preprocessing would silently take its place
            raise ModelError(
                f"{path.name} has {step}, which is not supported: describe its preprocessing in a settings file"
            ) from None
        log.warning("%s has %s, which is not supported, so its preprocessing is not used", path, step)
    return Config(settings, path.name)


def _labels(config: Config) -> list[str] | None:
    def names(value: object) -> bool:
        return isinstance(value, list) and all(isinstance(name, str) for name in value)

    steps = config.section("PostProcess")
    for name in steps.values:
        step = section_of(config, steps.section(name))
        labels: list[str] = step.get("label_list", [], names, "a list of names")
        if labels:
            return labels
    return None


def _preprocessing(steps: dict[str, Config]) -> dict[str, Any]:
    resize = steps["ResizeImage"]
    interpolation = resize.text("interpolation", "bilinear").lower()
    backend = resize.text("backend", "cv2").lower()
    if interpolation in ("area", "random") or backend not in ("cv2", "pil"):
        raise UnsupportedStep(f"{interpolation} interpolation by {backend}")
    settings: dict[str, Any] = {
        "resize": resize.count("resize_short", 1) if "resize_short" in resize else _size(resize),
        "interpolation": _INTERPOLATIONS.get(interpolation, interpolation),
        "resizer": "opencv" if backend == "cv2" else "pillow",
        "rounding": "paddle",
    }
    if "CropImage" in steps:
        settings["size"] = _size(steps["CropImage"])
    elif "resize_short" in resize:
        raise UnsupportedStep("resize_short without CropImage")
    else:
        settings["size"] = settings["resize"]

    settings |= normalization(steps.get("NormalizeImage"))
    if "DecodeImage" in steps and not steps["DecodeImage"].flag("to_rgb", True):
        settings["channels"] = "BGR"
    require_all_read(steps)
    return settings


def _size(step: Config) -> list[int]:
    """A step's size as height and width, which Paddle lists the other way round."""
    if "size" not in step:
        step.refuse("size", "a size")
    listed = isinstance(step.values["size"], list)
    return list(step.counts("size", (1, 1))[::-1]) if listed else [step.count("size", 1)] * 2
