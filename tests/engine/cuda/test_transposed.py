"""A strided transposed convolution runs by sub-pixel phases: right for any geometry, and with no inserted zeros."""

from contextlib import closing

import numpy as np
import pytest

from convserve.engine import ops
from convserve.engine.cuda.ops import ResNetUnit
from convserve.engine.cuda.passes import fuse
from convserve.engine.devices import Options, open_backend
from convserve.engine.gradients.backward import differentiate
from convserve.engine.sharing import share_weights
from convserve.engine.window import Window
from tests.engine.cuda.counts import count
from tests.engine.cuda.harness import FP32_TOLERANCE, TOLERANCE, assert_close, random_inputs
from tests.engine.cuda.networks import Network, planned, window
from tests.engine.cuda.reference import evaluate
from tests.engine.cuda.test_overflow import assert_fails_alone
from tests.engine.cuda.test_passes import kinds

PRECISIONS = {"fp16": (np.float16, TOLERANCE), "fp32": (np.float32, FP32_TOLERANCE)}


def transposed(net, x, channels, geometry, groups=1, output_padding=(0, 0), bias=True):
    weight = net.normal(x.shape[1], channels // groups, *geometry.size, scale=(x.shape[1] / groups) ** -0.5)
    op = ops.ConvTranspose(weight, net.normal(channels) if bias else None, geometry, groups, output_padding)
    return net(op, x)


def upsampling(geometry, output_padding=(0, 0), size=16, channels=32):
    net = Network()
    y = transposed(net, net.input(channels, size, size), channels, geometry, output_padding=output_padding)
    return net.graph(net(ops.RELU, net.norm(y)))


def assert_right(graph, precision):
    stored, tolerance = PRECISIONS[precision]
    inputs = random_inputs(graph, 2, exact_in=stored)
    options = Options("cuda", 2, tune=False, check=False, buckets="on demand", precision=precision)
    with closing(open_backend(graph, None, options)) as backend:
        actual = backend.run_for_check(inputs, graph.outputs)  # from an arena full of NaN
    for name, expected in evaluate(graph, inputs).items():
        assert_close(actual[name], expected, name, tolerance)


def random_layer(net):
    """Filters smaller than their stride, dilations that share a factor with it, and crops beyond the filter's reach."""

    def pair(low, high):
        return tuple(net.random.integers(low, high + 1, 2).tolist())

    groups, inputs, outputs = net.random.choice(
        [(1, 5, 3), (1, 8, 16), (2, 4, 8), (4, 3, 2), (8, 1, 1), (3, 1, 2)]
    )
    while True:
        geometry, extra = Window(pair(1, 5), pair(1, 4), pair(0, 3) + pair(0, 3), pair(1, 3)), pair(0, 2)
        size = pair(1, 5)
        full = np.subtract(size, 1) * geometry.stride + geometry.span + extra
        if (full > np.add(geometry.padding[:2], geometry.padding[2:])).all():
            break
    x, bias = net.input(int(groups * inputs), *size), net.random.random() < 0.7
    y = transposed(net, x, int(groups * outputs), geometry, int(groups), extra, bias)
    if net.random.random() < 0.5:
        return y
    each_channel = y.shape[1], 1, 1
    return net.constant("Mul", net.constant("Add", net(ops.RELU, net.norm(y)), *each_channel), *each_channel)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("seeds", [range(1), pytest.param(range(1, 25), marks=pytest.mark.matrix)], ids=str)
def test_any_stride_padding_dilation_and_grouping(gpu, seeds, precision):
    for seed in seeds:
        net = Network(seed)
        assert_right(net.graph(*(random_layer(net) for _ in range(6))), precision)


def test_pixels_between_the_taps_get_the_bias_and_the_longest_epilogue(gpu):
    net = Network()
    y = transposed(net, net.input(8, 3, 3), 8, window(1, 2, 0))
    for _ in range(2):
        y = net.norm(net(ops.RELU, y))
    assert_right(net.graph(y), "fp16")


def test_an_overflow_passes_the_interleaving(device):
    net = Network()
    op = ops.ConvTranspose(np.full((8, 8, 2, 2), 0.25, np.float32), None, window(2, 2, 0))
    assert_fails_alone(device, net.graph(net(op, net.input(8, 3, 3))), 4e4)


@pytest.mark.parametrize(
    ("geometry", "output_padding", "border", "convolutions"),
    [
        (window(2, 2, 0), (0, 0), 0, 1),
        (window(3, 2, 1), (1, 1), 0, 4),
        (window(4, 2, 1), (0, 0), 1, 1),
        (window(3, 3, 0), (0, 0), 0, 1),
        (window(5, 3, 1), (0, 0), 1, 4),
        (window(16, 8, 4), (0, 0), 1, 1),
    ],
    ids=["2 by 2", "3 by 2", "4 by 2", "3 by 3", "5 by 3", "16 by 8"],
)
def test_each_weight_multiplies_each_input_pixel_once(geometry, output_padding, border, convolutions):
    """Phases that share a convolution may be a line apart, and it then computes a `border` in its padding."""
    graph = upsampling(geometry, output_padding)
    macs = sum(node.macs for node in fuse(graph).nodes)
    assert macs == 32 * 32 * geometry.taps * (16 + border) ** 2
    assert kinds(graph) == ["ResNetUnit"] * convolutions + ["Gather"]
    assert dict(planned(fuse(graph), 1, normalization=None)[0].launches[-1].kernel.config)["WHOLE"]


@pytest.mark.parametrize("size", [1, 3])
def test_the_gradient_of_a_strided_convolution_costs_what_the_convolution_does(size):
    net = Network()
    x = net.input(32, 16, 16)
    graph = net.graph(net.conv(x, 32, size, stride=2))
    backward = differentiate(graph, {"x": x})
    nodes = fuse(backward.ending_at({"x": backward.outputs["x"]})).nodes
    assert sum(node.macs for node in nodes) == graph.nodes[0].macs


@pytest.mark.matrix
@pytest.mark.parametrize(("size", "padding"), [(2, 0), (3, 1)])
def test_the_tensor_cores_are_issued_no_inserted_zeros(emulator, size, padding):
    graph = upsampling(window(size, 2, padding), (padding, padding), channels=64)
    assert 1 <= count(graph, 2, normalization=None).issued_share < 1.1  # zeros would make it 4


def test_a_network_at_two_sizes_holds_each_phases_weights_once():
    graphs = share_weights([fuse(upsampling(window(3, 2, 1), (1, 1), size)) for size in (8, 12)])
    small, large = ([node.op.conv for node in g.nodes if isinstance(node.op, ResNetUnit)] for g in graphs)
    assert len(small) == 4
    assert small == large
