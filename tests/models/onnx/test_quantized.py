"""Quantised files from other tools load, and answer as onnxruntime does."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantFormat, QuantType

from convserve.engine import ops
from convserve.engine.cpu.backend import CpuBackend
from convserve.models.formats.readers import read_checkpoint
from tests.models.onnx.files import normal, original_outputs, save
from tests.models.onnx.quantized_files import operators, quantize_dynamic, quantize_static, weight

IMAGES = normal(4, 4, 12, 12) * np.float32([1, 0.3, 2, 0.7]).reshape(-1, 1, 1, 1)

RESNET = """
    a = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)  b = Relu(a)
    c = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (b)
    d = Conv <pads = [1, 1, 1, 1]> (c, w2, b2)  e = Relu(d)
    f = Conv (e, w3)  g = Add(f, c)  features = Relu(g)
    h = GlobalAveragePool(features)  i = Flatten(h)  y = Gemm <transB = 1> (i, w4, b4)
"""
RESNET_WEIGHTS = {
    "w1": weight(8, 4, 3, 3),
    "b1": normal(8),
    "w2": weight(16, 8, 3, 3),
    "b2": normal(16),
    "w3": weight(8, 16, 1, 1),
    "w4": weight(5, 8),
    "b4": normal(5),
}

# Every other operator that onnxruntime's quantiser has an integer form for.
OTHERS = """
    a = Conv (x, w1, b1)  b = Sigmoid(a)  c = Mul(a, b)
    d, e = Split <axis = 1> (c)  f = LeakyRelu <alpha = 0.1> (d)  g = Concat <axis = 1> (f, e)
    h = Pad(g, pads)  i = Conv <group = 8> (h, w2)  j = Clip(i, low, high)
    k = AveragePool <kernel_shape = [3, 3], strides = [2, 2]> (j)  l = Resize(k, , twice)
    m = Add(l, offsets)  n = Reshape(m, rows)  o = Transpose <perm = [0, 2, 1]> (n)
    p = MatMul(o, w3)  y = MatMul(n, p)
"""
OTHER_WEIGHTS = {
    "w1": weight(8, 4, 3, 3),
    "b1": normal(8),
    "pads": [0, 0, 1, 1, 0, 0, 1, 1],
    "w2": weight(8, 1, 3, 3),
    "low": 0.0,
    "high": 6.0,
    "twice": [1.0, 1, 2, 2],
    "offsets": normal(8, 1, 1) / 4,
    "rows": [0, 8, -1],
    "w3": weight(8, 6) / 20,
}

UINT8 = {"activation_type": QuantType.QUInt8}
TENSORRT = {
    "per_channel": True,
    "op_types_to_quantize": ["Conv", "Gemm", "MatMul"],
    "extra_options": {
        "ActivationSymmetric": True,
        "AddQDQPairToWeight": True,
        "DedicatedQDQPair": True,
        "OpTypesToExcludeOutputQuantization": ["Conv", "Gemm", "MatMul"],
        "QuantizeBias": False,
    },
}
# onnxruntime itself is the reference, so its integer kernels must not saturate: they don't with `reduce_range`.
OPERATORS = {"quant_format": QuantFormat.QOperator, "reduce_range": True}
FORMS = {
    "QDQ, uint8": {**UINT8, "per_channel": True},
    "QDQ, int8": {},
    "QDQ, uint8 weights": {**UINT8, "weight_type": QuantType.QUInt8},
    "QDQ, com.microsoft": {"extra_options": {"UseQDQContribOps": True}},
    "TensorRT": TENSORRT,
    "QLinear, uint8": {**OPERATORS, **UINT8, "per_channel": True},
    "QLinear, int8": OPERATORS,
    "QLinear, uint8 weights": {**OPERATORS, **UINT8, "weight_type": QuantType.QUInt8},
}


def resnet(folder, opset=13):
    return save(folder, RESNET, "float[N,4,12,12] x", "y features", opset, **RESNET_WEIGHTS)


def others(folder, opset=13):
    return save(folder, OTHERS, "float[N,4,12,12] x", "y p", opset, **OTHER_WEIGHTS)


def assert_answers_as_onnxruntime(path, images=IMAGES):
    """Ours runs as one batch, and onnxruntime's a sample at a time.

    A sum that falls within float32's error of a tie may round either way, and later layers carry that on. So a few
    elements may be a step or two apart, where a step is 1/255 of the range. All the others must agree closely.
    """
    graph = read_checkpoint(path).graph
    ours = CpuBackend(graph, None, len(images)).run({"x": images})
    for actual, expected in zip(ours.values(), original_outputs(path, {"x": images}), strict=True):
        assert actual.shape == expected.shape
        steps = np.abs(actual - expected) / (max(expected.max(), 0) - min(expected.min(), 0)) * 255
        assert steps.max() < 2.5
        assert np.mean(steps > 0.05) < 0.02
    return graph


def quantized_layers(graph):
    layers = (node.op for node in graph.nodes if isinstance(node.op, ops.Conv | ops.Linear))
    return [layer.weight_scales is not None for layer in layers]


@pytest.mark.parametrize("network", [resnet, others])
@pytest.mark.parametrize("form", FORMS)
def test_a_file_from_onnxruntimes_quantiser_answers_as_onnxruntime_does(tmp_path, network, form):
    graph = assert_answers_as_onnxruntime(quantize_static(network(tmp_path), IMAGES, **FORMS[form]))
    assert all(quantized_layers(graph)) or "uint8 weights" in form


@pytest.mark.parametrize("opset", [10, 11, 19, 21])
@pytest.mark.parametrize("form", ["QDQ, int8", "QLinear, int8"])
def test_quantised_files_of_old_and_new_opsets_load(tmp_path, form, opset):
    path = quantize_static(resnet(tmp_path, max(opset, 11)), IMAGES, **FORMS[form])
    model = onnx.load(path)
    next(each for each in model.opset_import if not each.domain).version = opset
    onnx.save(model, path)
    assert all(quantized_layers(assert_answers_as_onnxruntime(path)))


@pytest.mark.parametrize("network", [resnet, others])
@pytest.mark.parametrize(
    "options",
    [
        {"per_channel": True, "reduce_range": True},
        {"weight_type": QuantType.QUInt8},
        {"weight_type": QuantType.QUInt8, "extra_options": {"MatMulConstBOnly": False}},
    ],
    ids=["int8", "uint8", "every product"],
)
def test_dynamic_quantisation_takes_each_samples_own_range(tmp_path, network, options):
    path = quantize_dynamic(network(tmp_path), **options)
    assert {"ConvInteger", "MatMulInteger", "DynamicQuantizeLinear"} <= set(operators(path))
    assert_answers_as_onnxruntime(path)
