"""Finds the images in a folder."""

import os
from collections.abc import Sequence
from pathlib import Path

from convserve.engine.errors import InputError
from convserve.models.images.decoding import FORMATS
from convserve.service.cli.terminal import notice

_SUFFIXES = tuple(suffix for suffixes in FORMATS.values() for suffix in suffixes)


def images_among(paths: Sequence[str]) -> list[str]:
    """The files themselves, and the images in each folder. Raises InputError if that is none."""
    files = [file for path in paths for file in (images_in(path) if Path(path).is_dir() else [path])]
    if not files:
        raise InputError(f"there are no images in {', '.join(paths)}")
    return files


def images_in(folder: str | Path) -> list[str]:
    """A folder's images at any depth, sorted. Hidden files, such as macOS's `._` files, are ignored."""
    images: list[str] = []
    others: list[str] = []
    seen = set()
    # A folder that can't be listed is returned as if it were an image, so the caller reports it as unreadable.
    walk = os.walk(folder, onerror=lambda error: images.append(error.filename), followlinks=True)
    for parent, folders, names in walk:
        if (real := os.path.realpath(parent)) in seen:  # a link has led back to it
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in names:
            if not name.startswith("."):
                (images if name.lower().endswith(_SUFFIXES) else others).append(str(Path(parent, name)))
    if others:
        more = f" and {len(others) - 1:,} more" if len(others) > 1 else ""
        notice(f"ignored {min(others)}{more}: not named like an image")
    return sorted(images)
