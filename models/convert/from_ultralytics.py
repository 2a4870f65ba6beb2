"""Loads and exports a checkpoint of Ultralytics', such as best.pt, with the user's own installation of it.

This is the one path that unpickles a file without restriction, since only the pickled classes can build the network.
"""

import atexit
import logging
import os
import shutil
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

from convserve.engine.errors import require
from convserve.engine.ops import Array
from convserve.engine.window import Pair
from convserve.models.convert.original import Original, Transform, as_model_error
from convserve.models.convert.transforms import read_transform

log = logging.getLogger(__name__)

_QUIET_AND_OFFLINE = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}
"""Ultralytics reads these when it is imported. Offline, it sends no analytics or crash reports."""
_TASKS = ("detect", "segment", "pose", "obb", "classify", "semantic", "depth")
_SOURCE = "Ultralytics' predictor"


def ultralytics_original(path: Path, size: Pair | None) -> Original:
    """The model in a checkpoint. Like Ultralytics' predictor it keeps each photo's shape, unless `size` is given."""
    log.warning(
        "unpickling %s with Ultralytics, which runs any code in it: convert only files that you trust", path
    )
    with TemporaryDirectory() as folder, as_model_error("Ultralytics cannot load it"):
        model = _load(path, Path(folder))
        require(model.task in _TASKS, f"its task is {model.task}, not one of {', '.join(_TASKS)}")
        channels = model.model.yaml.get("channels", 3)
        require(channels in (1, 3), f"it takes {channels} channels, and a photo has 1 or 3")
        is_rtdetr = type(model).__name__ == "RTDETR"
        # These fill a fixed size, by cropping or stretching. The others pad only up to a multiple of the stride.
        fills_size = model.task in ("classify", "depth") or is_rtdetr
        keeps_shape = not (fills_size or size)
        options = {"imgsz": list(size)} if size else {}
        first = _as_ultralytics_reads(Image.new("RGB", (64, 64)), channels)
        model.predict(first, device="cpu", rect=keeps_shape, **options)  # which sets its predictor up
    predictor = model.predictor
    require(
        size in (None, tuple(predictor.imgsz)),
        f"its input's sides must be multiples of its stride, such as {list(predictor.imgsz)}",
    )

    def reference(photo: Image.Image) -> torch.Tensor:
        return predictor.preprocess([_as_ultralytics_reads(photo, channels)])[0]

    def write_onnx(target: Path) -> None:
        with TemporaryDirectory() as folder, as_model_error("Ultralytics cannot export it"):
            shutil.move(_export(model, Path(folder), list(predictor.imgsz), keeps_shape), target)

    # The exported file's metadata gives the rest of the settings.
    transform = Transform({"channels": "L"} if channels == 1 else {}, _SOURCE, reference)
    if model.task == "classify":  # its checkpoint holds the transform that it was validated with
        transform = replace(read_transform(predictor.transforms, grey=channels == 1), source=_SOURCE)
    settings = {"mask_scaling": "logits"} if model.task == "semantic" else {}
    classes = 0 if model.task == "depth" else len(model.names)
    chooses_boxes = is_rtdetr or getattr(predictor.model, "end2end", False)
    return Original(
        predictor.model,
        transform,
        settings,
        classes,
        channels,
        write_onnx=write_onnx,
        output_error=lambda ours, theirs: _output_error(ours, theirs, model.task, chooses_boxes),
    )


def _load(path: Path, folder: Path) -> Any:
    """Ultralytics gets a copy of the file, because it downloads other weights in place of some file names."""
    # In place of the user's own folder. Ultralytics may write there for as long as it is imported.
    own_settings = mkdtemp()
    atexit.register(shutil.rmtree, own_settings, ignore_errors=True)
    with patch.dict(os.environ, _QUIET_AND_OFFLINE, YOLO_CONFIG_DIR=own_settings):
        import ultralytics

    return ultralytics.YOLO(shutil.copyfile(path, folder / "model.pt"))


def _export(model: Any, folder: Path, size: list[int], keeps_shape: bool) -> str:
    def keep_logits(exporter: Any) -> None:
        """For ONNX alone, a segmenter's head chooses classes before they are scaled to the photo."""
        exporter.model.model[-1].format = "torchscript"

    if model.task == "semantic":
        model.add_callback("on_export_start", keep_logits)
    model.model.pt_path = str(folder / "model.pt")  # the exporter writes beside this
    with warnings.catch_warnings(action="ignore"):
        return str(model.export(format="onnx", imgsz=size, dynamic=keeps_shape, simplify=False, device="cpu"))


def _as_ultralytics_reads(photo: Image.Image, channels: int) -> np.ndarray:
    return np.array(photo.convert("L"))[..., None] if channels == 1 else np.array(photo)[..., ::-1].copy()


def _output_error(outputs: Mapping[str, Array], result: Any, task: str, chooses_boxes: bool) -> float:
    """The relative L2 error of the exported file's first output, against what the checkpoint's network returned."""
    while isinstance(result, tuple | list):
        result = result[0]
    actual = next(iter(outputs.values()))
    if task in ("semantic", "depth"):  # the export enlarges the map, which otherwise the predictor does
        result = torch.nn.functional.interpolate(
            result, actual.shape[2:], mode="bilinear", align_corners=task == "depth"
        )
    expected = result.numpy()
    if chooses_boxes:  # rows that nearly tie may come in either order, so only their sorted scores must match
        count = min(actual.shape[1], expected.shape[1])
        actual, expected = (np.sort(rows[0, :, 4])[-count:] for rows in (actual, expected))
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1))
