"""Compares a converted model with its original on test pictures: the input that each makes, and then the outputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from convserve.engine.cpu.cut_backend import open_on_cpu
from convserve.engine.errors import ModelError, require
from convserve.engine.ops import Array
from convserve.engine.pictures import Picture
from convserve.engine.window import Pair
from convserve.models.checkpoint import Checkpoint
from convserve.models.convert.original import Original, Transform, as_model_error
from convserve.models.images.preprocessing import Preprocessing

TOLERANCE = 1e-3
"""The largest relative L2 error allowed in each output, given the same input."""
_PIXEL_TOLERANCE = 1.5
"""The largest pixel difference allowed, out of 255. We round as Pillow does, and resizing a tensor doesn't."""
_OUTLIER_FRACTION = 1e-3
"""The fraction of pixels that may differ by one level more, if torchvision resizes a uint8 tensor.

torchvision and Pillow both round after each axis, but differently.
"""
_ROUNDED_TOLERANCE = 5e-2
"""The error allowed in each output if the inputs differ by that rounding. The GPU check allows fp16 as much."""
_SHAPES = ((375, 509), (642, 427), (300, 300), (45, 131))
"""Heights and widths: wide, tall and square, which leave odd margins to round, and one that must be enlarged."""
_SMALL_SHAPES = ((75, 101), (130, 67), (64, 64), (45, 131))
"""Likewise, for a network that runs at the picture's own size."""
_LONG_SHAPES = ((360, 640), (701, 233))
"""Shapes at which a limit on the longer side applies."""


class Disagreement(ModelError):
    """The converted model loads, but its inputs or outputs differ from the original's."""


@dataclass(frozen=True)
class Differences:
    """The largest differences over all the test pictures."""

    pictures: int
    pixels: float | None
    """The difference between the inputs, out of 255. None if the original has no transform of its own."""
    outputs: float
    """The outputs' relative L2 error, with each side using its own preprocessing."""


def compare(original: Original, converted: Checkpoint) -> Differences:
    """Raises Disagreement if a difference is too large."""
    if converted.preprocessing is None:
        raise ModelError(f"it would take no photos: {converted.why_no_images}")
    require(
        not converted.why_no_predictions,
        f"it would give no predictions for photos, because {converted.why_no_predictions}",
    )
    recipe, pixel_errors, output_errors = converted.preprocessing, [], []
    for size, shapes in groupby(_shapes_for(recipe), lambda shape: recipe.crop(*shape).size):
        with _at_size(original, converted, size) as run:
            for shape in shapes:
                inputs = _inputs(original.transform, recipe, shape)
                if inputs.difference is not None:
                    pixel_errors.append(inputs.difference)
                output_errors.append(
                    _compare_outputs(original, run(inputs.served), inputs.ours, inputs.theirs)
                )
    return Differences(len(output_errors), max(pixel_errors, default=None), max(output_errors))


@contextmanager
def _at_size(
    original: Original, converted: Checkpoint, size: Pair
) -> Iterator[Callable[[Array], Mapping[str, Array]]]:
    """Yields a function that runs the converted model. If its size is open, a failure may be due to the size."""
    try:
        graph = converted.at(size).graph
        with closing(open_on_cpu(graph, None, 1)) as backend:
            yield lambda x: backend.run({graph.inputs[0].name: x})
    except ModelError as error:
        if not original.transform.size_is_open:
            raise
        _run_original(original, np.zeros((1, original.channels, *size), np.float32))  # it may fail too
        raise Disagreement(
            f"at an input of {list(size)}, {error}. If the export has fixed a size, choose one with --input-size"
        ) from None


def compare_preprocessing(transform: Transform, recipe: Preprocessing) -> None:
    """Raises Disagreement unless `recipe` makes the transform's inputs. This needs no network."""
    for shape in (*_SHAPES, *_LONG_SHAPES):
        _inputs(transform, recipe, shape)


class _Inputs(NamedTuple):
    """What is made of one test picture."""

    served: Array
    """The converted model's input."""
    ours: Array
    """The same as the original network gets it, after any grey layer."""
    theirs: Array
    difference: float | None
    """Between those two, out of 255. None if the original has no transform of its own."""


def _inputs(transform: Transform, recipe: Preprocessing, shape: Pair) -> _Inputs:
    picture = sample_picture(*shape)
    served = _our_input(recipe, picture)
    ours, std = _network_input(transform, served, recipe.std)
    if not transform.reference:
        return _Inputs(served, ours, ours, None)
    with as_model_error("its transform fails on a test picture"):
        theirs = transform.reference(picture).float().numpy()[None]
    return _Inputs(served, ours, theirs, _compare_inputs(ours, theirs, std, transform.resizes_bytes))


def _shapes_for(recipe: Preprocessing) -> Sequence[Pair]:
    if recipe.sizes:
        return [_shape_for(size) for size in recipe.sizes]
    rule = recipe.keep_shape
    is_unscaled = rule and not (rule.shorter or rule.min_shorter or rule.inside or rule.nearest)
    return _SMALL_SHAPES if is_unscaled else _SHAPES


def _shape_for(size: Pair) -> Pair:
    """A test picture's shape that a model with several input sizes will route to `size`."""
    height, width = size
    return (480, 640) if height < width else (640, 480) if height > width else (480, 480)


def _our_input(recipe: Preprocessing, picture: Image.Image) -> Array:
    image, crop = recipe.begin(picture)
    return np.ascontiguousarray(recipe.normalization.apply(Picture.of(crop.apply(image)).pixels[None]))


def _network_input(transform: Transform, x: Array, std: Sequence[float]) -> tuple[Array, Sequence[float]]:
    """Our input `x` as the original network gets it, after any grey layer, and the std that it is normalised by."""
    if (layer := transform.grey_layer) is None:
        return x, std
    return layer(torch.tensor(x, device="cpu")).numpy(), (1 / layer.weight.sum((1, 2, 3))).tolist()


def _compare_inputs(ours: Array, theirs: Array, std: Sequence[float], allow_outliers: bool) -> float:
    _require_agreement(
        ours.shape == theirs.shape,
        f"its transform makes an input of {theirs.shape}, and ours makes one of {ours.shape}",
    )
    levels = np.abs(ours - theirs) * np.reshape(std, (-1, 1, 1)) * 255
    few_outliers = allow_outliers and np.mean(levels > _PIXEL_TOLERANCE) <= _OUTLIER_FRACTION
    _require_agreement(
        levels.max() <= _PIXEL_TOLERANCE + (1 if few_outliers else 0),
        f"our preprocessing differs from its transform, by {levels.max():.1f} of 255",
    )
    return float(levels.max())


def _compare_outputs(original: Original, outputs: Mapping[str, Array], ours: Array, theirs: Array) -> float:
    """The end-to-end error. It may exceed TOLERANCE only if the inputs' rounding is the sole cause."""
    error, name = _largest_error(original, theirs, outputs)
    if error > TOLERANCE:
        own_error, own_name = _largest_error(original, ours, outputs)
        _require_agreement(
            own_error <= TOLERANCE, f"its {own_name} differs from the original's by {own_error:.1e}"
        )
        _require_agreement(
            error <= _ROUNDED_TOLERANCE,
            f"its {name} differs from the original's by {error:.1e}, because we round resized pixels to bytes "
            "and its transform does not",
        )
    return error


def _largest_error(original: Original, x: Array, outputs: Mapping[str, Array]) -> tuple[float, str]:
    """The largest relative error against the original's outputs for `x`, and the name of that output."""
    result = _run_original(original, x)
    if original.output_error:
        with as_model_error("its output cannot be compared with the original's"):
            error = original.output_error(outputs, result)
        require(bool(np.isfinite(error)), "its output, or the original's, holds NaN or infinity")
        return error, "output"
    tensors = result if isinstance(result, tuple | list) else [result]
    errors = []
    for name, tensor in zip(original.outputs, tensors, strict=False):
        actual, expected = outputs[name], tensor.double().numpy()
        require(bool(np.isfinite(expected).all()), f"the original's {name} holds NaN or infinity")
        _require_agreement(
            actual.shape == expected.shape, f"its {name} has shape {actual.shape}, not {expected.shape}"
        )
        _require_agreement(
            bool(np.isfinite(actual).all()), f"its {name} holds NaN or infinity, and the original's does not"
        )
        errors.append((float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1)), name))
    return max(errors)


def _run_original(original: Original, x: Array) -> Any:
    with torch.no_grad(), as_model_error(f"it does not run on an input of {list(x.shape[1:])}"):
        return original.network(torch.tensor(x, device="cpu"))  # a copy, as a network may change its input


def sample_picture(height: int, width: int) -> Image.Image:
    """Blotches of colour at several scales, so that a crop that is off by one pixel shows."""
    random = np.random.default_rng(0)
    layers = [
        Image.fromarray(random.integers(0, 256, (cells, cells, 3), np.uint8)).resize((width, height))
        for cells in (4, 16, 96)
    ]
    return Image.blend(Image.blend(layers[0], layers[1], 0.5), layers[2], 0.3)


def _require_agreement(condition: bool, message: str) -> None:
    if not condition:
        raise Disagreement(message)
