"""Restates a live torchvision, timm or transformers transform as the settings of our own preprocessing."""

import re
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NoReturn

import numpy as np
import torch
from PIL import Image
from torchvision import transforms
from torchvision.transforms.functional import pil_to_tensor

from convserve.engine.errors import ModelError, require
from convserve.models.convert.grey import grey_layer
from convserve.models.convert.original import Transform
from convserve.models.convert.processors import is_processor, read_processor

_LIBRARIES = ("torch", "torchvision", "timm")
_RANDOM = re.compile(r"Rand|Augment|AugMix|Jitter|Gaussian|Elastic")
_TO_TENSOR = {"ToTensor": 255, "MaybeToTensor": 255, "PILToTensor": 1, "MaybePILToTensor": 1, "ToImage": 1}
"""The steps that make a tensor of a PIL image, and what each divides its bytes by."""
_WITHOUT_EFFECT = ("Identity", "ToPureTensor")
_INTERPOLATIONS = {
    Image.Resampling[name.upper()].value: name for name in ("nearest", "bilinear", "bicubic", "lanczos")
}


def read_transform(transform: Any, grey: bool = False) -> Transform:
    """Translates a transform, or raises ModelError naming a step that we can't reproduce. `grey` means grey input."""
    require(callable(transform), f"its transform is {transform!r}, which cannot be called on a photo")
    if is_processor(transform):
        processing = read_processor(transform, "its transform", 1 if grey else 3)
        require(
            not processing.padding, "its processor pads photos, which only transformers' own models can take"
        )
        return processing.transform
    steps = list(_steps(transform))
    for step in steps:
        if _is_random(step):
            _refuse(step, "is random: pass the transform that validation uses, not the training one")
    # Without a step that makes a tensor, the transform expects the uint8 tensors that torchvision.io decodes.
    takes_tensors = not any(_name(step) in _TO_TENSOR for step in steps)
    pipeline = _Pipeline(steps, takes_tensors, grey)

    def reference(photo: Image.Image) -> torch.Tensor:
        photo = photo.convert("L") if grey else photo
        return transform(pil_to_tensor(photo) if takes_tensors else photo)

    return Transform(
        pipeline.settings, "its transform", reference, pipeline.resizes_bytes, pipeline.grey_layer
    )


def _steps(transform: Any) -> Iterator[Any]:
    match _library_class(transform):
        case "Compose":
            for step in transform.transforms:
                yield from _steps(step)
        case "Sequential":
            for step in transform:
                yield from _steps(step)
        case "ImageClassification":  # what the `transforms()` of torchvision's pretrained weights gives
            yield transforms.Resize(transform.resize_size, transform.interpolation)
            yield transforms.CenterCrop(transform.crop_size)
            yield transforms.ToTensor()
            yield transforms.Normalize(transform.mean, transform.std)
        case _:
            yield transform


class _Pipeline:
    """Interprets a transform's steps in order, and collects their combined effect in `settings`."""

    def __init__(self, steps: list[Any], takes_tensors: bool, takes_grey: bool) -> None:
        self.settings: dict[str, Any] = {"channels": "L"} if takes_grey else {}
        self.resizes_bytes = False
        self.grey_layer: torch.nn.Conv2d | None = None
        self._is_grey, self._channels = takes_grey, 1 if takes_grey else 3
        self._is_tensor, self._is_float, self._cropped = takes_tensors, False, False
        # The values so far are (bytes - offset) / divisor.
        self._offset, self._divisor = np.zeros(1), np.ones(1)
        self._resize: Any = None
        for step in steps:
            self._follow(step)
        require(self._resize is not None, "its transform has no Resize, and a served model takes one size")
        if "size" not in self.settings:
            _refuse(
                self._resize, "keeps each photo's shape: give it a height and a width, or add a CenterCrop"
            )
        require(self._is_float, "its transform gives no float tensor: add ToTensor, or ToDtype")
        mean, std = self._offset / 255, self._divisor / 255
        prepared_channels = 1 if "channels" in self.settings else 3
        if self._is_grey and (prepared_channels, self._channels) != (1, 1):
            require(
                len(std) <= self._channels, f"its transform normalises {len(std)} channels, and grey has one"
            )
            self.grey_layer = grey_layer(prepared_channels, self._channels, mean, std)
            mean, std = np.zeros(1), np.ones(1)
        # Nine digits keep all of a float32, and spare the file float64's noise.
        for key, values in (("mean", mean), ("std", std)):
            self.settings[key] = [float(f"{value:.9g}") for value in values]

    def _follow(self, step: Any) -> None:
        match name := _conversion(step) or _library_class(step):
            case "Resize" | "ResizeKeepRatio":
                self._follow_resize(step)
            case "CenterCrop" | "CenterCropOrPad":
                if self._resize is None or self._cropped:
                    _refuse(step, "is not one that we can reproduce: we resize once, and then crop once")
                self.settings["size"], self._cropped = _sides(step.size), True
            case "Grayscale" if self._is_tensor and not self._is_float:
                _refuse(
                    step,
                    "is not one that we can reproduce: on a tensor of bytes it rounds down, which moves scores. "
                    "Make grey before the tensor is made, or after it has become floats",
                )
            case "Grayscale" | "L" if len(self._divisor) == 1:
                if self._resize is None and not self._is_tensor:
                    self.settings["channels"] = "L"
                self._is_grey, self._channels = True, getattr(step, "num_output_channels", 1)
            case "RGB":
                self.settings["transparency"], self._channels = "drop", 3
            case "ConvertImageDtype" | "ToDtype" if _is_float_type(step.dtype) and self._is_tensor:
                if not self._is_float and getattr(step, "scale", True):
                    self._divisor = self._divisor * 255
                self._is_float = True
            case "ToDtype" if step.dtype == torch.uint8 and not self._is_float:
                pass
            case "Normalize":
                mean, std = (np.ravel(torch.as_tensor(x, dtype=torch.float64)) for x in (step.mean, step.std))
                self._offset, self._divisor = self._offset + mean * self._divisor, self._divisor * std
            case _ if name in _TO_TENSOR:
                if not self._is_tensor:
                    self._divisor = self._divisor * _TO_TENSOR[name]
                    self._is_tensor, self._is_float = True, _TO_TENSOR[name] != 1
            case _ if name not in _WITHOUT_EFFECT:
                _refuse(
                    step,
                    "is not one that we can reproduce: those are torchvision's and timm's steps that resize, "
                    "crop the centre, convert to grey or RGB, make a tensor and normalise. Arithmetic on the tensor "
                    "can move into the model",
                )

    def _follow_resize(self, step: Any) -> None:
        if self._resize is not None:
            _refuse(step, "is not one that we can reproduce: we resize once, and then crop once")
        if getattr(step, "max_size", None) or getattr(step, "longest", 0) not in (0, 1):
            _refuse(step, "is not one that we can reproduce: it limits the longer side")
        self._resize, self.resizes_bytes = step, self._is_tensor and not self._is_float
        if _name(step) == "ResizeKeepRatio":
            crop = "border" if step.longest else "center"
        else:
            crop = "squash" if np.size(step.size) == 2 else "center"
        mode = getattr(step.interpolation, "value", step.interpolation)
        interpolation = _INTERPOLATIONS.get(mode, mode)
        self.settings |= {
            "resize": _sides(step.size),
            "crop": crop,
            "interpolation": interpolation.removesuffix("-exact"),
        }
        if crop == "squash":
            self.settings["size"] = _sides(step.size)
        if self._is_tensor and interpolation == "nearest":
            _refuse(
                step,
                "is not one that we can reproduce: on a tensor, only NEAREST_EXACT picks Pillow's pixels",
            )
        # Without antialiasing, PyTorch resizes a tensor as OpenCV does.
        if self._is_tensor and interpolation != "nearest-exact" and not getattr(step, "antialias", True):
            self.settings["resizer"] = "opencv"


def _conversion(step: Any) -> str:
    """The mode, if a step is a function that does nothing but `image.convert("RGB")` or `image.convert("L")`.

    This inspects the function's code. Running it would prove nothing: trimming black borders changes no test picture.
    """
    function = step.lambd if _library_class(step) == "Lambda" else step
    if not isinstance(function, FunctionType) or function.__closure__ or function.__defaults__:
        return ""
    code = function.__code__
    constants = set(code.co_consts) - {None, function.__doc__}
    if set(code.co_names) - {"mode"} == {"convert"} and constants in ({"RGB"}, {"L"}):
        return str(constants.pop())
    return ""


def _is_random(step: object) -> bool:
    chances = (getattr(step, name, 0) for name in ("random_scale_prob", "random_aspect_prob"))  # timm's
    return bool(_RANDOM.search(_name(step))) or any(chances)


def _sides(size: Any) -> list[int]:
    return [int(side) for side in np.broadcast_to(size, 2)]


def _is_float_type(dtype: object) -> bool:
    return isinstance(dtype, torch.dtype) and bool(dtype.is_floating_point)


def _library_class(step: object) -> str:
    """The name of a step's class, or "" if that is the user's own, which may do anything."""
    return type(step).__name__ if type(step).__module__.partition(".")[0] in _LIBRARIES else ""


def _name(step: object) -> str:
    return getattr(step, "__name__", type(step).__name__)


def _refuse(step: object, reason: str) -> NoReturn:
    """Raises ModelError for a step. A third-party class is named in full, as torchvision may have one of that name."""
    is_foreign = not _library_class(step) and not hasattr(step, "__name__")
    name = f"{type(step).__module__}.{_name(step)}" if is_foreign else _name(step)
    raise ModelError(f"the transform's step {name} {reason}")
