"""A model that takes what ResNet-18 takes and gives what it gives, with next to no work in between."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

GRAPH = """
    <ir_version: 8, opset_import: ["" : 17]>
    near_free (float[N, 3, 224, 224] input) => (float[N, 1000] logits) {
        sampled = Conv <strides = [8, 8]> (input, filters)
        pooled = GlobalAveragePool(sampled)
        features = Flatten(pooled)
        logits = Gemm <transB = 1> (features, classifier)
    }
"""


def save_near_free(folder: Path) -> Path:
    model, random = onnx.parser.parse_model(GRAPH), np.random.default_rng(0)
    for name, shape in {"filters": (8, 3, 1, 1), "classifier": (1000, 8)}.items():
        weights = random.normal(size=shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(model, folder / "near-free.onnx")
    sidecar = {
        "resize": 235,
        "interpolation": "bicubic",
        "mean": [0.485, 0.456, 0.406],
        "std": [0.229, 0.224, 0.225],
        "labels": [f"class {index}" for index in range(1000)],
    }
    (folder / "near-free.convserve.json").write_text(json.dumps(sidecar))
    return folder / "near-free.onnx"
