"""Quantised files from other tools load, and answer as onnxruntime does."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantFormat, QuantType

import convserve
from convserve.engine import ops
from convserve.engine.cpu.backend import CpuBackend
from convserve.engine.errors import ModelError
from convserve.models.formats.readers import read_checkpoint
from tests.models.accuracy import loaded
from tests.models.onnx.files import assert_cut, model, normal, original_outputs, save
from tests.models.onnx.quantized_files import (
    backend_kernels,
    operators,
    quantize_dynamic,
    quantize_static,
    weight,
)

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


def steps_apart(actual, expected):
    """Each element's error, in steps of 1/255 of the output's range."""
    assert actual.shape == expected.shape
    return np.abs(actual - expected) / (max(expected.max(), 0) - min(expected.min(), 0)) * 255


def assert_answers_as_onnxruntime(path, images=IMAGES):
    """Ours runs as one batch, and onnxruntime's a sample at a time.

    A sum that falls within float32's error of a tie may round either way, and later layers carry that on. So a few
    elements may be a step or two apart. All the others must agree closely.
    """
    graph = read_checkpoint(path).graph
    ours = CpuBackend(graph, None, len(images)).run({"x": images})
    for actual, expected in zip(ours.values(), original_outputs(path, {"x": images}), strict=True):
        steps = steps_apart(actual, expected)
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
    # TensorRT's placement leaves the depthwise convolution's output in float, and that has no integer kernel.
    found = backend_kernels(graph, tmp_path)
    assert found["Conv"] + found["FusedConv"] + found["Gemm"] == ((form, network) == ("TensorRT", others))


@pytest.mark.parametrize("opset", [10, 11, 19, 21])
@pytest.mark.parametrize("form", ["QDQ, int8", "QLinear, int8"])
def test_quantised_files_of_old_and_new_opsets_load(tmp_path, form, opset):
    path = quantize_static(resnet(tmp_path, max(opset, 11)), IMAGES, **FORMS[form])
    network = onnx.load(path)
    next(each for each in network.opset_import if not each.domain).version = opset
    onnx.save(network, path)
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


def test_the_same_photo_gets_the_same_answer_beside_any_other(tmp_path):
    graph = read_checkpoint(quantize_dynamic(resnet(tmp_path))).graph
    backend = CpuBackend(graph, None, 2)
    alone, beside = (
        backend.run({"x": x})["y"][0] for x in (IMAGES[:1], np.stack([IMAGES[0], 50 * IMAGES[1]]))
    )
    np.testing.assert_array_equal(beside, alone)


@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator])
def test_a_quantised_softmax_is_within_a_step_of_onnxruntimes(tmp_path, form):
    path = save(tmp_path, "y = Softmax <axis = 1> (x)", "float[N,4,12,12] x", opset=13)
    quantize_static(path, IMAGES, quant_format=form, **UINT8)
    actual = CpuBackend(read_checkpoint(path).graph, None, 4).run({"x": IMAGES})["y"]
    np.testing.assert_allclose(actual, original_outputs(path, {"x": IMAGES})[0], atol=1.01 / 255)


INTEGERS = np.random.default_rng(0).integers(-64, 65, (6, 4, 3, 3)).astype(np.int8)
CONSTANTS = {
    "w": INTEGERS,
    "matrix": INTEGERS.reshape(18, 12).T.copy(),
    "turned": INTEGERS.reshape(18, 12),
    "floats": weight(6, 4, 3, 3),
    "scales": np.linspace(0.002, 0.004, 6),
    "blocks": np.linspace(0.002, 0.004, 3 * 18).reshape(3, 18),
    "zeros": np.zeros(6, np.int8),
    "fine": 0.003,
    "step": 0.03,
    "coarse": 0.05,
    "zero": np.int8(0),
    "middle": np.uint8(120),
    "top": np.uint8(200),
    "gain": np.linspace(-1, 1.5, 6),
    "bias": normal(6),
    "offsets": normal(18),
    "variance": np.linspace(0.5, 2, 6),
}
ROUNDED = "q = QuantizeLinear(x, step, middle)"
# Each has its quantised layers' flags.
HANDWRITTEN = {
    "weights only": ("v = DequantizeLinear <axis = 0> (w, scales) y = Conv(x, v)", [True]),
    "weights only, transposed": (
        "v = DequantizeLinear(turned, fine) t = Transpose(v) y = MatMul(x, t)",
        [True],
    ),
    "weights only, in blocks": (
        "v = DequantizeLinear <axis = 0, block_size = 4> (matrix, blocks) y = MatMul(x, v)",
        [False],
    ),
    "weights only, by Cast and Mul": ("c = Cast <to = 1> (w) v = Mul(c, fine) y = Conv(x, v)", [False]),
    "quantisation-aware training": (
        """q = QuantizeLinear(x, step, zero)  c = Cast <to = 3> (q)  d = DequantizeLinear(c, step, zero)
        i = QuantizeLinear <axis = 0> (floats, scales, zeros)  v = DequantizeLinear <axis = 0> (i, scales, zeros)
        e = Conv(d, v)  n = BatchNormalization(e, gain, bias, bias, variance)  r = Relu(n)
        p = MaxPool <kernel_shape = [2, 2]> (r)  o = QuantizeLinear(p, coarse, zero)
        y = DequantizeLinear(o, coarse, zero)""",
        [True],
    ),
    "a float layer between roundings": (
        f"""{ROUNDED}  d = DequantizeLinear(q, step, middle)  c = Conv(d, floats)
        o = QuantizeLinear(c, step, middle)  y = DequantizeLinear(o, step, middle)""",
        [False],
    ),
    "a dilated average between roundings": (
        f"""{ROUNDED}  d = DequantizeLinear(q, step, middle)
        a = AveragePool <kernel_shape = [3, 3], dilations = [2, 2]> (d)
        o = QuantizeLinear(a, step, middle)  y = DequantizeLinear(o, step, middle)""",
        [],
    ),
    "two roundings in a row": (
        f"""{ROUNDED}  d = DequantizeLinear(q, step, middle)
        o = QuantizeLinear(d, fine, top)  y = DequantizeLinear(o, fine, top)""",
        [],
    ),
    "dequantised at another scale": (f"{ROUNDED} y = DequantizeLinear(q, coarse, top)", []),
    "clipped and joined as integers": (
        f"{ROUNDED} c = Clip(q, middle, top) j = Concat <axis = 1> (c, q) y = DequantizeLinear(j, step, middle)",
        [],
    ),
    "integer layer with fixed scales": (
        f"""{ROUNDED}  i = ConvInteger(q, w, middle)  c = Cast <to = 1> (i)
        s = Mul(step, fine)  y = Mul(c, s)""",
        [True],
    ),
    "integer layer with its scales multiplied": (
        f"{ROUNDED} i = MatMulInteger(q, matrix, middle) c = Cast <to = 1> (i) y = Mul(c, fine)",
        [True],
    ),
    "dynamic rounding alone": ("q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)", []),
    "DynamicQuantizeMatMul": (
        "y = com.microsoft.DynamicQuantizeMatMul(x, matrix, fine, zero, offsets)",
        [True],
    ),
    "MatMulIntegerToFloat": (
        """q, s, z = DynamicQuantizeLinear(x)
        y = com.microsoft.MatMulIntegerToFloat(q, matrix, s, fine, z, zero, offsets)""",
        [True],
    ),
}


def handwritten(folder, body, inputs="float[N,4,12,12] x", **constants):
    network = model(body, inputs, opset=21, **CONSTANTS | constants)
    network.ir_version = 10
    network.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    onnx.save(network, folder / "model.onnx")
    return folder / "model.onnx"


@pytest.mark.parametrize("name", HANDWRITTEN)
def test_the_forms_that_other_tools_write_answer_as_onnxruntime_does(tmp_path, name):
    body, layers = HANDWRITTEN[name]
    assert quantized_layers(assert_answers_as_onnxruntime(handwritten(tmp_path, body))) == layers


@pytest.mark.parametrize("zero_points", ["", "packed_zeros", "float_zeros"])
def test_weights_in_four_bits_answer_as_onnxruntime_does(tmp_path, zero_points):
    random = np.random.default_rng(0)
    constants = {
        "rows": [0, -1, 36],
        "packed": random.integers(0, 256, (5, 3, 8), np.uint8),
        "block_scales": random.uniform(0.01, 0.02, (5, 3)),
        "packed_zeros": random.integers(0, 256, (5, 2), np.uint8),
        "float_zeros": random.uniform(6, 9, (5, 3)),
    }
    layer = "com.microsoft.MatMulNBits <K = 36, N = 5, bits = 4, block_size = 16>"
    body = f"r = Reshape(x, rows) y = {layer} (r, packed, block_scales, {zero_points})".replace(", )", ")")
    assert_answers_as_onnxruntime(handwritten(tmp_path, body, **constants))


@pytest.mark.parametrize("form", ["QDQ, uint8", "QLinear, uint8"])
def test_a_class_token_that_is_repeated_for_the_batch_may_be_quantised(tmp_path, form):
    body = """r = Reshape(x, rows)  n = Shape <end = 1> (x)  s = Concat <axis = 0> (n, ones)  t = Expand(token, s)
        a = Add(r, r)  j = Concat <axis = 1> (t, a)  y = MatMul(j, w)"""
    constants = {"rows": [0, 48, 12], "ones": [1, 1], "token": normal(1, 1, 12), "w": weight(12, 5)}
    path = save(tmp_path, body, "float[N,4,12,12] x", **constants)
    assert_answers_as_onnxruntime(quantize_static(path, IMAGES, **FORMS[form]))


@pytest.mark.parametrize("form", ["QDQ, uint8", "QLinear, uint8"])
def test_a_detector_that_chooses_among_scores_rounded_with_its_boxes_is_refused(tmp_path, form):
    body = """c = Conv(x, w)  r = Reshape(c, rows)  s = Sigmoid(r)  b = Mul(r, r)  head = Concat <axis = 1> (b, s)
        t = Transpose <perm = [0, 2, 1]> (head)  y, anchors = TopK <axis = 1> (t, count)"""
    path = save(tmp_path, body, "float[N,4,12,12] x", w=weight(4, 4, 1, 1), rows=[0, 4, -1], count=[10])
    with pytest.raises(ModelError, match="boxes and scores are quantised at one scale"):
        read_checkpoint(quantize_static(path, IMAGES, **FORMS[form]))


@pytest.mark.matrix
@pytest.mark.parametrize("device", ["cuda", "cuda in fp32"])
@pytest.mark.parametrize("network", [resnet, others])
@pytest.mark.parametrize("form", ["QDQ, uint8 weights", "TensorRT", "QLinear, int8", "dynamic"])
def test_the_kernels_are_within_two_steps_of_onnxruntime(tmp_path, gpu, form, network, device):
    path = network(tmp_path)
    path = (
        quantize_dynamic(path, reduce_range=True)
        if form == "dynamic"
        else quantize_static(path, IMAGES, **FORMS[form])
    )
    with loaded(path, device, max_batch_size=len(IMAGES)) as on_gpu:
        ours = on_gpu.run({"x": IMAGES})
    for actual, expected in zip(ours.values(), original_outputs(path, {"x": IMAGES}), strict=True):
        assert steps_apart(actual, expected).max() < 2.5


def test_an_input_of_bytes_may_be_dequantised(tmp_path):
    body = "d = DequantizeLinear(x, step, middle) v = DequantizeLinear(w, fine) y = Conv(d, v)"
    path = handwritten(tmp_path, body, "uint8[N,4,12,12] x")
    assert_answers_as_onnxruntime(path, np.random.default_rng(0).integers(0, 256, IMAGES.shape, np.uint8))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("q = QuantizeLinear(x, step, wide) y = DequantizeLinear(q, step, wide)", "activations to int16"),
        ("q = QuantizeLinear(x, four) y = DequantizeLinear(q, four)", "a scale for each channel"),
        ("q = QuantizeLinear(x, nothing) y = DequantizeLinear(q, nothing)", "its scale is 0.0"),
        ("y = QuantizeLinear(x, step)", "output y holds integers"),
        (
            f"{ROUNDED} a = Add(q, q) y = DequantizeLinear(a, step)",
            "Add, because .* holds quantised integers",
        ),
        ("q, s, z = DynamicQuantizeLinear(x) y = Mul(x, s)", "DynamicQuantizeLinear, because its outputs"),
    ],
)
def test_what_is_not_supported_is_left_to_the_host(tmp_path, body, cause):
    path = handwritten(tmp_path, body, wide=np.int16(0), four=[0.1, 0.2, 0.3, 0.4], nothing=0.0)
    if body.startswith("y = Q"):
        network = onnx.load(path)
        network.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8
        onnx.save(network, path)
    assert_cut(path, cause)


def test_gradients_pass_straight_through_a_rounding_except_where_it_clips(tmp_path):
    path = handwritten(tmp_path, f"{ROUNDED} y = DequantizeLinear(q, step, middle)")
    seed = normal(*IMAGES.shape[::-1]).T
    actual = convserve.load(path, "cpu").gradients({"x": IMAGES}, {"y": seed}, ["x"])["x"]
    levels = np.rint(IMAGES / np.float32(0.03)) + 120
    inside = (levels >= 0) & (levels <= 255)
    assert not inside.all()
    np.testing.assert_array_equal(actual, seed * inside)
