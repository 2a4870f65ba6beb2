"""Gives the memory that a load or an unload has freed back to the operating system."""

import ctypes
import gc
import platform


def release_memory() -> None:
    """Blocks for some milliseconds. Left alone, the process would grow by a model with every few reloads."""
    gc.collect()  # it goes by counts of objects, to which a model's weights add little
    if platform.libc_ver()[0] == "glibc":  # which keeps whatever is freed in the middle of its heaps
        ctypes.CDLL(None).malloc_trim(0)
