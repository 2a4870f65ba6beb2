"""Tiny models for each task, whose answers can be told from the photo: they find what is red and what is blue."""

import json

import numpy as np
import onnx
from PIL import ExifTags, Image

from tests.models.onnx.files import model
from tests.service.servers import encode

LABELS = ["<img src=x onerror=alert(1)>", "blue\nthing"]
RED, BLUE = (0, 32, 32, 64), (32, 96, 64, 128)
"""The squares in the upright photo of 64×128."""
_REDNESS_AND_BLUENESS = np.reshape([[1.0, -1, -1], [-1, -1, 1]], (2, 3, 1, 1))


def turned_photo(format="JPEG"):
    """It is stored on its side. The blue is dim, and so scores lower than the red."""
    upright, exif = Image.new("RGB", (64, 128), (128, 128, 128)), Image.Exif()
    upright.paste((255, 0, 0), RED)
    upright.paste((0, 0, 128), BLUE)
    exif[ExifTags.Base.Orientation] = 6
    stored = upright.transpose(Image.Transpose.ROTATE_90)
    return encode(stored, format, exif=exif.tobytes(), quality=100, subsampling=0)


def _save(folder, name, body, settings, shape="32,16", **constants):
    onnx.save(
        model(body, f"float[N,3,{shape}] x", colours=_REDNESS_AND_BLUENESS, **constants),
        folder / f"{name}.onnx",
    )
    (folder / f"{name}.convserve.json").write_text(json.dumps({"mean": 0, "std": 1, **settings}))
    return folder / f"{name}.onnx"


def save_detector(folder):
    """A box for each cell of 8×8, scored by the cell's colour."""
    body = """
        cells = AveragePool<kernel_shape=[8,8], strides=[8,8]>(x)
        both = Conv(cells, six)
        flat = Reshape(both, rows)
        y = Add(flat, boxes)
    """
    six = np.concatenate([np.zeros((4, 3, 1, 1)), 0.9 * _REDNESS_AND_BLUENESS])
    boxes = np.transpose([(x + 4.0, y + 4, 8, 8, 0, 0) for y in range(0, 32, 8) for x in (0, 8)])
    return _save(
        folder, "boxes", body, {"layout": "yolov8", "labels": LABELS}, six=six, rows=[0, 6, 8], boxes=boxes
    )


def save_segmenter(folder, **settings):
    """Class 1 is red, 2 is blue, and 0 is the rest."""
    three = np.concatenate([np.zeros((1, 3, 1, 1)), _REDNESS_AND_BLUENESS])
    settings |= {
        "size": [128, 64],
        "interpolation": "nearest",
        "task": "segmentation",
        "labels": ["rest", *LABELS],
    }
    return _save(folder, "mask", "y = Conv(x, three, bias)", settings, "H,W", three=three, bias=[0.2, 0, 0])


def save_vector(folder, task):
    """The photo's mean redness and blueness."""
    body = "a = Conv(x, colours) b = GlobalAveragePool(a) y = Flatten(b)"
    settings = {"task": task, "crop": "squash"} | ({"labels": LABELS} if task == "regression" else {})
    return _save(folder, task, body, settings)
