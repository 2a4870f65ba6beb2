"""`Original`: the PyTorch model and transform that are being converted."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from convserve.engine.errors import ModelError
from convserve.engine.ops import Array
from convserve.engine.window import Pair
from convserve.models.formats.settings.sizes import read_keep_shape
from convserve.models.images.keep_shape import KeepShape
from convserve.models.sources.config import Config

USE_EXPORT = (
    "build the model in Python, and call convserve.export(model, transform, folder), which takes any head"
)
"""The advice that ends every error about a checkpoint's layers."""


@dataclass(frozen=True)
class Transform:
    """How a photo becomes the network's input."""

    settings: dict[str, Any]
    """The settings file's keys for images."""
    source: str
    """Where the settings come from, worded to follow "from" in a report."""
    reference: Callable[[Image.Image], torch.Tensor] | None
    """The library's own transform, from an RGB image to one sample, if there is one to compare with."""
    resizes_bytes: bool = False
    """Whether `reference` resizes a uint8 tensor with torchvision, which rounds differently from Pillow."""
    grey_layer: torch.nn.Conv2d | None = None
    """The rest of the transform, if the settings cannot do all of it. It is exported in front of the network."""

    @property
    def sizes(self) -> list[Pair]:
        """Each height and width that the network is to take. If that follows the photo, the usual one."""
        if keep_shape := self.keep_shape:
            return [keep_shape.usual_size]
        return [(height, width) for height, width in self.settings.get("sizes") or [self.settings["size"]]]

    @property
    def keep_shape(self) -> KeepShape | None:
        """The rule for an input size that follows the photo, unless the settings also fix the size."""
        is_fixed = self.settings.get("size") or self.settings.get("sizes")
        return None if is_fixed else read_keep_shape(Config(self.settings, self.source))

    @property
    def size_is_open(self) -> bool:
        return self.keep_shape is not None or len(self.sizes) > 1


@dataclass(frozen=True)
class Original:
    network: torch.nn.Module
    """From a batch of images to a tensor, or to a tuple with one for each of `outputs`."""
    transform: Transform
    settings: dict[str, Any]
    """The settings file's keys for the outputs: the task, the labels and so on. None leaves a key out."""
    classes: int
    """0 for an embedding."""
    channels: int = 3
    outputs: Sequence[str] = ("logits",)
    write_onnx: Callable[[Path], None] | None = None
    """The library's own exporter, if it is to write the file."""
    output_error: Callable[[Mapping[str, Array], Any], float] | None = None
    """For outputs that cannot be compared element by element, such as boxes whose order changes at a tie.

    It takes the converted model's outputs for one picture and what `network` returned, and gives the relative error.
    """

    def with_settings(self, **settings: object) -> "Original":
        return replace(self, settings=self.settings | settings)


@contextmanager
def as_model_error(failure: str) -> Iterator[None]:
    """Turns any exception in the block into a ModelError that starts with `failure`. Libraries raise many kinds."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        while error.__cause__ and isinstance(error.__cause__, Exception):
            error = error.__cause__
        raise ModelError(
            f"{failure}: {' '.join(str(error).split())[:300] or type(error).__name__}"
        ) from error
