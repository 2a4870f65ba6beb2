"""Translates transformers' preprocessor_config.json into the keys of our own settings file.

The file names a class, and may leave out whatever that class has as a default. We follow the classes' Pillow backend.
"""

import re
from typing import Any

from PIL import Image

from convserve.engine.errors import require
from convserve.engine.window import Pair
from convserve.models.formats.decode_settings import stated_decode_settings
from convserve.models.sources.config import Config

FILE = "preprocessor_config.json"

_BILINEAR = {"resample": 2}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_OPENAI = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_CROPPED = {"size": {"shortest_edge": 224}, "do_center_crop": True}
_MOBILENET = _CROPPED | _BILINEAR | {"size": {"shortest_edge": 256}}
_DETR = _BILINEAR | _IMAGENET | {"size": {"shortest_edge": 800, "longest_edge": 1333}, "max_size": 1333}

_USUAL: dict[str, Any] = {
    "size": {"height": 224, "width": 224},
    "crop_size": 224,
    "resample": 3,
    "image_mean": 0.5,
    "image_std": 0.5,
}
PROCESSORS: dict[str, dict[str, Any]] = {
    "Beit": {},
    "Bit": _CROPPED | _OPENAI,
    "CLIP": _CROPPED | _OPENAI,
    "ConditionalDetr": _DETR,
    "ConvNext": {"size": {"shortest_edge": 384}, "crop_pct": 0.875},
    "DINOv3ViT": _BILINEAR | _IMAGENET,
    "DeiT": {"size": {"height": 256, "width": 256}, "do_center_crop": True},
    "Detr": _DETR,
    "EfficientNet": {"size": {"height": 346, "width": 346}, "crop_size": 289, "include_top": True},
    "Levit": _CROPPED | _IMAGENET | {"crop_pct": 0.875},
    "MobileNetV1": _MOBILENET,
    "MobileNetV2": _MOBILENET,
    "MobileViT": _CROPPED | {"crop_size": 256, "do_normalize": False, "do_flip_channel_order": True},
    "PoolFormer": _CROPPED | _IMAGENET | {"crop_pct": 0.9},
    "Pvt": _IMAGENET,
    "Segformer": _BILINEAR | _IMAGENET | {"size": {"height": 512, "width": 512}},
    "Siglip": {},
    "ViT": _BILINEAR,
}
"""Each processor class's defaults, where they differ from `_USUAL`."""

_SQUASHED_FROM = 384
"""From this size on, ConvNeXt's processor stretches the image instead of cropping it."""


def read_image_processor(file: Config, model_type: str = "", size: Pair | None = None) -> Config:
    """Our image settings for a processor's file. `model_type` picks the class if the file doesn't; `size` overrides."""
    kind = _kind(file, model_type)
    defaults = _USUAL | PROCESSORS[kind]
    processor = Config(defaults | {key: file.values[key] for key in file.values if key in file}, file.where)
    processor.choice("do_resize", True, [True])
    resample = Image.Resampling(processor.choice("resample", 3, [int(value) for value in Image.Resampling]))
    flipped = kind == "MobileViT" and processor.flag("do_flip_channel_order", True)
    settings = {
        **_geometry(kind, processor, defaults, size),
        "interpolation": resample.name.lower(),
        "rounding": "transformers",
        **_normalization(kind, processor),
        **({"channels": "BGR"} if flipped else {}),
        **stated_decode_settings(file),
    }
    return Config(settings, file.where)


def _kind(file: Config, model_type: str) -> str:
    name = file.text("image_processor_type") or file.text("feature_extractor_type")
    if not name:
        by_model = {kind.lower(): kind for kind in PROCESSORS} | {"resnet": "ConvNext", "swin": "ViT"}
        name = by_model.get(model_type.replace("_", ""), "")
        require(bool(name), f"{file.where} names no image_processor_type")
    kind = re.sub("(ImageProcessor|FeatureExtractor).*", "", name)
    require(kind in PROCESSORS, f"{file.where} is for {name}, which is not among {', '.join(PROCESSORS)}")
    return kind


def _geometry(kind: str, processor: Config, defaults: dict[str, Any], size: Pair | None) -> dict[str, Any]:
    if "max_size" in defaults and not size and (sizes := _uncropped_sizes(processor)):
        return {"sizes": sizes, "crop": "squash"}
    if kind == "ConvNext":
        processor.choice("do_center_crop", False, [False])
        if not size:
            if isinstance(side := _sides(processor, "size", shorter=True), tuple):
                processor.refuse("size", "a number or a shortest_edge")
            size = side, side
        if min(size) >= _SQUASHED_FROM:
            return {"size": list(size), "crop": "squash"}
        resize = [int(each / processor.fraction("crop_pct", 1)) for each in size]
        return {"size": list(size), "resize": resize, "crop": "center"}

    sides = _sides(processor, "size", shorter=kind == "Siglip" or "shortest_edge" in defaults["size"])
    if kind == "PoolFormer" and isinstance(sides, tuple) and sides[0] == sides[1]:
        sides = sides[0]
    crop = "squash" if isinstance(sides, tuple) else "center"
    crop_fraction = 1.0
    if kind == "PoolFormer" or (kind == "Levit" and crop == "center"):
        crop_fraction = (processor if kind == "PoolFormer" else Config(defaults, "")).fraction("crop_pct", 1)
    resize = [int(side / crop_fraction) for side in _both(sides)]
    cropped = kind != "Segformer" and processor.flag("do_center_crop", False)
    require(
        cropped or crop == "squash" or bool(size),
        f"{processor.where} keeps each photo's own shape: give one, as in --input-size 3,{resize[0]},{resize[1]}",
    )
    own = _both(_sides(processor, "crop_size", shorter=False)) if cropped else (resize[0], resize[1])
    size = size or own
    resize = [side * new // old for side, new, old in zip(resize, size, own, strict=True)]
    return {"size": list(size), "resize": resize, "crop": crop if cropped else "squash"}


def _uncropped_sizes(processor: Config) -> list[list[int]]:
    """The sizes to which DETR's processor resizes a 4:3, a 3:4 and a square photo. Empty if it has one fixed size."""
    if isinstance(shorter := _sides(processor, "size", shorter=True), tuple):
        return []
    longest = processor.count("max_size", 1)
    if isinstance(processor.values["size"], dict):
        longest = processor.section("size").count("longest_edge", 2 * shorter)
    wide = [shorter, shorter * 4 // 3] if shorter * 4 <= longest * 3 else [round(longest * 3 / 4), longest]
    return [wide, wide[::-1], [min(shorter, longest)] * 2]


def _sides(processor: Config, key: str, shorter: bool) -> int | Pair:
    """A height and width, or the shorter side. `shorter` says whether a bare number is that, or a square's side."""
    value = processor.values[key]
    if isinstance(value, list):
        height, width = processor.counts(key, (1, 1))
        return height, width
    if not isinstance(value, dict):
        return processor.count(key, 1) if shorter else _both(processor.count(key, 1))
    sides = processor.section(key)
    if "shortest_edge" in sides:
        return sides.count("shortest_edge", 1)
    if "height" not in sides or "width" not in sides:
        processor.refuse(key, "a number, a shortest_edge, or a height and width")
    return sides.count("height", 1), sides.count("width", 1)


def _both(sides: int | Pair) -> Pair:
    return sides if isinstance(sides, tuple) else (sides, sides)


def _normalization(kind: str, processor: Config) -> dict[str, list[float]]:
    """The mean and std for pixels in [0, 1], from (pixel × factor - offset - mean) / std."""
    rescales = processor.flag("do_rescale", True)
    scale = 255 * (processor.positive("rescale_factor", 1 / 255) if rescales else 1)
    mean: tuple[float, ...] = (0,)
    std: tuple[float, ...] = (1,)
    if kind != "MobileViT" and processor.flag("do_normalize", True):
        mean, std = processor.numbers("image_mean", ()), processor.numbers("image_std", ())
    if kind == "EfficientNet":
        offset = rescales and processor.flag("rescale_offset", False)
        mean = tuple(value + offset for value in mean)
        if processor.flag("include_top", True):  # it divides by the std again
            std = tuple(
                value * value if std != (1,) else value for value in processor.numbers("image_std", ())
            )
    return {"mean": [value / scale for value in mean], "std": [value / scale for value in std]}
