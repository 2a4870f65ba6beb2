"""Translates the inference.yml of a PaddleOCR text detector or recogniser into the keys of our own settings file.

A key that is absent has the default that PaddleX gives it when it runs that model alone.
"""

import logging
import re
from typing import Any

from convserve.models.formats.settings.paddle_steps import (
    UnsupportedStep,
    normalization,
    read_steps,
    require_all_read,
    section_of,
)
from convserve.models.formats.settings.text import LINE_WIDTHS
from convserve.models.sources.config import Config

log = logging.getLogger(__name__)

_FOR_TRAINING = ("DetLabelEncode", "CTCLabelEncode", "MultiLabelEncode", "KeepKeys")
_SHRINKS_BY_DEFAULT = re.compile(r"PP-OCRv\d+_\w+_det")
"""The detectors for which PaddleX limits the longer side to 960. For others, it raises the shorter side to 736."""
_LONGEST_SIDE = 4000


def task_settings(file: Config) -> dict[str, Any]:
    """The settings that say how to read the output. Empty if the file is not of a DB or a CTC model."""
    step = section_of(file, file.section("PostProcess"))
    if step.values.get("name") == "CTCLabelDecode":
        return {"task": "text", "labels": step.values.get("character_dict")}
    if step.values.get("name") != "DBPostProcess":
        return {}
    for key, usual in ("box_type", "quad"), ("score_mode", "fast"):
        if (value := step.text(key, usual)) != usual:
            log.warning("%s has %s: %s, which is not supported, so %s is used", step.where, key, value, usual)
    return {
        "layout": "db",
        "pixel_threshold": step.zero_to_one("thresh", 0.3),
        "threshold": step.zero_to_one("box_thresh", 0.6),
        "unclip_ratio": step.positive("unclip_ratio", 2.0),
        "dilate": step.flag("use_dilation", False),
        "max_detections": step.count("max_candidates", 1000),
    }


def image_settings(file: Config, is_detector: bool) -> dict[str, Any]:
    return _detector_images(file) if is_detector else _recognizer_images(file)


def _detector_images(file: Config) -> dict[str, Any]:
    order = "DecodeImage", "DetResizeForTest", "NormalizeImage", "ToCHWImage"
    steps = read_steps(file, order, "DetResizeForTest", _FOR_TRAINING)
    name = section_of(file, file.section("Global")).text("model_name")
    settings = {"resizer": "opencv", "channels": _channels(steps)} | normalization(
        steps.get("NormalizeImage")
    )
    settings |= _detector_size(steps["DetResizeForTest"], name)
    require_all_read(steps)
    return settings


def _recognizer_images(file: Config) -> dict[str, Any]:
    steps = read_steps(file, ("DecodeImage", "RecResizeImg"), "RecResizeImg", _FOR_TRAINING)
    resize = steps["RecResizeImg"]
    resize.ignore("eval_mode", "infer_mode", "character_dict_path")
    _, height, narrowest = resize.counts("image_shape", (3, 48, 320))
    widths = [narrowest, *(width for width in LINE_WIDTHS if width > narrowest)]
    settings = {"channels": _channels(steps), "keep_shape": {"height": height, "widths": widths}}
    require_all_read(steps)
    return settings


def _channels(steps: dict[str, Config]) -> str:
    return steps["DecodeImage"].choice("img_mode", "RGB", ("RGB", "BGR")) if "DecodeImage" in steps else "RGB"


def _detector_size(step: Config, model_name: str) -> dict[str, Any]:
    if "image_shape" in step:
        if step.flag("keep_ratio", False):
            raise UnsupportedStep("keep_ratio in DetResizeForTest")
        return {"size": list(step.counts("image_shape", (1, 1))), "crop": "squash"}
    shrinks = "limit_side_len" not in step and (
        "resize_long" in step or _SHRINKS_BY_DEFAULT.fullmatch(model_name)
    )
    side = step.count("limit_side_len", step.count("resize_long", 960 if shrinks else 736))
    scales = {
        "max": {"longer": side},
        "min": {"min_shorter": side, "longer": step.count("max_side_limit", _LONGEST_SIDE)},
        "resize_long": {"inside": side},
    }
    scale = scales[step.choice("limit_type", "max" if shrinks else "min", scales)]
    return {"keep_shape": scale | {"round": "paddle", "multiple": 32}}
