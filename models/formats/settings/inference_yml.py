"""Translates the inference.yml that PaddleClas exports into the keys of our own settings file."""

import logging
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from convserve.engine.errors import ModelError
from convserve.models.sources.config import Config

log = logging.getLogger(__name__)

_ORDER = ("DecodeImage", "ResizeImage", "CropImage", "NormalizeImage", "ToCHWImage")
_INTERPOLATIONS = {"linear": "bilinear", "cubic": "bicubic", "lanczos4": "lanczos"}  # PaddleX's names
_NO_EFFECT = (
    "return_numpy",
    "to_np",
    "channel_first",
    "order",
    "output_fp16",
    "channel_num",
    "size",
    "backend",
)
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class _Unsupported(Exception):
    """A preprocessing step that is valid, but that we don't reproduce."""


class _Loader(yaml.SafeLoader):
    """Reads labels as text. YAML's own typing would turn `010` into 8 and `no` into False."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        for key, value in node.value:
            if key.value == "label_list" and isinstance(value, yaml.SequenceNode):
                for label in value.value:
                    if isinstance(label, yaml.ScalarNode):
                        label.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_mapping(node, deep)


def read_inference_yml(path: Path) -> Config:
    try:
        document = yaml.load(path.read_bytes(), _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ModelError(f"{path.name} is not YAML ({error})") from None
    if not isinstance(document, dict):
        raise ModelError(f"{path.name} does not hold PaddleClas's settings")
    config = Config(document, path.name)
    settings: dict[str, Any] = {"labels": _labels(config)}
    try:
        settings |= _preprocessing(_steps(config))
    except _Unsupported as step:
        log.warning("%s has %s, which is not supported, so its preprocessing is not used", path, step)
    return Config(settings, path.name)


def _labels(config: Config) -> list[str] | None:
    def names(value: object) -> bool:
        return isinstance(value, list) and all(isinstance(name, str) for name in value)

    steps = config.section("PostProcess")
    for name in steps.values:
        step = _within(config, steps.section(name))
        labels: list[str] = step.get("label_list", [], names, "a list of names")
        if labels:
            return labels
    return None


def _steps(config: Config) -> dict[str, Config]:
    def named(value: object) -> bool:
        return isinstance(value, list) and all(isinstance(step, dict) and len(step) == 1 for step in value)

    section = _within(config, config.section("PreProcess"))
    listed: list[dict[str, Any]] = section.get("transform_ops", [], named, "a list of named steps")
    names = [name for step in listed for name in step]
    for name in names:
        if name not in _ORDER:
            raise _Unsupported(f"the step {name}")
    if names != [name for name in _ORDER if name in names] or "ResizeImage" not in names:
        raise _Unsupported(f"the steps {names}")
    return {
        name: _within(config, Config(step, config.where).section(name)) for step in listed for name in step
    }


def _within(file: Config, section: Config) -> Config:
    return Config(section.values, f"{section.where} of {file.where}")


def _preprocessing(steps: dict[str, Config]) -> dict[str, Any]:
    resize = steps["ResizeImage"]
    interpolation = resize.text("interpolation", "bilinear").lower()
    backend = resize.text("backend", "cv2").lower()
    if interpolation in ("area", "random") or backend not in ("cv2", "pil"):
        raise _Unsupported(f"{interpolation} interpolation by {backend}")
    settings: dict[str, Any] = {
        "resize": resize.count("resize_short", 1) if "resize_short" in resize else _size(resize),
        "interpolation": _INTERPOLATIONS.get(interpolation, interpolation),
        "resizer": "opencv" if backend == "cv2" else "pillow",
        "rounding": "paddle",
    }
    if "CropImage" in steps:
        settings["size"] = _size(steps["CropImage"])
    elif "resize_short" in resize:
        raise _Unsupported("resize_short without CropImage")
    else:
        settings["size"] = settings["resize"]

    # Paddle computes (pixel * scale - mean) / std.
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    scale = 1.0
    if normalize := steps.get("NormalizeImage"):
        mean, std = normalize.numbers("mean", _IMAGENET_MEAN), normalize.numbers("std", _IMAGENET_STD)
        scale = _scale(normalize)
    settings["mean"], settings["std"] = (
        [value / (255 * scale) for value in values] for values in (mean, std)
    )
    if "DecodeImage" in steps and not steps["DecodeImage"].flag("to_rgb", True):
        settings["channels"] = "BGR"

    for name, step in steps.items():
        step.ignore(*_NO_EFFECT)
        if step.unread:
            raise _Unsupported(f"{step.unread[0]} in {name}")
    return settings


def _size(step: Config) -> list[int]:
    """A step's size as height and width, which Paddle lists the other way round."""
    if "size" not in step:
        step.refuse("size", "a size")
    listed = isinstance(step.values["size"], list)
    return list(step.counts("size", (1, 1))[::-1]) if listed else [step.count("size", 1)] * 2


def _scale(step: Config) -> float:
    """The factor on pixels: a number, or a quotient such as "1.0/255.0", which PaddleClas hands to `eval`."""
    if not isinstance(text := step.values.get("scale"), str):
        return step.positive("scale", 1 / 255)
    step.ignore("scale")
    numerator, _, denominator = text.partition("/")
    try:
        scale = float(numerator) / float(denominator or 1)
    except (ValueError, ZeroDivisionError):
        step.refuse("scale", "a number or a quotient of two")
    return Config({"scale": scale}, step.where).positive("scale", 1)
