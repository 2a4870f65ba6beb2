"""The converter for Resize. Nearest and bilinear use the engine's op, and other modes a matrix for each axis."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from convserve.engine import ops
from convserve.engine.errors import require
from convserve.engine.graph import Value
from convserve.engine.ops import Shape
from convserve.models.formats.importer.batch import MIXES_BATCH
from convserve.models.formats.importer.builder import Builder
from convserve.models.formats.importer.operands import (
    Sizes,
    bounded,
    floats,
    image_size,
    pair,
)
from convserve.models.formats.importer.program import Constant

Vector = NDArray[np.float64]
Coordinates = Literal[
    "half_pixel",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "half_pixel_symmetric",
    "tf_crop_and_resize",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
_ONLY_IMAGES = "it resizes more than the height and width"


def resize(
    b: Builder,
    x: Value,
    roi: Constant | None = None,
    scales: Constant | None = None,
    sizes: Sizes | None = None,
    *,
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    coordinate_transformation_mode: Coordinates = "half_pixel",
    nearest_mode: Rounding = "round_prefer_floor",
    axes: Sequence[int] = (0, 1, 2, 3),
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
) -> Value:
    source, coordinates = np.array(image_size(x)), coordinate_transformation_mode

    def on_all_axes(values: Sequence[float] | Constant, others: Sequence[float]) -> Vector:
        spread = np.array(others, np.float64)
        spread[list(axes)] = np.reshape(values, len(axes))
        return spread

    def target(shape: Shape, given: list[int]) -> list[int]:
        return [int(size) for size in on_all_axes(given, shape)]

    if sizes is None or (scales is not None and scales.size):
        factors = on_all_axes(() if scales is None else floats(scales), [1] * 4)
        require(factors[0] == factors[1] == 1, _ONLY_IMAGES)
        factors = factors[2:]
        lengths = np.floor(floats(factors * source))
    else:
        images, channels, *wanted = b.sample_shape(b.shapes(x, target, sizes), b.batch_axis(x))
        require(images == x.shape[0], MIXES_BATCH)
        require(channels == x.shape[1], _ONLY_IMAGES)
        factors, lengths = wanted / source, np.array(wanted)
        if keep_aspect_ratio_policy != "stretch":
            require(sorted(axis % 4 for axis in axes) == [2, 3], _ONLY_IMAGES)
            factors[:] = factors.min() if keep_aspect_ratio_policy == "not_larger" else factors.max()
            lengths = np.floor(factors * source + 0.5)
    size = pair(bounded([int(length) for length in lengths]))
    require(min(size) > 0, f"it resizes to {list(size)}")
    whole = np.allclose(factors * source, size, rtol=1e-6, atol=0)
    require(
        whole or coordinates not in ("align_corners", "tf_crop_and_resize"),
        f"runtimes disagree on {coordinates} where a scale gives a fractional size: export it with sizes",
    )

    if (
        mode != "cubic"
        and coordinates != "half_pixel_symmetric"
        and coordinates != "tf_crop_and_resize"
        and not antialias
        and (whole or keep_aspect_ratio_policy == "stretch")
    ):
        exact = None if whole else (float(factors[0]), float(factors[1]))
        return b.apply(ops.Resize(size, mode, coordinates, nearest_mode, exact), x)

    starts, ends = np.zeros(4), np.ones(4)
    if coordinates == "tf_crop_and_resize" and roi is not None:
        starts, ends = on_all_axes(roi[: len(axes)], [0] * 4), on_all_axes(roi[len(axes) :], [1] * 4)
        require(not starts[:2].any() and bool((ends[:2] == 1).all()), _ONLY_IMAGES)
    inside, matrices = [], []
    for axis in (0, 1):
        length, factor = int(source[axis]), float(factors[axis])
        bounded([size[axis], length])
        centres = _centres(coordinates, length, size[axis], factor, starts[axis + 2], ends[axis + 2])
        if mode == "nearest":
            matrix = np.clip(_ROUND[nearest_mode](centres), 0, length - 1)[:, None] == np.arange(length)
        else:
            cubic = cubic_coeff_a if mode == "cubic" else None
            matrix = _weights(centres, length, cubic, min(factor, 1) if antialias else 1, exclude_outside)
        inside.append((coordinates != "tf_crop_and_resize") | ((centres >= 0) & (centres <= length - 1)))
        matrices.append(matrix * inside[-1][:, None])
    x = b.resample(x, *matrices)
    beyond = np.where(np.outer(*inside), 0, extrapolation_value)
    return b.arithmetic("Add", x, beyond) if beyond.any() else x


_ROUND: dict[str, Callable[[Vector], Vector]] = {
    "round_prefer_floor": lambda centres: np.ceil(centres - 0.5),
    "round_prefer_ceil": lambda centres: np.floor(centres + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _centres(mode: Coordinates, length: int, size: int, factor: float, start: float, end: float) -> Vector:
    """Where each output pixel lies in the input."""
    index = np.arange(size, dtype=np.float64)
    if mode == "asymmetric":
        return index / factor
    if size == 1 and mode in ("pytorch_half_pixel", "align_corners"):
        return index
    if mode in ("align_corners", "tf_crop_and_resize"):
        return (
            np.linspace(start, end, size) * (length - 1)
            if size > 1
            else index + (start + end) / 2 * (length - 1)
        )
    shift = (length - size / factor) / 2 if mode == "half_pixel_symmetric" else 0
    return (index + 0.5) / factor - 0.5 + shift


def _weights(
    centres: Vector, length: int, cubic: float | None, sharpness: float, exclude_outside: int
) -> Vector:
    """The [outputs, inputs] matrix of a triangle filter or Keys's cubic, widened by 1 / sharpness."""
    reach = int(np.ceil(2 / sharpness)) + 1
    taps = np.floor(centres).astype(np.int64)[:, None] + np.arange(-reach, reach + 1)
    distance = np.abs(taps - centres[:, None]) * sharpness
    if cubic is None:
        weights = np.maximum(1 - distance, 0)
    else:
        near = ((cubic + 2) * distance - (cubic + 3)) * distance**2 + 1
        far = cubic * (distance - 1) * (distance - 2) ** 2
        weights = np.select([distance <= 1, distance < 2], [near, far])
    if exclude_outside:
        weights *= (taps >= 0) & (taps < length)
    matrix = np.zeros((len(centres), length))
    np.add.at(matrix, (np.arange(len(centres))[:, None], np.clip(taps, 0, length - 1)), weights)
    total = matrix.sum(axis=1, keepdims=True)
    return np.asarray(matrix / np.where(total == 0, 1, total))
