"""One kernel launch as plain data: what the planner chooses among, and the runtime binds to addresses."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convserve.engine.cuda import layout
from convserve.engine.cuda.source import Kernel
from convserve.engine.cuda.targets import Target
from convserve.engine.graph import Node, Value
from convserve.engine.pictures import Normalization
from convserve.engine.window import Window

Span = tuple[Node, ...]
"""Consecutive nodes, each of which takes the one before as its first input."""


@dataclass(frozen=True)
class Spec:
    """What a plan is made for: a GPU, a batch size and a kind of input."""

    target: Target
    batch_size: int
    normalization: Normalization | None = None
    """Set if the input is pictures' bytes, which the GPU normalises. None if it is float32 tensors."""

    def input_bytes(self, value: Value) -> int:
        """The size of one sample of an input, as the host sends it."""
        return prod(value.shape) * (1 if self.normalization else 4)


@dataclass(frozen=True)
class Region:
    """A pointer to a value's memory. `image_bytes` is how much of each image the launch reads or writes."""

    value: Value
    image_bytes: int

    @classmethod
    def whole(cls, value: Value) -> "Region":
        return cls(value, layout.image_bytes(value))


@dataclass(frozen=True)
class TensorMap(Region):
    """A TMA descriptor in im2col mode, with which Hopper copies one filter tap for all of a tile's pixels."""

    batch_size: int
    window: Window
    tile_pixels: int
    tile_channels: int


@dataclass(frozen=True, eq=False)
class Scratch:
    """Memory that a launch has to itself while it runs."""

    size: int


@dataclass(frozen=True)
class Packed:
    """Constant data, such as weights, that is packed only if a launch is used. Equal ones share their GPU memory."""

    pack: Callable[..., NDArray[Any]]
    arguments: tuple[Hashable, ...]

    @classmethod
    def by(cls, pack: Callable[..., NDArray[Any]], *arguments: Hashable) -> "Packed":
        return cls(pack, arguments)

    def data(self) -> NDArray[np.uint8]:
        return np.ascontiguousarray(self.pack(*self.arguments)).reshape(-1).view(np.uint8)


Pointer = Region | Scratch | Packed

Fields = Mapping[str, Any]
"""A C struct's fields: numbers, pointers, other structs and lists. None, and a short list's tail, become zeros."""


@dataclass(frozen=True)
class Work:
    """What one block does, for the cost model."""

    macs: float = 0  # in fp16; an int8 one counts as half
    instructions: float = 0  # besides mma, summed over the threads
    shared_traffic: float = 0  # bytes
    l2_traffic: float = 0  # bytes: every block reads the weights again
    round_trips: float = 2  # dependent accesses to global memory
    registers: int = 40  # per thread


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: Kernel
    params: Fields
    grid: tuple[int, ...]
    threads: int
    work: Work = Work()
    needs_timing: bool = False
    """If set, only the tuner may choose this launch, after verifying and timing it. The cost model never does."""

    @property
    def shared_bytes(self) -> int:
        """A block's dynamic shared memory. The kernel is compiled with this size, and asserts that it is enough."""
        return int(dict(self.kernel.config).get("SHARED_BYTES", 0))

    @cached_property
    def label(self) -> str:
        """A description that differs from those of the other candidates for the same span."""
        return f"{self.kernel} on {'x'.join(map(str, self.grid))} blocks"

    @cached_property
    def pointers(self) -> tuple[Pointer, ...]:
        return tuple(_pointers(self.params))

    @cached_property
    def values(self) -> Mapping[Value, int]:
        """Every value that the launch reads or writes, with the bytes that it touches in each image."""
        regions = (pointer for pointer in self.pointers if isinstance(pointer, Region))
        return {region.value: region.image_bytes for region in sorted(regions, key=lambda r: r.image_bytes)}

    @property
    def constants(self) -> set[Packed]:
        return {pointer for pointer in self.pointers if isinstance(pointer, Packed)}

    @property
    def scratch(self) -> list[Scratch]:
        return [pointer for pointer in self.pointers if isinstance(pointer, Scratch)]

    def activation_bytes(self, batch_size: int) -> int:
        return batch_size * sum(self.values.values()) + sum(scratch.size for scratch in self.scratch)


def _pointers(field: Any) -> Iterator[Pointer]:
    for item in field.values() if isinstance(field, dict) else field:
        if isinstance(item, dict | list):
            yield from _pointers(item)
        elif isinstance(item, Pointer):
            yield item


def fill_struct(
    dtype: np.dtype[np.void], fields: Fields, bind: Callable[[Pointer], int | bytes]
) -> NDArray[np.void]:
    """The struct as a size-1 array, which is how CuPy passes one by value."""

    def fill(target: NDArray[Any], field: Any) -> None:
        if isinstance(field, dict):
            if set(field) != set(target.dtype.names or ()):
                raise TypeError(f"the kernel declares {target.dtype.names}, but was given {tuple(field)}")
            for name, item in field.items():
                fill(target[name], item)
        elif isinstance(field, list):
            for index, item in enumerate(field):
                fill(target[:, index], item)
        elif field is not None:
            target[0] = bind(field) if isinstance(field, Pointer) else field

    struct = np.zeros(1, dtype)
    fill(struct, fields)
    return struct
