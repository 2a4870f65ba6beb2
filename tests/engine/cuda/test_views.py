"""Slices and concatenations of channels move nothing, other moves compute their indices, and boxes stay in fp32."""

from dataclasses import replace
from math import prod

import numpy as np
import pytest

from convserve.engine import ops
from convserve.engine.cuda.launch import Spec
from convserve.engine.cuda.passes import fuse
from convserve.engine.cuda.planning.problems import find_problems
from convserve.engine.cuda.planning.report import report
from convserve.engine.devices import Options, open_backend
from convserve.engine.errors import ModelError
from tests.engine.cuda.counts import count
from tests.engine.cuda.harness import assert_close, check_candidates, open_gpu, random_inputs
from tests.engine.cuda.networks import Network, decoded_boxes, window
from tests.engine.cuda.reference import evaluate
from tests.engine.cuda.test_passes import kinds

JOIN = ops.Concat(1)


def run(graph, inputs):
    backend = open_backend(graph, None, Options("cuda", 2, tune=False, check=False, buckets="on demand"))
    try:
        return backend.run_for_check(inputs, graph.outputs)  # from an arena full of NaN
    finally:
        backend.close()


def assert_right(graph):
    inputs = random_inputs(graph, 2)
    expected = evaluate(graph, inputs)
    for name, actual in run(graph, inputs).items():
        assert_close(actual, expected[name], name)


def between_views(block):
    """The block reads a view, adds another if it has a residual, and writes one. All three have other spacings."""
    net = Network()
    source = net.input(48, 5, 6)
    y = block(net, net.channels(source, 8, 24), net.channels(net.input(24, 5, 6), 8, 24))
    return net.graph(net(JOIN, net(ops.RELU, net.input(16, *y.shape[2:])), y))


BLOCKS = {
    "resnet_unit": lambda net, x, z: net.add(z, net.unit(x, 16, 3)),
    "bottleneck": lambda net, x, z: net.bottleneck_tail(x, z, 16),
    "bottleneck with a shortcut": lambda net, x, z: net.bottleneck_tail(x, z, 21),
    "bottleneck that adds last": lambda net, x, z: net.add(net.unit(net.unit(x, 16, 3), 16), z),
    "inverted_residual": lambda net, x, z: net.inverted_residual(x, 32, 16),
    "depthwise": lambda net, x, z: net.depthwise(x),
    "pool": lambda net, x, z: net(ops.Pool("Avg", window(3)), x),
    "global_pool": lambda net, x, z: net(ops.GLOBAL_AVERAGE, x),
    "elementwise": lambda net, x, z: net.add(net(ops.Arithmetic("Mul"), x, z), z),
    "normalize": lambda net, x, z: net(ops.Softmax(1), x),
    "interpolate": lambda net, x, z: net(ops.Resize((7, 7), "linear"), x),
    "gather": lambda net, x, z: net(ops.Resize((7, 7), "nearest"), x),
    "gather of single channels": lambda net, x, z: net.channels(x, 3, 14),
}


@pytest.mark.matrix
@pytest.mark.parametrize("name", BLOCKS)
def test_every_candidate_reads_and_writes_views(gpu, name):
    graph = between_views(BLOCKS[name])
    assert kinds(graph).count("Gather") == name.startswith(("gather", "global_pool"))
    check_candidates(0, graph, name.split()[0])


@pytest.mark.matrix
def test_the_stem_writes_a_view(gpu):
    net = Network()
    y = net.unit(net.input(3, 8, 8), 16, 3, stride=2)
    check_candidates(0, net.graph(net(JOIN, net(ops.Pool("Max", window(3)), y), y)), "stem")


def split_and_joined():
    net = Network()
    x = net.unit(net.input(8, 4, 4), 16)
    halves = net.channels(x, 0, 8), net.channels(x, 8, 16)
    y = net.add(halves[1], net.unit(halves[1], 8, 3))
    return net.graph(net.conv(net(JOIN, *halves, y, net(ops.Pool("Max", window(3)), net.conv(y, 5))), 8))


def test_a_split_and_a_concatenation_launch_nothing(gpu):
    assert kinds(split_and_joined()) == ["ResNetUnit"] * 3 + ["Pool", "ResNetUnit"]
    assert_right(split_and_joined())


def test_the_kernels_touch_only_a_views_own_channels(emulator):
    counts = count(split_and_joined(), 2, normalization=None)
    assert counts.touched_bytes == [launch.activation_bytes for launch in report(counts.plan).launches]


def test_the_check_names_a_wrong_layer_that_writes_a_view(emulator, cache):
    with emulator.inject(corrupt="^pool"), pytest.raises(ModelError, match="that is off is 'MaxPool"):
        open_backend(split_and_joined(), None, Options("cuda", 1, tune=False))


def test_the_tuner_accepts_a_view_and_refuses_a_write_beside_it(gpu):
    from convserve.engine.cuda.tuning.profiler import LaunchProfiler

    with open_gpu(0) as device, device.active():
        problems = find_problems(fuse(between_views(BLOCKS["depthwise"])), Spec(device.target, 2, None))
        problem = next(p for p in problems if p.established[0].kernel.name == "depthwise")
        profiler, launch = LaunchProfiler(device, problems), problem.established[0]
        assert isinstance(profiler.measure(problem, launch), float)
        dense = {**launch.params["output"], "spacing": launch.params["output"]["pitch"]}
        assert (
            profiler.measure(problem, replace(launch, params={**launch.params, "output": dense})) == "wrong"
        )


@pytest.mark.parametrize(
    ("joined", "copies"),
    [
        (lambda net, a, b, odd: [net(JOIN, a, b, odd)], 0),
        (lambda net, a, b, odd: [net(JOIN, a, odd, b)], 1),
        (lambda net, a, b, odd: [net(JOIN, a, a)], 1),
        (lambda net, a, b, odd: [net(JOIN, a, b), net(JOIN, b, a)], 1),
        (lambda net, a, b, odd: [net(JOIN, a, b), net(JOIN, a, b, odd), net(JOIN, b, odd)], 0),
        (lambda net, a, b, odd: [net(JOIN, net(JOIN, a, b), odd)], 0),
    ],
    ids=["aligned", "unaligned", "twice", "two homes", "overlapping", "nested"],
)
def test_only_alignment_or_a_second_home_costs_a_copy(gpu, joined, copies):
    net = Network()
    x = net.input(8, 3, 3)
    graph = net.graph(*(net.conv(y, 4) for y in joined(net, *(net.conv(x, n) for n in (8, 16, 3)))))
    assert kinds(graph).count("Gather") == copies
    assert_right(graph)


@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 100), marks=pytest.mark.matrix)], ids=str)
def test_random_cuts_and_joins_keep_their_meaning(gpu, seeds):
    for seed in seeds:
        net = Network(seed)
        values = [net(ops.RELU, net.input(n, 2, 2)) for n in (8, 24, 8, 5)]
        for _ in range(10):
            x, *others = net.random.choice(values, net.random.choice([1, 1, 2, 3, 10]))
            if others and sum(v.shape[1] for v in (x, *others)) < 500:
                values.append(net(JOIN, x, *others))
            else:
                edges = sorted({*range(0, x.shape[1], 8), 3 % x.shape[1], x.shape[1]})
                values.append(net.channels(x, *sorted(net.random.choice(edges, 2, replace=False).tolist())))
        read = (net(ops.RELU, x) for x in net.random.choice(values[4:], 4))
        assert_right(net.graph(*read, values[-1], net.random.choice(values)))


def random_move(net, x):
    random, sizes = net.random, x.shape[1:]
    match random.integers(5):
        case 0 | 1:
            return net(ops.Transpose((0, *(1 + random.permutation(len(sizes))).tolist())), x)
        case 2:
            left, shape = prod(sizes), []
            for _ in range(random.integers(3)):
                shape.append(int(random.choice([n for n in range(1, left + 1) if left % n == 0])))
                left //= shape[-1]
            return net(ops.Reshape((1, *shape, left)), x)
        case 3:
            ranges = (
                range(n)[random.integers(min(n, 2)) :][:: random.choice([1, 1, 1, 2, -1])] for n in sizes
            )
            return net(ops.Slice((range(1), *ranges)), x)
    widths = (tuple(random.integers(3, size=2).tolist()) if random.random() < 0.4 else (0, 0) for _ in sizes)
    return net(ops.Pad(((0, 0), *widths), random.choice(["constant", "reflect", "wrap"])), x)


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 30), marks=pytest.mark.matrix)], ids=str)
def test_a_run_of_random_moves_is_one_exact_launch(gpu, seeds):
    for seed in seeds:
        net, outputs = Network(seed), []
        a, b = net.input(16, 4, 3), net.input(16, 4, 3)
        for _ in range(20):
            x = net(ops.Concat(int(net.random.integers(1, 4))), a, b) if net.random.random() < 0.3 else a
            for _ in range(net.random.integers(1, 5)):
                x = random_move(net, x)
            outputs.append(x)
        graph = net.graph(*outputs)
        assert len(kinds(graph)) <= len(outputs)
        inputs = random_inputs(graph, 2)
        np.testing.assert_equal(run(graph, inputs), evaluate(graph, inputs))


def test_moves_that_undo_each_other_launch_nothing():
    net = Network()
    tokens = net(ops.Reshape((1, 12, 5)), net(ops.Transpose((0, 2, 3, 1)), net.input(5, 3, 4)))
    assert kinds(net.graph(net(ops.Transpose((0, 2, 1)), tokens))) == []


def test_boxes_are_decoded_in_fp32(gpu):
    net = Network()
    graph = net.graph(decoded_boxes(net, net.input(64, 50), size=8192))  # where fp16's steps are 4 pixels
    inputs = random_inputs(graph, 2)
    assert np.abs(run(graph, inputs)["output0"] - evaluate(graph, inputs)["output0"]).max() < 0.15


@pytest.mark.parametrize("act", [None, ops.RELU], ids=["plain", "relu"])
def test_a_convolution_does_not_absorb_a_sum_of_coordinates(gpu, act):
    net = Network()
    x = net.input(8, 4, 4)
    corner = net(ops.Arithmetic("Add", net.uniform(1, 2, 4, 4, high=8192)), net.conv(x, 2))
    graph = net.graph(corner, net.add(net.unit(x, 2, act=act), corner))
    inputs = random_inputs(graph, 2)
    assert np.abs(run(graph, inputs)["output1"] - evaluate(graph, inputs)["output1"]).max() < 0.02


def test_values_before_a_convolution_stay_in_fp16():
    net = Network()
    x = net.constant("Add", net.conv(net.input(8, 4, 4), 8), 8, 4, 4)
    graph = fuse(net.graph(net(ops.Softmax(1), net.head(x, 10))))
    assert {node.output.dtype for node in graph.nodes} == {"float16"}
