"""Keeps a forked child safe: it inherits the parent's objects, but not its threads or its CUDA context."""

import ctypes
import os
import threading
from typing import TypeVar
from weakref import WeakSet

T = TypeVar("T")


class ForkSafeLock:
    """A lock that is reset in a forked child, so it is free there even if one of the parent's threads held it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


_locks: WeakSet[ForkSafeLock] = WeakSet()
_parents_only: WeakSet[object] = WeakSet()


def never_free_in_forks(owner: T) -> T:
    """Stops `owner` and everything it refers to from being freed in a forked child, even at exit.

    It is for objects whose destructors join threads or call the GPU's driver. This process frees them as usual.
    """
    _parents_only.add(owner)
    return owner


def _after_fork_in_child() -> None:
    for lock in _locks:
        lock._lock = threading.Lock()
    for owner in _parents_only:
        # A Python reference is not enough, because the interpreter drops those at exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_after_fork_in_child)
