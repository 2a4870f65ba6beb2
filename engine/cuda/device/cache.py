"""The folder that keeps compiled kernels and timings between runs. All of it can be deleted at any time."""

import atexit
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from convserve.engine.atomic import atomic_file


def root() -> Path:
    # pathlib's `expanduser` raises for a user without a home, as a container's may be.
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "convserve")  # noqa: PTH111


def writable_folder(name: str) -> Path:
    """The named folder of the cache, or a temporary folder if that cannot be written to."""
    folder = root() / name
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        folder = Path(tempfile.mkdtemp("-convserve"))
        atexit.register(_remove_temporary, folder, os.getpid())
    return folder


def _remove_temporary(folder: Path, owner_pid: int) -> None:
    """A forked child inherits this handler, while its parent still uses the folder."""
    if os.getpid() == owner_pid:
        shutil.rmtree(folder, ignore_errors=True)


def replace_file(path: Path, data: bytes) -> None:
    """Stores a file in the cache, which replicas may share."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path) as file:
        file.write(data)
