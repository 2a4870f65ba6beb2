"""The types and shapes of a model's inputs and outputs, and checks of the tensors that a caller gives it."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from convserve.engine.errors import InputError
from convserve.engine.graph import Value
from convserve.engine.ops import Array, Shape

Tensors = dict[str, NDArray[Any]]
FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True)
class TensorType:
    dtype: np.dtype[Any]
    """`object` for strings."""
    shape: tuple[int | None, ...]
    """None is an axis whose size is open, or depends on the data."""
    has_rank: bool = True
    """False if not even the number of axes is known. `shape` then means nothing."""

    @property
    def is_fixed(self) -> bool:
        return self.has_rank and None not in self.shape

    def fits(self, shape: Sequence[int]) -> bool:
        if not self.has_rank or len(shape) != len(self.shape):
            return not self.has_rank
        return all(wanted in (None, size) for wanted, size in zip(self.shape, shape, strict=True))

    def narrowed(self, shape: Shape, varying: Container[int], any_batch: bool) -> "TensorType":
        """This declared type with the sizes of one sample's `shape`. A `varying` axis stays open if it is open."""
        declared = ((None,) * len(shape) + self.shape)[-len(shape) :]  # the file's may lack the batch axis
        sizes = [
            None if axis in varying and declared[axis] != size else size for axis, size in enumerate(shape)
        ]
        return TensorType(self.dtype, (None if any_batch else declared[0], *sizes[1:]))


ANY_FLOATS = TensorType(FLOAT32, (), has_rank=False)
"""What a file that declares nothing is taken to have."""


@dataclass(frozen=True)
class Signature:
    """A model's inputs and outputs, as a caller who sends tensors sees them."""

    inputs: Mapping[str, TensorType]
    outputs: Mapping[str, TensorType]
    batched: bool = True
    """Whether every first axis counts independent samples, so that requests may be joined and split.

    If not, the shapes are exactly the file's, and each request runs alone and whole.
    """
    read_as_floats: frozenset[str] = frozenset()
    """The inputs of `uint8` that the graph computes with as floats, so that a caller's floats need not be whole."""

    def typed(self, name: str, given: ArrayLike) -> NDArray[Any]:
        """An input as the model takes it. Raises InputError if its values don't fit."""
        is_bytes = isinstance(given, np.ndarray) and given.dtype == np.uint8
        as_floats = name in self.read_as_floats and not is_bytes
        return as_type(name, given, FLOAT32 if as_floats else self.inputs[name].dtype)

    def check(self, model_name: str, inputs: Mapping[str, ArrayLike]) -> Tensors:
        """The inputs in the model's own types. Raises InputError unless their names, shapes and values suit it."""
        arrays = {
            name: self.typed(name, x) if name in self.inputs else np.empty(0) for name, x in inputs.items()
        }
        self.batch_size(model_name, {name: array.shape for name, array in arrays.items()})
        return arrays

    def batch_size(self, model_name: str, shapes: Mapping[str, Sequence[int]]) -> int:
        """How many rows inputs of these shapes are: 1 unless `batched`. Raises InputError if they don't suit."""
        if shapes.keys() != self.inputs.keys():
            raise InputError(f"{model_name} takes the inputs {list(self.inputs)}, not {list(shapes)}")
        for name, wanted in self.inputs.items():
            if not wanted.fits(shape := shapes[name]) or (self.batched and shape[0] == 0):
                sizes = ["?" if size is None else str(size) for size in wanted.shape]
                shown = ", ".join(["batch", *sizes[1:]] if self.batched else sizes)
                raise InputError(f"input {name} must have shape [{shown}], not {list(shape)}")
        counts = {shape[0] for shape in shapes.values()} if self.batched else {1}
        if len(counts) > 1:
            raise InputError(f"the inputs must have one batch size, not {sorted(counts)}")
        return counts.pop()


def as_type(name: str, given: ArrayLike, dtype: np.dtype[Any]) -> NDArray[Any]:
    """An input as an array of this type. Integers and booleans must keep their values, but pixels may be rounded."""
    try:
        array = np.asarray(given, None if dtype.kind in "iub" else dtype)
        if array.dtype == dtype:
            return array
        with np.errstate(all="ignore"):
            array = np.rint(array) if dtype == np.uint8 and array.dtype.kind == "f" else array
            cast = array.astype(dtype)
    except (OverflowError, TypeError, ValueError) as error:
        raise InputError(f"input {name} is not a rectangular array of numbers") from error
    if not np.array_equal(cast, array):
        raise InputError(f"input {name} has values that its type, {dtype}, cannot hold")
    return cast


def checked_seeds(
    outputs: Mapping[str, Value], count: int, seeds: Mapping[str, ArrayLike]
) -> dict[str, Array]:
    """The output gradients as float arrays. Raises InputError unless they match the outputs, for `count` samples."""
    if not seeds or not seeds.keys() <= outputs.keys():
        raise InputError(
            f"give the gradient of one or more of the outputs {list(outputs)}, not {list(seeds)}"
        )
    arrays = {name: as_type(name, seed, FLOAT32) for name, seed in seeds.items()}
    for name, array in arrays.items():
        if list(array.shape) != (shape := [count, *outputs[name].shape[1:]]):
            raise InputError(f"the gradient of {name} must have shape {shape}, not {list(array.shape)}")
        if not np.isfinite(array).all():
            raise InputError(f"the gradient of {name} holds NaN or infinity")
    return arrays
