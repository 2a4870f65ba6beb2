"""The one way in which outputs are written: under a hidden name, and renamed once they are whole."""

import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from convserve.engine.errors import InputError


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which replaces `path` if the block ends without an exception."""
    draft = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with draft.open("xb") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def atomic_folder(folder: Path, force: bool = False) -> Iterator[Path]:
    """An empty folder to fill, whose files go to `folder` if the block ends without an exception.

    `folder` must be new or empty. With `force`, files of the same names are replaced, and others stay.
    """
    require_empty(folder, force)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder) as draft:
        yield Path(draft)
        for file in Path(draft).iterdir():
            file.replace(folder / file.name)


def require_empty(folder: Path, force: bool = False) -> None:
    """Raises InputError if `atomic_folder` would, so that a command can refuse before its slow work."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, not a folder")
    if not force and folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty: name a new folder, or add --force to replace its model")
