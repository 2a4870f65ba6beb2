"""Tells which library pickled a checkpoint from the names of the classes in it, without unpickling anything."""

import zipfile
import zlib
from pathlib import Path
from typing import Literal

Pickler = Literal["ultralytics", "yolo repository"]
"""The package `ultralytics`, or the original repository of YOLOv5, YOLOv7 or YOLOv9."""

USE_REPOSITORY = (
    "it was saved by the original YOLOv5's or YOLOv7's repository, whose code alone can build it: "
    "export it to ONNX with export.py there, and serve that file"
)
_MODULES: dict[Pickler, bytes] = {"ultralytics": b"ultralytics.nn.", "yolo repository": b"models.yolo\n"}
_SEARCHED_BYTES = 2**20
"""The network comes near the start of the pickle, which holds no tensor's values."""


def pickled_by(path: Path) -> Pickler | None:
    try:
        with zipfile.ZipFile(path) as archive:
            name = next((name for name in archive.namelist() if name.endswith("/data.pkl")), "")
            with archive.open(name) as file:
                start = file.read(_SEARCHED_BYTES)
    except (OSError, EOFError, KeyError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error):
        return None
    # `c` is pickle's GLOBAL opcode, which the name of a class's module follows.
    return next((pickler for pickler, module in _MODULES.items() if b"c" + module in start), None)
