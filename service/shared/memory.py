"""Memory that processes share, and giving freed memory back to the system."""

import ctypes
import gc
import mmap
import os
import platform
import tempfile
from typing import IO

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def inherited_memory(size: int) -> memoryview:
    """Zeroed memory that is shared with every process forked later. Only the pages that are used take up RAM."""
    return memoryview(mmap.mmap(-1, size))


def memory_file(size: int) -> IO[bytes]:
    """A file of zeros that can be handed to a running process to map. It has no name, and needs no /dev/shm."""
    file = (
        os.fdopen(os.memfd_create("convserve"), "r+b")
        if hasattr(os, "memfd_create")
        else tempfile.TemporaryFile()  # noqa: SIM115
    )
    file.truncate(size)
    return file


def use_one_heap() -> None:
    """Stops glibc from giving each new thread a heap of its own, up to 64 MB of which `trim_heap` cannot free."""
    if _GLIBC:
        _GLIBC.mallopt(-8, 1)  # M_ARENA_MAX


def trim_heap() -> None:
    """Returns freed memory to the system. glibc would otherwise keep all that lies below a block in use."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def free_unloaded_models() -> None:
    """Without this a process grows by a model every few reloads, since the collector counts objects and not bytes."""
    gc.collect()
    trim_heap()
