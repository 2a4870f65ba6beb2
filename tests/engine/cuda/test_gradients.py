"""The backward pass's own kernels, and every rule's graph, against the float64 reference."""

from collections import Counter
from contextlib import closing

import numpy as np
import pytest

from convserve.engine import ops
from convserve.engine.cuda.passes import fuse
from convserve.engine.devices import Options, open_backend
from convserve.engine.gradients.backward import differentiate
from convserve.engine.gradients.ops import ActivationGradient, FilterGradient, LayerNormGradient
from tests.engine.cuda.harness import assert_close, check_candidates, random_inputs
from tests.engine.cuda.networks import Network, window
from tests.engine.cuda.reference import evaluate
from tests.engine.gradient_cases import CASES, ODD, forward_and_backward


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.matrix)


def run(device, graph, inputs, times=1):
    with closing(open_backend(graph, None, Options(f"cuda:{device}", 2, False, False, "on demand"))) as gpu:
        return [gpu.run(inputs) for _ in range(times)]


@pytest.mark.parametrize(
    ("channels", "multiplier", "geometry"),
    [
        (21, 3, ODD),
        slow(2, 1, {"size": 3}),
        slow(32, 1, {"size": 3, "stride": 2}),
        slow(33, 1, {"size": 5, "stride": 2, "padding": (1, 1, 2, 2)}),
        slow(296, 1, {"size": 7}),
        slow(8, 2, {"size": 1, "stride": 3}),
        slow(9, 11, {"size": 2, "padding": 3}),
    ],
    ids=str,
)
def test_depthwise_gradients_of_any_stride_padding_dilation_and_multiplier(
    device, channels, multiplier, geometry
):
    net = Network()
    x = net.input(channels, 17, 12)
    graph = net.graph(net.conv(x, channels * multiplier, groups=channels, **geometry))
    launches = check_candidates(device, differentiate(graph, {"x": x, "filter": graph.nodes[0]}))
    assert {"depthwise_input_gradient", "depthwise_filter_gradient"} <= {x.kernel.name for x in launches}


@pytest.mark.matrix
def test_a_filter_gradient_is_summed_in_fp32_and_the_same_every_time(device):
    net = Network()
    conv = ops.Conv(net.normal(8, 1, 3, 3), None, window(3), 8)
    graph = net.graph(net(FilterGradient(conv), net.input(8, 40, 40), net.input(8, 40, 40)))
    inputs = {name: 64 * np.abs(x) for name, x in random_inputs(graph, 2).items()}  # sums far beyond fp16
    first, second = (outputs["output0"] for outputs in run(device, graph, inputs, times=2))
    np.testing.assert_allclose(first, evaluate(graph, inputs)["output0"], 1e-6)
    assert np.array_equal(first, second)


@pytest.mark.parametrize("channels", [slow(3), 20, slow(200), slow(264)])
def test_a_layer_norm_gradient_survives_a_variance_beyond_fp16(device, channels):
    net = Network()
    op = LayerNormGradient(ops.LayerNorm(net.uniform(channels), None, 1))
    graph = net.graph(net(op, net.input(channels, 3, 5), net.input(channels, 3, 5)))
    inputs = {name: 1024 * x for name, x in random_inputs(graph, 2).items()}
    check_candidates(device, graph, "layer_norm_gradient", inputs=inputs)


@pytest.mark.matrix
def test_an_overflow_of_the_forward_pass_is_no_slope(device):
    net = Network()
    graph = net.graph(net(ActivationGradient(ops.RELU6), dy := net.input(3), x := net.input(3)))
    (outputs,) = run(device, graph, {dy.name: np.ones((1, 3)), x.name: np.array([[1, 7, 1e6]])})
    np.testing.assert_array_equal(outputs["output0"], [[1, 0, np.nan]])


@pytest.mark.parametrize("name", [name if name == "Hardswish" else slow(name) for name in CASES])
def test_every_rule_runs_on_the_kernels(device, name):
    _, backward = forward_and_backward(name)
    inputs = random_inputs(backward, 2)
    (actual,) = run(device, backward, inputs)
    for target, expected in evaluate(backward, inputs).items():
        assert_close(actual[target], expected, target)


def test_the_passes_fuse_a_residual_block_backward_as_they_do_forward():
    net = Network()
    x = net.input(16, 8, 8)
    graph = net.graph(net(ops.RELU, net.add(net.unit(net.unit(x, 16, 3), 16, 3, act=None), x)))
    kinds = Counter(node.op.type for node in fuse(differentiate(graph, {"x": x})).nodes)
    assert kinds == {"Ingest": 2, "ResNetUnit": 4, "ActivationGradient": 2}


@pytest.mark.matrix
def test_a_faint_layer_scale_is_not_folded_into_weights_that_would_vanish(device):
    net = Network()
    x = net.input(64, 3, 3)
    scaled = net(ops.Arithmetic("Mul", np.full((1, 64, 1, 1), 1e-6, np.float32)), net.conv(x, 64))
    backward = differentiate(net.graph(scaled), {"x": x})
    inputs = {name: 1024 * x for name, x in random_inputs(backward, 2).items()}
    assert_close(run(device, backward, inputs)[0]["x"], evaluate(backward, inputs)["x"])
