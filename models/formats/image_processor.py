"""Translates the fields of transformers' image processors into the keys of our own settings file.

We follow the processors' Pillow backend. The rules here read fields alone, and know no class by name.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from convserve.engine.errors import require
from convserve.engine.window import Pair
from convserve.models.formats.decode_settings import stated_decode_settings
from convserve.models.formats.processor_classes import BY_MODEL_TYPE, DEFAULTS, IN_CODE, USUAL
from convserve.models.formats.settings.sizes import read_keep_shape
from convserve.models.images.preprocessing import FITS, Preprocessing
from convserve.models.sources.config import Config
from convserve.models.sources.model_files import ModelFiles

FILE = "preprocessor_config.json"
COMBINED_FILE = "processor_config.json"
"""Where a processor of images and text, such as CLIP's, saves its image processor's fields."""


@dataclass(frozen=True)
class Padding:
    """Zeros that a processor adds after normalising. A conversion puts them in the graph."""

    size: Pair | None = None
    """If set, the bottom and the right are padded to this size."""
    multiple: int = 1
    """Otherwise both ends of each axis are padded, to a multiple of this."""


class ImageProcessor:
    """A processor's fields, with its class's defaults filled in.

    `model_type` picks the class if the file doesn't. A class whose defaults we don't know is taken to do only what
    the file says, which the caller must then prove against the real processor.
    """

    def __init__(self, file: Config, model_type: str = "") -> None:
        self._file = file
        self.name = file.text("image_processor_type") or file.text("feature_extractor_type")
        kind = re.sub("(ImageProcessor|FeatureExtractor).*", "", self.name)
        kind = kind or BY_MODEL_TYPE.get(model_type.replace("_", ""), "")
        self.is_known = kind in DEFAULTS
        fields = {key: file.values[key] for key in file.values if key in file}
        if self.is_known:
            defaults = USUAL | DEFAULTS[kind]
            fields = {key: fields.get(key, defaults[key]) for key in defaults} | IN_CODE.get(kind, {})
        self._fields = Config(fields, file.where)

    def settings(self, size: Pair | None = None) -> Config:
        """Our image settings, without any `padding`. `size` replaces the processor's own sizing."""
        fields = self._fields
        resample = Image.Resampling(fields.choice("resample", 2, [int(value) for value in Image.Resampling]))
        settings = {
            **_geometry(fields, size),
            "interpolation": resample.name.lower(),
            "rounding": "transformers",
            **_normalization(fields),
            **({"channels": "BGR"} if fields.flag("do_flip_channel_order", False) else {}),
            **stated_decode_settings(self._file),
        }
        return Config(settings, fields.where)

    @property
    def padding(self) -> Padding | None:
        """None if a photo gets no zeros when it is alone. DETR's processor pads a batch's photos to each other."""
        fields = self._fields
        if not fields.flag("do_pad", False) or "pads_by_mirror" in fields:
            return None
        if "pad_size" in fields:
            return Padding(size=_height_and_width(fields, "pad_size"))
        return Padding(multiple=fields.count("size_divisor", 1)) if "size_divisor" in fields else None


def find_processor(model_files: ModelFiles) -> Path | None:
    """The file that holds a model's image processor. If both are here, transformers reads the combined one."""
    plain = model_files.find(FILE)
    combined = (model_files.as_cached() if plain else model_files).find(COMBINED_FILE)
    return combined if combined and "image_processor" in Config.read(combined) else plain


def read_processor_file(path: Path) -> Config:
    file = Config.read(path)
    return file.section("image_processor") if path.name == COMBINED_FILE else file


def read_image_processor(file: Config, model_type: str = "", size: Pair | None = None) -> Config:
    """Our image settings for a folder that loads without transformers, and so with nothing to prove them against."""
    processor = ImageProcessor(file, model_type)
    advice = "run `convserve convert` on the PyTorch model"
    require(processor.is_known or bool(processor.name), f"{file.where} names no image_processor_type")
    require(
        processor.is_known,
        f"{file.where} is for {processor.name}, whose defaults only transformers knows: {advice}",
    )
    require(bool(size) or not processor.padding, f"{file.where} pads photos with zeros: {advice}")
    return processor.settings(size)


def preprocessing_of(settings: Config, channels: int) -> Preprocessing:
    """The preprocessing that `ImageProcessor.settings` describes, for a network of 1 or 3 channels."""
    stated, keep_shape = settings.values, read_keep_shape(settings)
    mean, std = (stated[key] * (channels if len(stated[key]) == 1 else 1) for key in ("mean", "std"))
    size = keep_shape.usual_size if keep_shape else settings.sides("size")
    return Preprocessing(
        size=size,
        resize=settings.sides("resize") if "resize" in settings else size,
        fit=FITS[settings.text("crop", "squash")],
        interpolation=stated["interpolation"],
        mean=tuple(mean),
        std=tuple(std),
        channels=stated.get("channels", "RGB") if channels == 3 else "L",
        crop_offset="floor",
        keep_shape=keep_shape,
    )


def _geometry(fields: Config, size: Pair | None) -> dict[str, Any]:
    if "stretches_from" in fields:
        return _cropped_if_small(fields, size)
    if fields.flag("do_center_crop", False):
        return _cropped(fields, size)
    resize = size or _resize(fields)
    if isinstance(resize, tuple):
        return {"size": list(resize), "crop": "squash"}
    if "pads_by_mirror" in fields and fields.flag("do_pad", False):
        multiple = fields.count("size_divisor", 0) or fields.count("pad_size", 8)  # its name in older files
        resize |= {"pad_to": multiple, "pad_with": "mirror", "min_padding": 1}
    return {"keep_shape": resize}


def _cropped_if_small(fields: Config, size: Pair | None) -> dict[str, Any]:
    """ConvNeXt's rule: a small input is cropped from the photo's centre, and a large one is the stretched photo."""
    fields.choice("do_center_crop", False, [False])
    if not size:
        if not (side := _size_fields(fields, "size").count("shortest_edge", 0)):
            fields.refuse("size", "a number or a shortest_edge")
        size = side, side
    if min(size) >= fields.count("stretches_from", 1):
        return {"size": list(size), "crop": "squash"}
    resize = [int(side / fields.fraction("crop_pct", 1)) for side in size]
    return {"size": list(size), "resize": resize, "crop": "center"}


def _cropped(fields: Config, size: Pair | None) -> dict[str, Any]:
    """A resize and then a centre crop. At another `size`, the same fraction of the photo is cropped away."""
    fields.choice("do_resize", True, [True])
    match _resize(fields):
        case (height, width):
            crop = "squash"
        case {"shorter": side} as rule if "longer" not in rule:
            height, width, crop = side, side, "center"
        case _:
            fields.refuse("size", "a number, a shortest_edge, or a height and width, which a crop needs")
    own = _height_and_width(fields, "crop_size")
    size = size or own
    resize = [height * size[0] // own[0], width * size[1] // own[1]]
    return {"size": list(size), "resize": resize, "crop": crop}


def _resize(fields: Config) -> Pair | dict[str, Any]:
    """The size to which every photo is stretched, or else the `keep_shape` setting."""
    if not fields.flag("do_resize", False):
        return {}
    if "size" not in fields:
        return {"multiple": fields.count("size_divisor", 1)}
    sides = _size_fields(fields, "size")
    if "shortest_edge" in sides:
        return _by_shortest_edge(fields, sides)
    if "max_height" in sides and "max_width" in sides:
        return {"inside": [sides.count("max_height", 1), sides.count("max_width", 1)]}
    if "height" not in sides or "width" not in sides:
        fields.refuse("size", "a number, a shortest_edge, a height and width, or a max_height and max_width")
    height, width = (int(sides.count(key, 1) / fields.fraction("crop_pct", 1)) for key in ("height", "width"))
    if "crop_pct" in fields and height == width:
        return {"shorter": height, "round": "detr"}
    multiple = fields.count("ensure_multiple_of", 1)
    if fields.flag("keep_aspect_ratio", False):
        return {"nearest": [height, width], "round": "nearest", "multiple": multiple}
    return round(height / multiple) * multiple, round(width / multiple) * multiple


def _by_shortest_edge(fields: Config, sides: Config) -> dict[str, Any]:
    enlarged = fields.positive("enlarges_shortest_edge", 1) * sides.count("shortest_edge", 1)
    rule: dict[str, Any] = {"shorter": int(enlarged / fields.fraction("crop_pct", 1)), "round": "detr"}
    if "longest_edge" in sides:
        rule["longer"] = sides.count("longest_edge", 1)
    return rule | ({"round": "yolos", "multiple": 16} if "rounds_as_yolos" in fields else {})


def _size_fields(fields: Config, key: str) -> Config:
    """A size in the form of an object, which older files give as a pair or a number."""
    value = fields.values.get(key)
    if isinstance(value, dict):
        return fields.section(key)
    if key not in fields:
        fields.refuse(key, "a size")
    if key == "size" and not isinstance(value, list) and not fields.flag("default_to_square", True):
        longest = fields.count("max_size", 0) or None
        return Config({"shortest_edge": fields.count(key, 1), "longest_edge": longest}, key)
    return Config(dict(zip(("height", "width"), fields.sides(key), strict=True)), key)


def _height_and_width(fields: Config, key: str) -> Pair:
    sides = _size_fields(fields, key)
    if "height" not in sides or "width" not in sides:
        fields.refuse(key, "a number, or a height and width")
    return sides.count("height", 1), sides.count("width", 1)


def _normalization(fields: Config) -> dict[str, list[float]]:
    """The mean and std for pixels in [0, 1], from (pixel × factor - offset - mean) / std."""
    rescales = fields.flag("do_rescale", False)
    scale = 255 * (fields.positive("rescale_factor", 1 / 255) if rescales else 1)
    mean: tuple[float, ...] = (0,)
    std: tuple[float, ...] = (1,)
    if fields.flag("do_normalize", False):
        mean, std = fields.numbers("image_mean", mean), fields.numbers("image_std", std)
    if rescales and fields.flag("rescale_offset", False):
        mean = tuple(value + 1 for value in mean)
    if fields.flag("include_top", False):  # EfficientNet's processor divides by the std again
        std = tuple(value * value if std != (1,) else value for value in fields.numbers("image_std", ()))
    return {"mean": [value / scale for value in mean], "std": [value / scale for value in std]}
