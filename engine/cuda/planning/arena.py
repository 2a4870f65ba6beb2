"""Places buffers in one block of memory, reusing it wherever their lifetimes do not overlap."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from convserve.engine.cuda.layout import round_up

ALIGNMENT = 256

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Lifetime:
    size: int
    first: int
    last: int
    """The indices of the first and the last launch that need the buffer."""


def place(buffers: Mapping[Key, Lifetime]) -> dict[Key, int]:
    """Each buffer's offset. The largest are placed first, each in the lowest gap that fits."""
    offsets: dict[Key, int] = {}
    for key, buffer in sorted(buffers.items(), key=lambda item: -item[1].size):
        taken = sorted(
            (offset, offset + buffers[other].size)
            for other, offset in offsets.items()
            if buffers[other].first <= buffer.last and buffer.first <= buffers[other].last
        )
        offset = 0
        for start, end in taken:
            if offset + buffer.size <= start:
                break
            offset = max(offset, round_up(end, ALIGNMENT))
        offsets[key] = offset
    return offsets
