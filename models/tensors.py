"""The types and shapes of a model's inputs and outputs, and checks of the tensors that a caller gives it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from convserve.engine.errors import InputError
from convserve.engine.graph import Value
from convserve.engine.ops import Array, Shape

Tensors = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class TensorType:
    dtype: np.dtype[Any]
    """`object` for strings."""
    shape: tuple[int | None, ...]
    """None is an axis whose size is open, or depends on the data."""

    def fits(self, shape: Shape) -> bool:
        return len(shape) == len(self.shape) and all(
            wanted in (None, size) for wanted, size in zip(self.shape, shape, strict=True)
        )


@dataclass(frozen=True)
class Signature:
    """A model's inputs and outputs, as a caller who sends tensors sees them."""

    inputs: Mapping[str, TensorType]
    outputs: Mapping[str, TensorType]
    batched: bool = True
    """Whether every first axis counts independent samples, so that requests may be joined and split.

    If not, the shapes are exactly the file's, and each request runs alone and whole.
    """

    def check(self, model_name: str, inputs: Mapping[str, ArrayLike]) -> Tensors:
        """The inputs in the model's own types. Raises InputError unless their names, shapes and values suit it."""
        if inputs.keys() != self.inputs.keys():
            raise InputError(f"{model_name} takes the inputs {list(self.inputs)}, not {list(inputs)}")
        arrays = {name: as_type(name, inputs[name], wanted.dtype) for name, wanted in self.inputs.items()}
        for name, wanted in self.inputs.items():
            shape = arrays[name].shape
            if not wanted.fits(shape) or (self.batched and shape[0] == 0):
                sizes = ["?" if size is None else str(size) for size in wanted.shape]
                shown = ", ".join(["batch", *sizes[1:]] if self.batched else sizes)
                raise InputError(f"input {name} must have shape [{shown}], not {list(shape)}")
        if self.batched and len(counts := {len(array) for array in arrays.values()}) > 1:
            raise InputError(f"the inputs must have one batch size, not {sorted(counts)}")
        return arrays


def as_type(name: str, given: ArrayLike, dtype: np.dtype[Any]) -> NDArray[Any]:
    """An input as an array of this type. Floats may be rounded, but integers and booleans must keep their values."""
    try:
        with np.errstate(all="ignore"):
            array = (
                np.asarray(given, dtype)
                if dtype.kind in "fO"
                else np.asarray(given).astype(dtype, copy=False)
            )
    except (OverflowError, TypeError, ValueError) as error:
        raise InputError(f"input {name} is not a rectangular array of numbers") from error
    if dtype.kind in "iub" and array is not given and not np.array_equal(array, given):
        raise InputError(f"input {name} has values that its type, {dtype}, cannot hold")
    return array


def batch_size_of(model_name: str, expected: Mapping[str, Shape], inputs: Mapping[str, ArrayLike]) -> int:
    """The inputs' batch size. Raises InputError unless they have the expected names and shapes, and one batch size."""
    if inputs.keys() != expected.keys():
        raise InputError(f"{model_name} takes the inputs {list(expected)}, not {list(inputs)}")
    shapes = {name: np.shape(array) for name, array in inputs.items()}
    for name, shape in shapes.items():
        if (1, *shape[1:]) != expected[name] or not shape or shape[0] == 0:
            wanted = ", ".join(["batch", *map(str, expected[name][1:])])
            raise InputError(f"input {name} must have shape [{wanted}], not {list(shape)}")
    sizes = {shape[0] for shape in shapes.values()}
    if len(sizes) > 1:
        raise InputError(f"the inputs must have one batch size, not {sorted(sizes)}")
    return int(sizes.pop())


def checked_seeds(
    outputs: Mapping[str, Value], count: int, seeds: Mapping[str, ArrayLike]
) -> dict[str, Array]:
    """The output gradients as float arrays. Raises InputError unless they match the outputs, for `count` samples."""
    if not seeds or not seeds.keys() <= outputs.keys():
        raise InputError(
            f"give the gradient of one or more of the outputs {list(outputs)}, not {list(seeds)}"
        )
    arrays = {name: as_floats(name, seed) for name, seed in seeds.items()}
    for name, array in arrays.items():
        if list(array.shape) != (shape := [count, *outputs[name].shape[1:]]):
            raise InputError(f"the gradient of {name} must have shape {shape}, not {list(array.shape)}")
        if not np.isfinite(array).all():
            raise InputError(f"the gradient of {name} holds NaN or infinity")
    return arrays


def as_floats(name: str, array: ArrayLike) -> Array:
    try:
        return np.asarray(array, np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"input {name} is not a rectangular array of numbers") from error
