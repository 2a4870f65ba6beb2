"""Notices a file that is written to while it is being read, which would give a mix of old and new weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from convserve.engine.errors import ModelError

Watch = Callable[[Path], None]


@contextmanager
def unchanged(*files: Path) -> Iterator[Watch]:
    """Raises ModelError if any file changes during the block, in place of whatever error the change has caused.

    The block gets a function with which to add a file, before it reads that.
    """
    stamps = {file: _stamp(file) for file in files}

    def watch(file: Path) -> None:
        if file not in stamps:
            stamps[file] = _stamp(file)

    def check() -> None:
        for file, stamp in stamps.items():
            if _stamp(file) != stamp:
                raise ModelError(
                    f"{file.name} changed while it was being read: load it again once it is complete"
                )

    try:
        yield watch
    except Exception:
        check()
        raise
    check()


def _stamp(file: Path) -> tuple[int, int, int] | None:
    """A copy may keep the size and the time of modification, but it cannot keep the inode's change time."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
