"""The shared memory through which a front end hands pictures and tensors to the engines."""

from collections.abc import Sequence
from typing import Any

SLOT_BYTES = 64 << 20
"""For each front end. Only the pages that have been used take up RAM."""
_BLOCK_BYTES = 16 << 10


class Slots:
    """Stores each input in the lowest free range of the memory, which keeps few pages in use."""

    def __init__(self, memory: memoryview) -> None:
        self._memory = memory
        self._taken = bytearray(len(memory) // _BLOCK_BYTES)

    def store(self, parts: Sequence[Any], size: int) -> tuple[int, int] | None:
        """Copies flat buffers of `size` bytes in all, end to end. Returns where they are, or None if they don't fit."""
        blocks = size // _BLOCK_BYTES + 1
        first = self._taken.find(bytes(blocks))
        if first < 0:
            return None
        self._taken[first : first + blocks] = b"\1" * blocks
        start = end = first * _BLOCK_BYTES
        for part in parts:
            self._memory[end : (end := end + len(part))] = part
        return start, end

    def free(self, start: int, end: int) -> None:
        first, blocks = start // _BLOCK_BYTES, (end - start) // _BLOCK_BYTES + 1
        self._taken[first : first + blocks] = bytes(blocks)
