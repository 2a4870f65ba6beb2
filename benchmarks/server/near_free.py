"""Models that take and give what ResNet-18 or a YOLO does, with next to no work in between."""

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
# The convolution's steps give 80 × 105 cells, as many as a YOLO's three grids have.
DETECTOR = """
    <ir_version: 8, opset_import: ["" : 17]>
    near_free (float[N, 3, 640, 640] input) => (float[N, 84, 8400] output) {
        sampled = Conv <strides = [8, 6], dilations = [1, 12]> (input, filters)
        cells = Reshape(sampled, shape)
        output = Add(cells, scene)
    }
"""
OBJECTS, ANCHORS_EACH = 20, 10
"""The detector's scene: this many objects, each seen by several anchors, of which suppression leaves one."""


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


def save_near_free_detector(folder: Path) -> Path:
    """Its output is one scene, to which the frame adds too little to change the boxes."""
    model, random = onnx.parser.parse_model(DETECTOR), np.random.default_rng(0)
    scene = random.uniform(0, 0.01, (84, 8400))
    scene[:4] = random.uniform(20, 620, (4, 8400))
    for rank, anchors in enumerate(random.permutation(8400)[: OBJECTS * ANCHORS_EACH].reshape(OBJECTS, -1)):
        box = random.uniform([80, 200, 60, 60], [560, 440, 120, 120])
        scene[:4, anchors] = box[:, None] + random.uniform(-1, 1, (4, ANCHORS_EACH))
        scene[4 + rank, anchors] = 0.95 - 0.02 * rank - 0.02 * np.arange(ANCHORS_EACH)
    weights = {
        "filters": random.normal(0, 1e-4, (84, 3, 1, 2)).astype(np.float32),
        "shape": np.array([0, 84, 8400]),
    }
    for name, array in {**weights, "scene": scene.astype(np.float32)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, folder / "near-free-detector.onnx")
    (folder / "near-free-detector.convserve.json").write_text(json.dumps({"layout": "yolov8"}))
    return folder / "near-free-detector.onnx"
