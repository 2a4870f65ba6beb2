"""What a converter is given: computed values, constants, and shapes that depend on the batch size."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from convserve.engine.errors import TooLarge, require
from convserve.engine.graph import Value
from convserve.engine.ops import Array, Quantize, Shape
from convserve.engine.window import Pair
from convserve.models.formats.importer.program import Constant

MAX_ELEMENTS = 2**31 - 1
MAX_STORED = 2**28
"""The most values in a constant that is computed at load, or in one sample's outputs."""


@dataclass(frozen=True)
class BatchDependent:
    """A value that would be constant at a fixed batch size: a tensor's shape, or arithmetic on one."""

    arrays: tuple[Constant, ...]
    """One for each of `Builder.batch_sizes`."""


@dataclass(frozen=True)
class Integers:
    """A file's computed tensor of quantised integers. The graph holds the real numbers that they stand for."""

    real: Value
    """(integers - zero_point) * scale."""
    rounding: Quantize
    signed: bool
    """Whether they are int8, and not uint8."""
    just_rounded: bool = True
    """Whether `real` comes straight from `rounding`, with no reshape or other move in between."""

    @property
    def zero_point(self) -> int:
        """As the file states it."""
        return self.rounding.zero_point - 128 * self.signed

    def to_real(self, integers: Constant) -> Array:
        """The numbers that some other integers stand for at this scale."""
        return floats((floats(integers) - self.zero_point) * self.rounding.scale)


Ints = Sequence[int]
Sizes = Constant | BatchDependent
Operand = Value | Constant | BatchDependent | Integers


def floats(constant: Constant) -> Array:
    return np.asarray(constant, np.float32)


def integers(constant: Constant) -> list[int]:
    return [int(item) for item in constant.ravel()]


def integers_or(constant: Constant | None, attribute: Ints) -> Ints:
    """The integers from an optional input, as newer opsets give them, or else from the older attribute."""
    return attribute if constant is None else integers(constant)


def pair(values: Sequence[int]) -> Pair:
    require(len(values) == 2, f"it has {len(values)} spatial axes, and only two are supported")
    return values[0], values[1]


def image_size(x: Value) -> Pair:
    return pair(x.shape[2:])


def bounded(shape: Sequence[int], limit: int = MAX_ELEMENTS) -> Shape:
    if prod(shape) > limit:
        raise TooLarge(f"a tensor of shape {list(shape)} is too large: the limit is {limit:,} values")
    return tuple(shape)


def reshaped(shape: Shape, target: Sequence[int], zero_copies: bool = True) -> Shape:
    """Resolves a reshape's target, in which -1 means the remaining size and 0 copies the input's size."""
    sizes = [shape[axis] if size == 0 and zero_copies else size for axis, size in enumerate(target)]
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = prod(shape) // -prod(sizes)
    require(
        prod(sizes) == prod(shape) and min(sizes, default=1) >= 0,
        f"{list(shape)} cannot be reshaped to {list(target)}",
    )
    return tuple(sizes)


def unsqueezed(shape: Shape, axes: Sequence[int]) -> Shape:
    return np.expand_dims(np.broadcast_to(0, shape), tuple(axes)).shape
