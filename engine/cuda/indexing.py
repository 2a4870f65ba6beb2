"""Index maps, which describe data movement (transpose, slice, pad) as a size and a stride for each axis.

An index is an element's flat position in one sample, in the source model's layout, so a reshape changes no index.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from math import prod

from convserve.engine.ops import Shape


@dataclass(frozen=True)
class Axis:
    """An axis of a move's output. Position i on it adds `stride` · i to the index in the input."""

    size: int
    stride: int
    margins: tuple[int, int] = (0, 0)
    """How many positions at each end are padding, which reads nothing."""
    lines: tuple[int, ...] | None = field(default=None, repr=False)
    """The input line for each position i, where lines repeat or reverse. A negative one is padding."""

    @property
    def plain(self) -> bool:
        return self.margins == (0, 0) and self.lines is None

    @property
    def reach(self) -> tuple[int, int]:
        """The smallest and the largest amount that this axis adds to the index."""
        if self.lines is not None:
            return 0, max(self.lines) * self.stride
        ends = self.margins[0] * self.stride, (self.size - 1 - self.margins[1]) * self.stride
        return min(ends), max(ends)


@dataclass(frozen=True)
class IndexMap:
    """Maps an output index to an input index: unravels it over `axes`, and adds each axis's term to `offset`."""

    axes: tuple[Axis, ...]
    offset: int = 0

    @classmethod
    def of(cls, axes: Iterable[Axis], offset: int = 0) -> "IndexMap":
        """Builds the map with the fewest axes, by dropping those of size 1 and merging contiguous neighbours."""
        kept: list[Axis] = []
        for axis in axes:
            if axis.plain and axis.size == 1:
                continue
            if kept and axis.plain and kept[-1].plain and kept[-1].stride == axis.size * axis.stride:
                axis = Axis(kept.pop().size * axis.size, axis.stride)
            kept.append(axis)
        return cls(tuple(kept or [Axis(1, 1)]), offset)

    @property
    def is_run(self) -> bool:
        """Whether it reads consecutive elements."""
        return len(self.axes) == 1 and self.axes[0].plain and self.axes[0].stride == 1

    def by_channel(self, pixels: int) -> tuple[int, int] | None:
        """If every output channel c reads only input channel first + c, returns `first` and the input's pixel count.

        `pixels` is the number of elements in one output channel.
        """
        outer, *inner = self.axes
        share, left_over = divmod(pixels, prod(axis.size for axis in inner))
        if left_over or not outer.plain or outer.stride <= 0:
            return None
        reaches = [axis.reach for axis in (replace(outer, size=share), *inner)]
        in_pixels = share * outer.stride
        first, last = ((self.offset + sum(ends)) // in_pixels for ends in zip(*reaches, strict=True))
        return (first, in_pixels) if first == last else None

    def then(self, second: "IndexMap") -> "IndexMap | None":
        """Composes this map with `second`. None unless its axes can be split so that each follows one of `second`'s."""
        if not all(axis.plain and axis.stride >= 0 for axis in (*self.axes, *second.axes)):
            return None
        sizes = tuple(axis.size for axis in second.axes)
        places = strides(sizes)
        furthest = [self.offset // place % size for place, size in zip(places, sizes, strict=True)]
        offset = second.offset + sum(i * axis.stride for i, axis in zip(furthest, second.axes, strict=True))

        pieces = []  # innermost first
        for axis in reversed(self.axes):
            size, stride = axis.size, axis.stride
            while size > 1:
                along = next((i for i, place in enumerate(places) if place <= stride), len(places) - 1)
                step, askew = divmod(stride, places[along])
                piece = size if (size - 1) * step < sizes[along] else max(sizes[along] // step, 2)
                furthest[along] += (piece - 1) * step
                if askew or size % piece or furthest[along] >= sizes[along]:
                    return None
                pieces.append(Axis(piece, step * second.axes[along].stride))
                size, stride = size // piece, stride * piece
        return IndexMap.of(reversed(pieces), offset)


def strides(shape: Shape) -> list[int]:
    return [prod(shape[axis + 1 :]) for axis in range(len(shape))]


def simplified(maps: Sequence[IndexMap]) -> tuple[IndexMap, ...]:
    """The same sequence of maps, with neighbours merged where they can be, and identities dropped."""
    kept: list[IndexMap] = []
    for following in maps:
        if kept and (both := kept[-1].then(following)):
            kept.pop()
            following = both
        if following.offset or not following.is_run:
            kept.append(following)
    return tuple(kept)
