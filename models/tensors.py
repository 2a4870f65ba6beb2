"""Checks the tensors that a caller gives a model in place of photos."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from convserve.engine.errors import InputError
from convserve.engine.graph import Value
from convserve.engine.ops import Array, Shape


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
