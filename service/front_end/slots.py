"""The shared memory through which a front end hands pictures and tensors to the engines."""

import mmap

SLOT_BYTES = 64 << 20
"""For each front end. Only the pages that have been used take memory."""
_BLOCK = 16 << 10


def shared_memory(size: int) -> memoryview:
    """Zeros that later forks share. They have no name, so they need no /dev/shm and end with the last process."""
    return memoryview(mmap.mmap(-1, size))


class Slots:
    """Hands out the lowest free range of one front end's memory, which keeps few pages in use. Not thread-safe.

    Until `open`, none is free: an engine may still be reading what a front end that died had put there.
    """

    def __init__(self, memory: memoryview) -> None:
        self.memory = memory
        self._taken = bytearray()

    def open(self) -> None:
        self._taken = bytearray(len(self.memory) // _BLOCK)

    def take(self, size: int) -> int | None:
        """The start of `size` bytes, or None if there is no room."""
        blocks = size // _BLOCK + 1
        first = self._taken.find(bytes(blocks))
        if first < 0:
            return None
        self._taken[first : first + blocks] = b"\1" * blocks
        return first * _BLOCK

    def free(self, start: int, size: int) -> None:
        first, blocks = start // _BLOCK, size // _BLOCK + 1
        self._taken[first : first + blocks] = bytes(blocks)
