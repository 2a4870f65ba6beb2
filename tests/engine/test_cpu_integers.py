"""Quantised graphs on the CPU: exact sums on every processor, integer kernels, and the ONNX file of a graph."""

from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

from convserve.engine import ops
from convserve.engine.cpu.backend import CpuBackend
from convserve.engine.cpu.onnx_export import export
from convserve.engine.cpu.onnx_file import to_onnx
from convserve.engine.cpu.saturation import int8_weights_saturate
from convserve.engine.pictures import Picture
from convserve.models.formats.readers import read_checkpoint
from tests.engine.cuda.networks import IMAGENET, Network, window
from tests.models.onnx.files import original_outputs
from tests.models.onnx.quantized_files import backend_kernels, kernels


def run(graph, x):
    return CpuBackend(graph, None, len(x)).run({"input0": x})["output0"]


def int8_layer(net, x, channels, size=1, largest=64, **geometry):
    """A convolution or, on a flat input, a linear layer."""
    shape = (channels, x.shape[1], size, size)[: len(x.shape)]
    scales = net.uniform(channels) / np.float32(largest * np.sqrt(np.prod(shape[1:]) / 3))
    weight = (net.random.integers(-largest, largest + 1, shape).astype(np.float32).T * scales).T
    bias = net.normal(channels, scale=0.3)
    if len(shape) == 2:
        return net(ops.Linear(weight, bias, scales), x)
    return net(ops.Conv(weight, bias, window(size, **geometry), weight_scales=scales), x)


def resnet(largest=64):
    """In the placement that onnxruntime fuses: every convolution's output is rounded."""
    net = Network()
    signed, positive = ops.Quantize(2**-5, 128), ops.Quantize(2**-6, 0)

    def unit(x, size):
        return net(positive, net(ops.RELU, int8_layer(net, x, 16, size, largest)))

    x = net(positive, net(ops.Pool("Max", window(3, 2)), unit(net(signed, net.input(3, 12, 12)), 3)))
    y = net(signed, int8_layer(net, unit(x, 3), 16, 1, largest))
    x = net(positive, net(ops.GLOBAL_AVERAGE, net(positive, net(ops.RELU, net.add(x, y)))))
    return net.graph(int8_layer(net, net(positive, net(ops.Reshape((1, 16)), x)), 5))


def trained_for_tensorrt():
    """Only the layers' inputs are rounded, symmetrically, and batch norms are still apart."""
    net = Network()

    def unit(x, size, **geometry):
        return net.norm(int8_layer(net, net(ops.Quantize(2**-5, 128), x), 16, size, **geometry))

    x = net(ops.Pool("Max", window(3, 2)), net(ops.RELU, unit(net.input(3, 12, 12), 3)))
    x = net(ops.Quantize(2**-5, 128), x)
    y = unit(net(ops.RELU6, unit(x, 3, stride=2)), 3)
    return net.graph(net(ops.RELU, net.add(y, unit(x, 1, stride=2))))


IMAGES = Network().normal(3, 3, 12, 12)


def written(graph, folder):
    (folder / "model.onnx").write_bytes(to_onnx(graph, {"author": "a test"}))
    return folder / "model.onnx"


def extreme_sums(kind, largest):
    """Our sums of the largest activations and weights of one sign, in units of the output's step, and NumPy's."""
    net = Network()
    integers = np.float32([[largest] * 64, [-largest] * 64, [largest, largest - 1] * 32, [1] * 64])
    x, scales = np.full((2, 64, 2, 2), 255, np.float32), np.ones(4, np.float32)
    sums = np.einsum("oc,nchw->nohw", integers.astype(int), x.astype(int))
    y = net(ops.Quantize(1.0, 0), net.input(64, 2, 2))
    if kind == "Linear":
        y = net(ops.Linear(integers, None, scales), net(ops.Transpose((0, 2, 3, 1)), y))
        return run(net.graph(y), x), sums.transpose(0, 2, 3, 1)
    if kind == "depthwise":
        x, weight = np.full((2, 64, 2, 2), 255, np.float32), np.full((64, 1, 2, 2), largest, np.float32)
        conv = ops.Conv(weight, None, window(2, padding=0), 64, np.ones(64, np.float32))
        sums = np.full((2, 64, 1, 1), 4 * 255 * largest)
    elif kind == "Conv to floats":
        conv = ops.Conv(integers.reshape(4, 16, 2, 2), None, window(2, padding=0), weight_scales=scales)
        return run(net.graph(net(conv, net.channels(y, 0, 16))), x), sums[..., :1, :1]
    else:
        conv = ops.Conv(integers[..., None, None], None, window(1), weight_scales=scales)
    return run(net.graph(net(ops.Quantize(2.0**15, 128), net(conv, y))), x) / 2**15, np.rint(sums / 2**15)


@pytest.mark.parametrize("largest", [64, 65, 127])
@pytest.mark.parametrize("kind", ["Conv", "Conv to floats", "depthwise", "Linear"])
def test_the_largest_products_do_not_saturate(kind, largest):
    np.testing.assert_array_equal(*extreme_sums(kind, largest))


def test_the_probe_agrees_with_what_onnxruntime_makes_of_a_file_with_large_weights(tmp_path):
    path = written(resnet(largest=127), tmp_path)
    (fused,) = onnxruntime.InferenceSession(path).run(None, {"input0": 3 * IMAGES})
    (exact,) = original_outputs(path, {"input0": 3 * IMAGES})
    assert int8_weights_saturate() == (np.abs(fused - exact).max() > 0.05)


@pytest.mark.parametrize("largest", [64, 127])
def test_weights_stay_int8_unless_they_would_saturate(largest):
    weights = [x for x in export(resnet(largest)).constants.values() if x.ndim == 4]
    assert {x.dtype.name for x in weights} == {
        "uint8" if largest > 64 and int8_weights_saturate() else "int8"
    }


@pytest.mark.parametrize("largest", [64, 127])
def test_a_resnet_runs_wholly_on_integer_kernels(tmp_path, largest):
    found = backend_kernels(resnet(largest), tmp_path)
    assert found - Counter(Transpose=2, Reshape=1) == Counter(
        QuantizeLinear=1, QLinearConv=3, NhwcMaxPool=1, QLinearAdd=1, QLinearGlobalAveragePool=1, QGemm=1
    )


def test_tensorrts_placement_runs_on_integer_kernels_with_the_same_answer(tmp_path):
    graph = trained_for_tensorrt()
    found = backend_kernels(graph, tmp_path)
    assert [found[kind] for kind in ("QLinearConv", "ConvInteger", "MatMulIntegerToFloat", "Conv")] == [
        2,
        1,
        1,
        0,
    ]
    (expected,) = original_outputs(written(graph, tmp_path), {"input0": IMAGES})
    errors = np.abs(run(graph, IMAGES) - expected)
    assert errors.max() < 2**-5  # where a rounding has gone the other way
    assert np.median(errors) < 1e-3


def test_a_trace_shows_the_integer_kernels_and_not_the_roundings_that_they_absorb():
    graph = resnet()
    backend = CpuBackend(graph, IMAGENET, 1)
    steps = backend.trace(Picture.of(Image.new("RGB", (12, 12), "red")))
    convolutions = [step for step in steps if step.layers[0].startswith("Conv")]
    assert [step.compute_type for step in convolutions] == ["int8"] * 3
    assert all(step.ms > 0 for step in convolutions)
    assert [step.ms for step in steps if step.layers[0].startswith("ReLU")] == [0] * 3


def test_a_dead_channels_bias_does_not_overflow_the_sums(tmp_path):
    net = Network()
    scales, bias = np.float32([1e-12, 1e-2]), np.float32([2, 0])
    conv = ops.Conv((np.full((2, 3, 1, 1), 50, "f").T * scales).T, bias, window(1), weight_scales=scales)
    rounding = ops.Quantize(2**-5, 128)
    graph = net.graph(net(rounding, net(conv, net(rounding, net.input(3, 12, 12)))))
    assert backend_kernels(graph, tmp_path)["QLinearConv"] == 1
    assert (run(graph, IMAGES)[:, 0] == 2).all()


def test_the_file_of_a_graph_is_standard_and_reads_back_as_the_same_graph(tmp_path):
    graph = resnet(largest=127)
    path = written(graph, tmp_path)
    onnx.checker.check_model(path, full_check=True)
    assert [(entry.key, entry.value) for entry in onnx.load(path).metadata_props] == [("author", "a test")]
    again = read_checkpoint(path).graph
    assert (list(again.values), list(again.outputs)) == (list(graph.values), list(graph.outputs))
    for ours, theirs in zip(
        (node.op for node in graph.nodes), (node.op for node in again.nodes), strict=True
    ):
        if isinstance(ours, ops.Conv | ops.Linear):
            np.testing.assert_array_equal(theirs.weight, ours.weight)
            np.testing.assert_array_equal(theirs.weight_scales, ours.weight_scales)
            np.testing.assert_allclose(theirs.bias, ours.bias, atol=2**-6 * ours.weight_scales.max())
        else:
            assert theirs == ours or theirs.operator == ours.operator


def test_onnxruntime_fuses_a_files_quantised_layers_and_leaves_its_float_ones_alone(tmp_path):
    graph = resnet()
    last = [node for node in graph.nodes if isinstance(node.op, ops.Conv)][-1]
    nodes = (replace(x, op=replace(x.op, weight_scales=None)) if x is last else x for x in graph.nodes)
    found = kernels(to_onnx(replace(graph, nodes=tuple(nodes))), tmp_path)
    assert (found["QLinearConv"], found["Conv"]) == (2, 1)


@pytest.mark.parametrize(
    "images", [IMAGES, np.abs(IMAGES), -np.abs(IMAGES), 0 * IMAGES], ids=["±", "+", "-", "0"]
)
def test_the_file_of_a_dynamic_rounding_takes_each_samples_own_range(tmp_path, images):
    net = Network()
    graph = net.graph(net(ops.DynamicQuantize(), net.input(3, 12, 12)))
    images = images * np.float32([1, 10, 0.1]).reshape(-1, 1, 1, 1)
    (actual,) = onnxruntime.InferenceSession(written(graph, tmp_path)).run(None, {"input0": images})
    np.testing.assert_allclose(actual, run(graph, images), rtol=1e-5)
