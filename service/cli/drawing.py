"""`convserve predict --draw`: each upright photo with its boxes or its mask, as the page shows them."""

import base64
import io
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from PIL import Image, ImageColor, ImageDraw, ImageFont

from convserve.engine.errors import InputError
from convserve.models.images.decoding import decode, open_image
from convserve.models.runner import Runner
from convserve.models.tasks.detection import Detected, Detection
from convserve.models.tasks.segmentation import Segmented
from convserve.service.cli.pictures import save_new_png
from convserve.service.cli.terminal import notice
from convserve.service.shared.text import printable

_MASK_OPACITY = 0.5
_INK = "#0f0d17"
_LONGEST_LABEL = 40


class Drawings:
    """A folder of PNGs, laid out as the photos are under their common folder. No file is ever replaced."""

    def __init__(self, folder: Path, files: Sequence[str], model: Runner) -> None:
        if model.task.name not in ("detection", "segmentation"):
            raise InputError(f"--draw shows boxes and masks, but {model.name}'s task is {model.task.name}")
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._decode_options = folder, model.require_preprocessing().decode_options
        self._common = os.path.commonpath([Path(os.path.abspath(file)).parent for file in files])  # noqa: PTH100

    def save(self, file: str, result: Detected | Segmented) -> None:
        picture = decode(open_image(file), self._decode_options)
        if isinstance(result, Detected):
            draw_boxes(picture, result.detections)
        else:
            mask = Image.open(io.BytesIO(base64.b64decode(result.mask)))
            picture = Image.blend(picture, mask.convert("RGB"), _MASK_OPACITY)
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


def draw_boxes(picture: Image.Image, detections: Sequence[Detection]) -> None:
    """Lines and letters grow with the photo, so that they look alike whatever its size. The best box is on top."""
    line = max(round(max(picture.size) / 300), 1)
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(max(6 * line, 11))
    for detection in reversed(detections):
        colour = ImageColor.getrgb(f"hsl({int(45.5 + 137.5 * detection.index) % 360}, 95%, 65%)")
        left, top, right, bottom = map(round, detection.box)
        pen.rectangle((left, top, max(right - 1, left), max(bottom - 1, top)), outline=colour, width=line)
        label = printable(detection.label)
        text = f" {label[:_LONGEST_LABEL]}{'...' * (len(label) > _LONGEST_LABEL)} {detection.score:.1%} "
        width, height = pen.textlength(text, font), font.getbbox("Ag")[3] + line
        x, y = max(min(left, picture.width - width), 0), top - height if top >= height else top
        pen.rectangle((x, y, x + width, y + height), colour)
        pen.text((x, y), text, _INK, font)
