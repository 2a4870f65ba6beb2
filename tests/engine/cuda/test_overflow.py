"""A value that overflows fp16 must reach its own image's output as NaN, whatever follows it."""

from typing import get_args

import numpy as np
import pytest

from convserve.engine import ops
from convserve.engine.cuda.launch import Spec
from tests.engine.cuda.harness import Runner, assert_close, open_gpu, random_inputs
from tests.engine.cuda.networks import Network, window
from tests.engine.cuda.reference import evaluate

SIGMOID = ops.Activation("Sigmoid")


def results(device, graph, inputs, kernel=None):
    """The outputs with each problem's likeliest candidate, fused or not, and with all that apply a gate."""
    with open_gpu(device) as gpu:
        runner = Runner(gpu, graph, Spec(gpu.target, 3, None), inputs)
        choices = [
            (problem, launch)
            for problem in runner.problems
            for rank, launch in enumerate(problem.estimates)
            if rank == 0 or dict(launch.kernel.config).get("GATED")
        ]
        assert kernel in (None, *(launch.kernel.name for _, launch in choices))
        return [runner.run(*choice) for choice in choices]


def assert_fails_alone(device, graph, value, kernel=None):
    """With `value` all over the inputs of the second image of three."""
    inputs = random_inputs(graph, 3)
    for array in inputs.values():
        array[1] = value
    expected = evaluate(graph, {name: array[::2] for name, array in inputs.items()})
    for outputs in results(device, graph, inputs, kernel):
        for name, actual in outputs.items():
            assert np.isnan(actual[1]).any(), name
            assert_close(actual[::2], expected[name], name)


def summing(net, x, act=None, size=1, groups=1, channels=None, **geometry):
    """Twice the mean of its window. Every weight is positive, so that no infinities cancel to NaN."""
    shape = channels or x.shape[1], x.shape[1] // groups, size, size
    weight = np.full(shape, 2 / np.prod(shape[1:]), np.float32)
    y = net(ops.Conv(weight, None, window(size, **geometry), groups), x)
    return net(act, y) if act else y


@pytest.mark.parametrize(
    ("act", "value"),
    [(None, 4e4), (None, -4e4), (ops.RELU, 4e4), (ops.Activation("Clip", 0, np.inf), 4e4)],
    ids=["up", "down", "relu", "open clip"],
)
@pytest.mark.parametrize("groups", [1, 32], ids=["dense", "depthwise"])
def test_a_convolution_that_overflows_before_relu6(device, act, value, groups):
    net = Network()
    x = summing(net, net.input(32, 3, 3), act, groups=groups)
    assert_fails_alone(device, net.graph(summing(net, x, ops.RELU6)), value)


def test_an_overflow_in_a_bottlenecks_registers(device):
    net = Network()
    x = summing(net, summing(net, net.input(32, 4, 4), ops.RELU, 3), ops.RELU6)
    assert_fails_alone(device, net.graph(x), 4e4, "bottleneck")


@pytest.mark.parametrize("value", [4e4, 2e4], ids=["expanded", "filtered"])
def test_an_overflow_inside_an_inverted_residual(device, value):
    net = Network()
    x = summing(net, summing(net, net.input(16, 4, 4), ops.RELU, channels=32), ops.RELU, 3, groups=32)
    assert_fails_alone(device, net.graph(summing(net, x, ops.RELU6, channels=16)), value, "inverted_residual")


@pytest.mark.parametrize(("act", "value"), [(ops.RELU6, 1e5), (None, -4e4)], ids=["input", "before the pool"])
def test_an_overflow_in_the_stem(device, act, value):
    net = Network()
    x = summing(net, net.input(4, 8, 8), act, 4, channels=8, stride=2, padding=1)
    assert_fails_alone(device, net.graph(net(ops.Pool("Max", window(3, 2)), x)), value, "stem")


def test_a_gates_product_that_overflows(device):
    net = Network()
    x = net(ops.Arithmetic("Mul"), net.input(32, 3, 3), net.input(32, 1, 1))
    assert_fails_alone(device, net.graph(summing(net, x, ops.RELU6)), 300)


def test_arithmetic_that_overflows(device):
    net = Network()
    x = net.input(5, 3, 3)
    square = net(ops.Arithmetic("Mul"), x, x)
    assert_fails_alone(device, net.graph(square, net(SIGMOID, square)), 300)


def test_no_op_makes_an_answer_of_an_input_that_overflows(device):
    net = Network()
    x = net.input(5, 3, 3)
    positive, two = net(ops.Activation("Softplus"), x), np.full((1, 1, 1, 1), 2, np.float32)
    outputs = [
        *(
            net(ops.Activation(f, 0.2, 0.5), positive if f in ("Log", "Sqrt") else x)
            for f in get_args(ops.Function)
        ),
        *(net(ops.Arithmetic(name, two, True), positive) for name in ("Div", "Max", "Min", "Pow")),
        *(net(op, x) for op in (ops.Pool("Max", window(3)), ops.Reduce("Max", (2, 3)), ops.Softmax(1))),
    ]
    inputs = {"input0": np.float32([1, -1e5, 1e5]).reshape(3, 1, 1, 1) * np.ones((5, 3, 3), np.float32)}
    with open_gpu(device) as gpu:
        runner = Runner(gpu, net.graph(*outputs), Spec(gpu.target, 3, None), inputs)
        first = runner.problems[0]
        for name, actual in runner.run(first, next(iter(first.estimates))).items():
            assert np.isfinite(actual[0]).all(), name
            assert np.isnan(actual[1:]).all(), name


@pytest.mark.parametrize(
    "op",
    [ops.Linear(np.full((8, 1), 1e5, np.float32), None), ops.Pad(((0, 0), (1, 0)), "constant", 1e5)],
    ids=["weight", "fill"],
)
def test_a_constant_that_overflows(device, op):
    net = Network()
    x = net(op, net.input(1))
    for outputs in results(device, net.graph(net(ops.RELU6, x)), {"input0": np.full((3, 1), 1e-5, "f")}):
        assert np.isnan(outputs["output0"][:, 0]).all()


@pytest.mark.parametrize(
    ("act", "value", "answer"),
    [(ops.RELU6, 4e4, 6), (ops.RELU, -4e4, 0), (SIGMOID, 4e4, 1), (None, 32752, 65504)],
)
def test_a_sum_that_fits_by_the_time_it_is_stored_is_right(device, act, value, answer):
    net = Network()
    graph = net.graph(summing(net, net.input(32, 3, 3), act))
    for outputs in results(device, graph, {"input0": np.full((3, 32, 3, 3), value, np.float32)}):
        assert (outputs["output0"] == answer).all()


def assert_right(device, graph):
    inputs = random_inputs(graph, 3)
    for outputs in results(device, graph, inputs):
        for name, expected in evaluate(graph, inputs).items():
            assert_close(outputs[name], expected, name)


@pytest.mark.parametrize("huge", [-1e9, np.finfo(np.float32).min])
def test_a_mask_beyond_fp16_hides_values_from_a_softmax_or_a_maximum(device, huge):
    net = Network()
    x, hidden = net.input(8, 4, 6), np.float32([0, huge] * 3)
    by_channel = net(ops.Arithmetic("Add", hidden.reshape(1, 6, 1, 1)), net.conv(x, 6))
    by_column = net(ops.Arithmetic("Sub", -hidden.reshape(1, 1, 1, 6)), net.conv(x, 6))
    in_the_bias = net(ops.Linear(net.normal(6, 6), hidden), x)
    padded = net(ops.Pad(((0, 0), (0, 0), (1, 1), (1, 1)), "constant", huge), x)
    outputs = [
        net(ops.Softmax(1), by_channel),
        net(ops.Reduce("Max", (2, 3)), by_column),
        net(ops.Softmax(3), by_column),
        net(ops.Softmax(3), in_the_bias),
        net(ops.Pool("Max", window(3, padding=0)), padded),
    ]
    assert_right(device, net.graph(*(net.conv(y, 4) for y in outputs)))


def test_a_pad_beyond_fp16_is_an_overflow_for_any_other_reader(device):
    net = Network()
    padded = net(ops.Pad(((0, 0), (1, 0)), "constant", -1e5), net.input(1))
    graph = net.graph(net(SIGMOID, net(ops.Linear(np.float32([[1e-5, 1]]), None), padded)))
    for outputs in results(device, graph, {"input0": np.zeros((3, 1), np.float32)}):
        assert np.isnan(outputs["output0"]).all()


def test_infinities_that_the_model_means_are_no_overflow(device):
    net = Network()
    x = net.conv(net.input(8, 4, 4), 6)
    mask = np.float32([0, -np.inf] * 3).reshape(1, 6, 1, 1)
    masked = net(ops.Softmax(1), net(ops.Arithmetic("Add", mask), net.conv(x, 6)))
    padded = net(ops.Pad(((0, 0), (0, 0), (1, 1), (1, 1)), "constant", -np.inf), x)
    graph = net.graph(masked, net.conv(net(ops.Pool("Max", window(3, padding=0)), padded), 4))
    assert_right(device, graph)
