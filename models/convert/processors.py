"""Reads a live transformers image processor by its fields, and proves that reading on test pictures."""

import json
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image

from convserve.engine.errors import ModelError, require
from convserve.engine.window import Pair
from convserve.models.convert.comparison import compare_preprocessing
from convserve.models.convert.original import Transform, as_model_error
from convserve.models.formats.decode_settings import DECODE_SETTINGS
from convserve.models.formats.image_processor import ImageProcessor, Padding, preprocessing_of
from convserve.models.sources.config import Config

_DEPTH_INTERPOLATIONS: dict[str, dict[str, Any]] = {
    "bicubic": {"mode": "bicubic"},
    "bilinear": {"mode": "bilinear"},
    "align_corners": {"mode": "bilinear", "align_corners": True},
}
"""Each value of the setting `output_interpolation`, as arguments of torch's `interpolate`."""


@dataclass(frozen=True)
class Processing:
    transform: Transform
    padding: Padding | None
    """What the processor does after `transform`, which the network must then do."""


def is_processor(transform: object) -> bool:
    """Whether a transform is transformers', with or without a tokenizer. This doesn't import the library."""
    classes = type(getattr(transform, "image_processor", transform)).__mro__
    return any(each.__name__ == "BaseImageProcessor" for each in classes)


def read_processor(processor: Any, source: str, channels: int, size: Pair | None = None) -> Processing:
    """Raises ModelError unless we make the input that the processor makes. `size` replaces its sizing and padding."""
    processor = getattr(processor, "image_processor", processor)
    # A processor keeps every field of its file, but reads only those that its class declares.
    declared = {*processor.valid_kwargs.__annotations__, "image_processor_type", *DECODE_SETTINGS}
    saved = json.loads(processor.to_json_string())
    reading = ImageProcessor(Config({key: saved[key] for key in saved if key in declared}, source))
    padding = None if size else reading.padding
    grey = {"channels": "L"} if channels == 1 else {}
    resizes_bytes = processor.backend == "torchvision"

    def reference(photo: Image.Image) -> torch.Tensor:
        photo = photo.convert("L") if grey else photo
        inputs = processor(photo, return_tensors="pt")
        if not reading.padding:
            return inputs["pixel_values"][0]
        unpadded = processor(photo, return_tensors="pt", do_pad=False)["pixel_values"]
        require(
            torch.equal(pad(unpadded, reading.padding), inputs["pixel_values"]),
            "it pads in a way that we can't",
        )
        return unpadded[0]

    if not (size and reading.is_known):
        try:
            own = Transform(dict(reading.settings().values) | grey, source, reference, resizes_bytes)
            compare_preprocessing(own, preprocessing_of(Config(own.settings, source), channels))
        except ModelError as error:
            raise ModelError(f"we cannot reproduce its {reading.name}: {error}") from None
    settings = dict(reading.settings(size).values) | grey
    return Processing(Transform(settings, source, None if size else reference, resizes_bytes), padding)


def pad(x: torch.Tensor, padding: Padding) -> torch.Tensor:
    """Pads the last two axes with zeros."""
    height, width = x.shape[-2:]
    if padding.size:
        # A larger input is left as it is. A tracer would take the outcome of `max` for a constant.
        rows, columns = ((gap + abs(gap)) // 2 for gap in (padding.size[0] - height, padding.size[1] - width))
        return torch.nn.functional.pad(x, (0, columns, 0, rows))
    step = padding.multiple
    rows, columns = ((side + step - 1) // step * step - side for side in (height, width))
    return torch.nn.functional.pad(x, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))


def depth_interpolation(processor: Any) -> str:
    """How a processor scales a depth map to the photo, found by giving it one. Raises ModelError if it does more."""
    from transformers.modeling_outputs import DepthEstimatorOutput

    failure = f"we cannot reproduce what its {type(processor).__name__} does to a depth map"
    depth, size = torch.rand(1, 9, 12, generator=torch.Generator().manual_seed(0), device="cpu"), (23, 31)
    with as_model_error(failure):
        (result,) = processor.post_process_depth_estimation(
            DepthEstimatorOutput(predicted_depth=depth), target_sizes=[size]
        )
    for name, arguments in _DEPTH_INTERPOLATIONS.items():
        scaled = torch.nn.functional.interpolate(depth[None], size, **arguments)[0, 0]
        if torch.allclose(scaled, result["predicted_depth"], atol=1e-4):
            return name
    raise ModelError(failure)
