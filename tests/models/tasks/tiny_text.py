"""A tiny text detector and a tiny recogniser, whose right answers are plain to see, and pictures for them."""

import json

import numpy as np
import onnx
from PIL import Image, ImageDraw

from tests.models.onnx.files import model

COLOURS = {"r": "red", "g": "lime", "b": "blue", " ": "white", "-": "black"}
"""What the recogniser reads in a stripe of each colour. Black is the blank, and so is the grey of the padding."""
ALPHABET = "r\ng\nb"


def _save(network, path, settings):
    onnx.save(network, path)
    if settings is not None:
        path.with_suffix(".convserve.json").write_text(json.dumps(settings))
    return path


def text_detector(folder, settings=(), name="lines", ending="y = Sigmoid(logits)"):
    """Bright pixels are text: white has a probability of nearly 1, and mid-grey of 0.5. None is no settings file."""
    network = model(
        f"logits = Conv(x, weight) {ending}", "float[N,3,H,W] x", weight=np.full((1, 3, 1, 1), 2.0)
    )
    return _save(
        network, folder / f"{name}.onnx", None if settings is None else {"layout": "db", **dict(settings)}
    )


def recognizer(
    folder, settings=(), name="reader", alphabet=ALPHABET, sides="H,W", ending="y = Softmax<axis=2>(logits)"
):
    """Each step is 8 columns of 48 lines, and its class is their colour. None is no settings file, or no metadata."""
    body = f"""cells = AveragePool<kernel_shape=[48,8], strides=[48,8]>(x) scores = Conv(cells, weight, bias)
        flat = Reshape(scores, shape) logits = Transpose<perm=[0,2,1]>(flat) {ending}"""
    bgr = np.array([[0, 0, 0], [-1, -1, 1], [-1, 1, -1], [1, -1, -1], [1, 1, 1]])
    weights = {"weight": 4.0 * bgr[..., None, None], "bias": [8.0, 0, 0, 0, 0], "shape": [0, 5, -1]}
    network = model(body, f"float[N,3,{sides}] x", **weights)
    onnx.helper.set_model_props(network, {} if alphabet is None else {"character": alphabet})
    return _save(
        network, folder / f"{name}.onnx", None if settings is None else {"task": "text", **dict(settings)}
    )


def stripes(steps, height=48):
    """A line with a stripe for each of these keys of `COLOURS`, which is one step wide."""
    image = Image.new("RGB", (len(steps), 1))
    for index, step in enumerate(steps):
        image.paste(COLOURS[step], (index, 0, index + 1, 1))
    return image.resize((len(steps) * height // 6, height), Image.Resampling.NEAREST)


def marks(size, *boxes, grey=255):
    """A black page with bright boxes. Each includes its right and bottom edges."""
    image = Image.new("RGB", size)
    for box in boxes:
        ImageDraw.Draw(image).rectangle(box, (grey,) * 3)
    return image
