"""Reads the validation set of an Ultralytics `data.yaml`. Its `download` script is never run."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from convserve.engine.errors import InputError
from convserve.service.cli.evaluation.boxes import BoxDataSet, LabelledPhoto, TrueBox
from convserve.service.cli.files import images_in
from convserve.service.cli.terminal import notice

_MARGIN = 0.01
"""How far beyond the photo a coordinate may lie, as labelling tools round."""


def read_yolo_yaml(path: Path, photo_folder: Path | None) -> BoxDataSet:
    """`photo_folder` is a folder, or a list of photos, to use in place of the file's `val`."""
    try:
        # As text, or a class named `no` or `007` would become False or 7.
        document = yaml.load(path.read_bytes(), yaml.BaseLoader)
        names = document.get("names") or [""] * int(document["nc"])
        categories = {
            int(i): name for i, name in (names.items() if isinstance(names, dict) else enumerate(names))
        }
        keypoint_numbers = int(np.prod([*map(int, document.get("kpt_shape", [0]))]))
        sources = [photo_folder] if photo_folder else _validation_sources(document, path)
    except InputError:
        raise
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path.name} is not a data.yaml with `names` and `val` ({cause})") from None
    files = [file for source in sources for file in _photos_in(source)]
    labels = {file: label for file in files if (label := _label_file(file)).is_file()}
    if not labels:
        example = f", such as {_label_file(files[0])}" if files else ""
        raise InputError(f"{', '.join(map(str, sources))} has no photo with a file of labels{example}")
    if unlabelled := len(set(files)) - len(labels):
        notice(f"photos without a file of labels count as having no objects, and there are {unlabelled:,}")
    boxes = {file: _read_labels(label, categories, keypoint_numbers) for file, label in labels.items()}
    return BoxDataSet(
        {file: LabelledPhoto(boxes.get(file, [])) for file in files}, categories, in_fractions=True
    )


def _validation_sources(document: dict[str, Any], path: Path) -> list[Path]:
    """`path` in the file is often that of another machine, so the file's own folder is tried too."""
    here, root = path.absolute().parent, Path(document.get("path", ""))
    listed, sources = document.get("val") or document.get("validation"), []
    if not listed:
        raise InputError(f"{path.name} has no `val`: name a folder of its photos with --photos")
    for name in listed if isinstance(listed, list) else [listed]:
        name = name.replace("\\", "/")
        # Roboflow writes ../valid/images for a folder that is beside the file.
        places = [
            here / root / name.removeprefix("../"),
            here / root / name,
            root / name,
            here / name.removeprefix("../"),
        ]
        if not (source := next(filter(Path.exists, places), None)):
            raise InputError(f"{path.name}'s val, {name}, does not exist: name its folder with --photos")
        sources.append(source)
    return sources


def _photos_in(source: Path) -> Iterator[str]:
    """The photos in a folder, or those that a text file lists."""
    if source.is_dir():
        yield from images_in(source.absolute())
        return
    for line in filter(None, map(str.strip, _lines(source))):
        beside = source.absolute().parent / line
        yield str(beside if line.startswith("./") or not Path(line).exists() else Path(line).absolute())


def _label_file(photo: str) -> Path:
    """It has the photo's path, with `labels` for the last `images`."""
    return Path(f"{os.sep}labels{os.sep}".join(photo.rsplit(f"{os.sep}images{os.sep}", 1))).with_suffix(
        ".txt"
    )


def _read_labels(path: Path, categories: dict[int, str], keypoint_numbers: int) -> list[TrueBox]:
    """A line has a class and then a box's centre and size, perhaps with keypoints, or else a polygon's corners."""
    boxes = {}
    for number, line in enumerate(_lines(path), 1):
        if not line.strip():
            continue
        try:
            category, *values = map(float, line.split())
        except ValueError:
            raise InputError(f"{path}, line {number}: it is not numbers with spaces between them") from None
        if category not in categories:
            raise InputError(f"{path}, line {number}: the data set has no class {category:g}")
        is_box = len(values) in (4, 4 + keypoint_numbers)
        if not is_box and (len(values) < 6 or len(values) % 2):
            raise InputError(f"{path}, line {number}: it is neither a box nor a polygon")
        points = np.reshape(values[:4] if is_box else values, (-1, 2))
        if not (np.abs(points - 0.5) <= 0.5 + _MARGIN).all():
            raise InputError(
                f"{path}, line {number}: its coordinates are not fractions of the photo, from 0 to 1"
            )
        corner, size = (
            (points[0] - points[1] / 2, points[1]) if is_box else (points.min(0), np.ptp(points, 0))
        )
        # A repeated line counts once.
        boxes[category, *values] = TrueBox(int(category), (*corner.tolist(), *size.tolist()))
    return list(boxes.values())


def _lines(path: Path) -> list[str]:
    return path.read_text("utf-8-sig", "surrogateescape").splitlines()
