"""Classifiers whose heads are more than one linear layer, as MobileNetV3's is, and so have no cheap heat map."""

import json

import numpy as np
import onnx

from tests.models.onnx.files import model
from tests.service.scenes import LABELS


def save_deep_head(folder, name, op):
    """It tells red from blue, with the ONNX `op` between the head's two layers."""
    body = f"""
        cells = AveragePool<kernel_shape=[8,8], strides=[8,8]>(x)
        pooled = GlobalAveragePool(cells)
        mixed = Conv(pooled, same)
        hidden = {op}(mixed)
        scores = Conv(hidden, colours)
        y = Flatten(scores)
    """
    weights = {
        "same": np.eye(3)[..., None, None],
        "colours": np.reshape([2.0, -1, 0, -1, 0, 1], (2, 3, 1, 1)),
    }
    onnx.save(model(body, "float[N,3,32,16] x", **weights), folder / f"{name}.onnx")
    settings = {"mean": 0, "std": 1, "task": "classification", "labels": LABELS}
    (folder / f"{name}.convserve.json").write_text(json.dumps(settings))
    return folder / f"{name}.onnx"
