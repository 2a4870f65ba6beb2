"""Tiny models and pictures, made without convserve."""

import json

import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL import Image
from safetensors.numpy import save_file

LABELS = ["hen", "wren", "owl", "jay", "tit", "rook"]
YOLO_HEAD = [[[16, 17, 48], [16, 16, 48], [20, 20, 8], [20, 20, 8], [0.9, 0.8, 0], [0, 0, 0.4]]]
"""Centre x and y, width, height, and two classes' scores, for three anchors. The first two boxes overlap."""


def noise(width=47, height=30, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def save_onnx(path, operators, shape, outputs, settings=None):
    """A chain of operators without weights from `x` to `y`, with its settings file if it has settings."""
    names = ["x", *operators[:-1], "y"]
    nodes = [helper.make_node(op, [names[i]], [names[i + 1]], op) for i, op in enumerate(operators)]
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", *shape])
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["batch", outputs])
    _save(helper.make_graph(nodes, "tiny", [x], [y]), path, settings)
    return path


def save_constant(path, output, settings):
    """A model with its settings file, which gives the same `output` for every 64×64 image."""
    output = np.asarray(output, np.float32)
    nodes = [
        helper.make_node("ReduceMean", ["x"], ["mean"], axes=[1, 2, 3]),
        helper.make_node("Reshape", ["mean", "shape"], ["scalar"]),
        helper.make_node("Mul", ["scalar", "zero"], ["nothing"]),
        helper.make_node("Add", ["nothing", "output"], ["y"]),
    ]
    constants = {"shape": np.array([-1] + [1] * (output.ndim - 1)), "zero": np.float32(0), "output": output}
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", 3, 64, 64])
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["batch", *output.shape[1:]])
    weights = [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()]
    _save(helper.make_graph(nodes, "constant", [x], [y], weights), path, settings)
    return path


def _save(graph, path, settings):
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    if settings is not None:
        path.with_suffix(".convserve.json").write_text(json.dumps(settings))


def save_resnet(folder):
    """A narrow ResNet as timm saves it, with 8 features and the classes in LABELS."""
    random = np.random.default_rng(0)
    weights = {"fc.weight": random.normal(0, 0.3, (len(LABELS), 8)), "fc.bias": np.zeros(len(LABELS))}

    def conv_bn(conv, bn, inputs, side):
        weights[f"{conv}.weight"] = random.normal(0, (inputs * side * side) ** -0.5, (8, inputs, side, side))
        for name, value in {"weight": 1, "bias": 0.1, "running_mean": 0, "running_var": 1}.items():
            weights[f"{bn}.{name}"] = np.full(8, value)

    conv_bn("conv1", "bn1", 3, 7)
    for stage in range(1, 5):
        for index in (1, 2):
            conv_bn(f"layer{stage}.0.conv{index}", f"layer{stage}.0.bn{index}", 8, 3)
        if stage > 1:
            conv_bn(f"layer{stage}.0.downsample.0", f"layer{stage}.0.downsample.1", 8, 1)
    folder.mkdir()
    save_file(
        {name: array.astype(np.float32) for name, array in weights.items()}, folder / "model.safetensors"
    )
    config = {
        "architecture": "resnet18",
        "num_classes": len(LABELS),
        "label_names": LABELS,
        "model_args": {"layers": [1, 1, 1, 1]},
        "pretrained_cfg": {"input_size": [3, 64, 64]},
    }
    (folder / "config.json").write_text(json.dumps(config))
