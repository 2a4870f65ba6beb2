"""Compares a converted model with its original on a picture: the input that each makes of it, and then the outputs."""

from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from convserve.engine.devices import Options, open_backend
from convserve.engine.errors import ModelError, require
from convserve.engine.ops import Array
from convserve.engine.pictures import Picture
from convserve.models.convert.original import Original, blamed
from convserve.models.formats.exported import read_exported
from convserve.models.images.preprocessing import Preprocessing

TOLERANCE = 1e-3
"""For each output, in relative L2."""
_PIXEL_TOLERANCE = 1.5
"""Of 255. Some of transformers' processors resize in floats, where we round to bytes."""


class Disagreement(ModelError):
    """The converted model loads, but does not answer as the original does."""


def compare(original: Original, model: Path) -> float:
    """The largest relative error of any output at any input size. Raises Disagreement if it is too large."""
    errors = []
    for checkpoint in read_exported([model], None).at_each_size():
        assert checkpoint.preprocessing
        x = _input(original, checkpoint.preprocessing)
        with torch.no_grad(), blamed(f"it does not run on an input of {list(x.shape[1:])}"):
            result = original.network(torch.from_numpy(x))
        with closing(open_backend(checkpoint.graph, None, Options("cpu", 1))) as backend:
            outputs = backend.run({"input": x})
        tensors = result if isinstance(result, tuple | list) else [result]
        for name, tensor in zip(original.outputs, tensors, strict=False):
            actual, expected = outputs[name], tensor.double().numpy()
            require(bool(np.isfinite(expected).all()), f"the original's {name} holds NaN or infinity")
            _agree(
                actual.shape == expected.shape, f"its {name} has shape {actual.shape}, not {expected.shape}"
            )
            errors.append(float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1)))
            _agree(errors[-1] <= TOLERANCE, f"its {name} differs from the original's by {errors[-1]:.1e}")
    return max(errors)


def _input(original: Original, recipe: Preprocessing) -> Array:
    """Our input for the picture, once it has been found to be the library's."""
    height, width = recipe.size
    # A model with several sizes has each for photos of that shape. Any other gets a shape that shows up rounding.
    picture = _picture(*((480, 640) if height < width else (640, 480) if height > width else (480, 480)))
    picture = picture if len(original.sizes) > 1 else _picture(375, 509)
    image, crop = recipe.begin(picture)
    ours = recipe.normalization.apply(Picture.of(crop.apply(image)).pixels[None])
    if original.transform:
        with blamed("its library cannot preprocess a picture"):
            theirs = original.transform(picture).numpy()[None]
        _agree(
            ours.shape == theirs.shape,
            f"its library makes an input of {theirs.shape}, and we of {ours.shape}",
        )
        levels = np.max(np.abs(ours - theirs) * np.reshape(recipe.std, (-1, 1, 1)) * 255)
        _agree(
            levels <= _PIXEL_TOLERANCE,
            f"our preprocessing differs from its library's, by {levels:.0f} of 255",
        )
    return np.ascontiguousarray(ours)


def _picture(height: int, width: int) -> Image.Image:
    """Blotches of colour at several scales, so that a crop that is off by one pixel shows."""
    random = np.random.default_rng(0)
    layers = [
        Image.fromarray(random.integers(0, 256, (cells, cells, 3), np.uint8)).resize((width, height))
        for cells in (4, 16, 96)
    ]
    return Image.blend(Image.blend(layers[0], layers[1], 0.5), layers[2], 0.3)


def _agree(condition: bool, complaint: str) -> None:
    if not condition:
        raise Disagreement(complaint)
