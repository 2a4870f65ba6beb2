"""Saves the pictures that commands draw."""

import errno
import os
import secrets
from pathlib import Path

from PIL import Image

from convserve.engine.atomic import atomic_file


def save_new_png(picture: Image.Image, path: Path) -> None:
    """The PNG appears whole or not at all. Raises FileExistsError if the name is taken, even while it is written."""
    picture.info.clear()  # the photo's colour profile may be for ink or for grey
    finished = path.with_name(f".convserve-{secrets.token_hex(8)}.partial")
    try:
        with atomic_file(finished) as file:
            picture.save(file, "PNG", compress_level=1)
        _name_without_replacing(finished, path)
    finally:
        finished.unlink(missing_ok=True)


def _name_without_replacing(file: Path, path: Path) -> None:
    try:
        os.link(file, path)  # unlike a rename, it fails if the name is taken
    except OSError:  # or if the file system has no hard links, as FAT and most bucket mounts have none
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path)) from None
        file.rename(path)
