"""Saves the pictures that commands draw."""

from pathlib import Path

from PIL import Image

from convserve.engine.atomic import atomic_file


def save_new_png(picture: Image.Image, path: Path) -> None:
    """The PNG appears whole or not at all. Raises FileExistsError if the name is taken, even while it is written."""
    picture.info.clear()  # the photo's colour profile may be for CMYK or grey
    with atomic_file(path, replace=False) as file:
        picture.save(file, "PNG", compress_level=1)
