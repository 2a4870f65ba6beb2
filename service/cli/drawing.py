"""Saves the pictures that commands draw, such as each photo with its result for `convserve predict --draw`."""

import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from PIL import Image

from convserve.engine.atomic import atomic_file
from convserve.engine.errors import InputError
from convserve.models.images.decoding import decode, open_image
from convserve.models.pipeline import Predictor
from convserve.models.tasks.task import Result
from convserve.service.cli.terminal import notice


class Drawings:
    """A folder of PNGs, laid out as the photos are under their common folder. No file is ever replaced."""

    def __init__(self, folder: Path, files: Sequence[str], model: Predictor) -> None:
        if not model.task.result_type.can_draw:
            raise InputError(
                f"--draw shows boxes, masks and images, but {model.name}'s task is {model.task.name}"
            )
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._preprocessing = folder, model.require_preprocessing()
        self._common = os.path.commonpath([Path(os.path.abspath(file)).parent for file in files])  # noqa: PTH100

    def save(self, file: str, result: Result) -> None:
        picture = result.draw(decode(open_image(file), self._preprocessing))
        wanted = (self._folder / os.path.relpath(file, self._common)).with_suffix(".png")
        wanted.parent.mkdir(parents=True, exist_ok=True)
        path = _save_under_free_name(picture, wanted)
        if path != wanted:
            notice(f"drew {file} as {path}, because {wanted.name} exists")


def _save_under_free_name(picture: Image.Image, wanted: Path) -> Path:
    """Saves the picture under this name, or with the first free number after it."""
    path, numbers = wanted, count(2)
    while True:
        with suppress(FileExistsError):  # another run took the name meanwhile
            if not os.path.lexists(path):
                save_new_png(picture, path)
                return path
        path = wanted.with_stem(f"{wanted.stem}-{next(numbers)}")


def save_new_png(picture: Image.Image, path: Path) -> None:
    """The PNG appears whole or not at all. Raises FileExistsError if the name is taken, even while it is written."""
    picture.info.clear()  # the photo's colour profile may be for CMYK or grey
    with atomic_file(path, replace=False) as file:
        picture.save(file, "PNG", compress_level=1)
