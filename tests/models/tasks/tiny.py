"""Tiny exported models whose right answers are plain to see, and photos for them."""

import io
import json

import numpy as np
import onnx
from PIL import ExifTags, Image

from tests.models.onnx.files import model

SIDE = 32
NAMES = {0: "red", 1: "green", 2: "blue"}
ULTRALYTICS = {"task": "detect", "names": NAMES, "imgsz": [SIDE, SIDE], "stride": 32}


def save(folder, body, settings=None, metadata=None, outputs="y", name="model", **constants):
    network = model(body, f"float[1,3,{SIDE},{SIDE}] x", outputs, **constants)
    onnx.helper.set_model_props(network, {key: str(value) for key, value in (metadata or {}).items()})
    onnx.save(network, folder / f"{name}.onnx")
    if settings is not None:
        (folder / f"{name}.convserve.json").write_text(json.dumps(settings))
    return folder / f"{name}.onnx"


def planted(folder, settings=None, metadata=None, after="", constants=None, **outputs):
    """A model whose outputs, or the inputs of the operators `after` which make `y`, are the same for every photo."""
    body = "g = GlobalAveragePool(x) m = ReduceMean<axes=[1], keepdims=0>(g) none = Mul(m, zero)"
    body += "".join(f" {name} = Add(none, {name}_values)" for name in outputs)
    values = {f"{name}_values": np.array([array], np.float32) for name, array in outputs.items()}
    names = "y" if after else " ".join(outputs)
    return save(folder, f"{body} {after}", settings, metadata, names, zero=0.0, **values, **constants or {})


def colour_finder(folder, **options):
    """A detector in YOLOv8's layout. Each cell of 8×8 pixels is a box, whose score is its share of a pure colour."""
    rows, columns = np.divmod(np.arange(16), 4)
    boxes = np.stack([8 * columns + 4, 8 * rows + 4, [8] * 16, [8] * 16])[None].astype(np.float32)
    weight = np.concatenate([np.zeros((4, 3)), 2 * np.eye(3) - 1])[..., None, None]
    body = """pure = Conv(x, weight) on = Relu(pure) cells = AveragePool<kernel_shape=[8,8], strides=[8,8]>(on)
        flat = Reshape(cells, shape) y = Add(flat, boxes)"""
    constants = {"weight": weight, "shape": [1, 7, 16], "boxes": np.pad(boxes, [(0, 0), (0, 3), (0, 0)])}
    return save(folder, body, **{"metadata": ULTRALYTICS} | options, **constants)


def painted(size, **boxes):
    """A black photo with a box of each named colour."""
    image = Image.new("RGB", size)
    for colour, box in boxes.items():
        image.paste({"green": "lime"}.get(colour, colour), box)
    return image


def turned(image, format="PNG"):
    """A file that is stored on its side, and whose EXIF makes it this image."""
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(file, format, exif=exif.tobytes())
    return file.getvalue()
