"""Compares a converted model with its original on test pictures: the input that each makes, and then the outputs."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from convserve.engine.devices import Options, open_backend
from convserve.engine.errors import ModelError, require
from convserve.engine.ops import Array
from convserve.engine.pictures import Picture
from convserve.engine.window import Pair
from convserve.models.checkpoint import Checkpoint
from convserve.models.convert.original import Original, Transform, blamed
from convserve.models.images.preprocessing import Preprocessing

TOLERANCE = 1e-3
"""For each output on the same input, in relative L2."""
_PIXEL_TOLERANCE = 1.5
"""Of 255. A transform that resizes tensors does not round as Pillow does, which is how we round."""
_STRAY_SHARE = 1e-3
"""The share of pixels that may be one level further off, only where torchvision resizes a tensor of bytes.

It and Pillow each round twice, once for each axis, and not alike.
"""
_ROUNDED_TOLERANCE = 5e-2
"""For each output, where the inputs differ by that rounding. A GPU's check allows fp16's rounding as much."""
_SHAPES = ((375, 509), (642, 427), (300, 300), (45, 131))
"""Heights and widths: wide, tall and square, which leave odd margins to round, and one that must be enlarged."""


class Disagreement(ModelError):
    """The converted model loads, but does not answer as the original does."""


@dataclass(frozen=True)
class Differences:
    """The largest that were seen."""

    pictures: int
    pixels: float | None
    """Between the inputs, of 255. None if the original has no transform of its own."""
    outputs: float
    """In relative L2, with each side making its own input."""


def compare(original: Original, converted: Checkpoint) -> Differences:
    """Raises Disagreement if a difference is too large."""
    transform = original.transform
    pixel_errors, output_errors = [], []
    for checkpoint in converted.at_each_size():
        if (recipe := checkpoint.preprocessing) is None:
            raise ModelError(f"it would take no photos: {checkpoint.why_no_images}")
        require(not checkpoint.why_no_answers, f"it would answer no photos, as {checkpoint.why_no_answers}")
        with closing(open_backend(checkpoint.graph, None, Options("cpu", 1))) as backend:
            for shape in [_shape_for(recipe.size)] if converted.other_sizes else _SHAPES:
                picture = sample_picture(*shape)
                served_input = _our_input(recipe, picture)
                ours, std = _network_input(transform, served_input, recipe.std)
                theirs = ours
                if transform.reference:
                    with blamed("its transform fails on a test picture"):
                        theirs = transform.reference(picture).float().numpy()[None]
                    pixel_errors.append(_compare_inputs(ours, theirs, std, transform.resizes_bytes))
                outputs = backend.run({"input": served_input})
                output_errors.append(_compare_outputs(original, outputs, ours, theirs))
    return Differences(len(output_errors), max(pixel_errors, default=None), max(output_errors))


def _shape_for(size: Pair) -> Pair:
    """A model with several sizes has each for photos of that shape."""
    height, width = size
    return (480, 640) if height < width else (640, 480) if height > width else (480, 480)


def _our_input(recipe: Preprocessing, picture: Image.Image) -> Array:
    image, crop = recipe.begin(picture)
    return np.ascontiguousarray(recipe.normalization.apply(Picture.of(crop.apply(image)).pixels[None]))


def _network_input(transform: Transform, x: Array, std: Sequence[float]) -> tuple[Array, Sequence[float]]:
    """What reaches the original network of our input `x`, with the std by which that is normalised."""
    if (layer := transform.grey_layer) is None:
        return x, std
    return layer(torch.tensor(x, device="cpu")).numpy(), (1 / layer.weight.sum((1, 2, 3))).tolist()


def _compare_inputs(ours: Array, theirs: Array, std: Sequence[float], allow_strays: bool) -> float:
    _agree(
        ours.shape == theirs.shape, f"its transform makes an input of {theirs.shape}, and we of {ours.shape}"
    )
    levels = np.abs(ours - theirs) * np.reshape(std, (-1, 1, 1)) * 255
    few_strays = allow_strays and np.mean(levels > _PIXEL_TOLERANCE) <= _STRAY_SHARE
    _agree(
        levels.max() <= _PIXEL_TOLERANCE + (1 if few_strays else 0),
        f"our preprocessing differs from its transform, by {levels.max():.1f} of 255",
    )
    return float(levels.max())


def _compare_outputs(original: Original, outputs: Mapping[str, Array], ours: Array, theirs: Array) -> float:
    """The error over the whole path. One above TOLERANCE must come from the inputs' rounding alone."""
    error, name = _largest_error(original, theirs, outputs)
    if error > TOLERANCE:
        own_error, own_name = _largest_error(original, ours, outputs)
        _agree(own_error <= TOLERANCE, f"its {own_name} differs from the original's by {own_error:.1e}")
        _agree(
            error <= _ROUNDED_TOLERANCE,
            f"its {name} differs from the original's by {error:.1e}, because we round resized pixels to bytes "
            "and its transform does not",
        )
    return error


def _largest_error(original: Original, x: Array, outputs: Mapping[str, Array]) -> tuple[float, str]:
    """Against what the original gives for `x`, with the name of that output."""
    with torch.no_grad(), blamed(f"it does not run on an input of {list(x.shape[1:])}"):
        result = original.network(torch.tensor(x, device="cpu"))  # a copy, as a network may change its input
    tensors = result if isinstance(result, tuple | list) else [result]
    errors = []
    for name, tensor in zip(original.outputs, tensors, strict=False):
        actual, expected = outputs[name], tensor.double().numpy()
        require(bool(np.isfinite(expected).all()), f"the original's {name} holds NaN or infinity")
        _agree(actual.shape == expected.shape, f"its {name} has shape {actual.shape}, not {expected.shape}")
        _agree(
            bool(np.isfinite(actual).all()), f"its {name} holds NaN or infinity, and the original's does not"
        )
        errors.append((float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1)), name))
    return max(errors)


def sample_picture(height: int, width: int) -> Image.Image:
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
