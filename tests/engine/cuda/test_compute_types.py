"""Layers in fp16 and in fp32 share one plan, with casts between them."""

import numpy as np
import pytest

from convserve.engine import ops
from convserve.engine.cuda.launch import Spec
from convserve.engine.cuda.ops import Cast
from convserve.engine.cuda.passes import fuse
from tests.engine.cuda import test_products as products
from tests.engine.cuda.harness import Runner, assert_close, open_gpu, random_inputs
from tests.engine.cuda.networks import Network, planned, small_classifier, u_net, window, yolo
from tests.engine.cuda.reference import evaluate


def run(gpu, graph, fp32_layers, inputs):
    with open_gpu(gpu) as device:
        runner = Runner(device, graph, Spec(device.target, 2), inputs, fp32_layers=fp32_layers)
        return runner.run(runner.problems[0], runner.problems[0].established[0])


def test_only_the_assigned_layers_run_in_fp32_and_they_hold_what_overflows_fp16(gpu):
    net = Network()
    before = net.unit(net.input(8, 4, 4), 8)
    huge = net(ops.Conv(net.normal(8, 8, 1, 1, scale=1e6), None, window(1)), before)
    small = net(ops.Conv(net.normal(8, 8, 1, 1, scale=1e-7), None, window(1)), huge)
    graph, layers = net.graph(net.conv(small, 8)), {huge.name, small.name}

    nodes = fuse(graph, fp32_layers=layers).nodes
    assert [(node.op.type, node.compute_type) for node in nodes[1:]] == [
        ("ResNetUnit", "fp16"),
        ("Cast", "fp32"),
        ("ResNetUnit", "fp32"),
        ("ResNetUnit", "fp32"),
        ("Cast", "fp16"),
        ("ResNetUnit", "fp16"),
    ]
    inputs = random_inputs(graph, 2)
    assert_close(run(gpu, graph, layers, inputs)["output0"], evaluate(graph, inputs)["output0"])


def test_a_fused_node_takes_the_widest_type_of_its_layers():
    net = Network()
    y = net.unit(net.input(8, 4, 4), 8)
    ingest, unit = fuse(net.graph(y), fp32_layers={y.name}).nodes
    assert (len(unit.layers), unit.compute_type, ingest.compute_type) == (3, "fp32", "fp32")


def test_a_value_is_cast_once_for_all_its_readers():
    net = Network()
    x = net.conv(net.input(8, 4, 4), 8)
    readers = net.conv(x, 8), net.conv(x, 8, 3)
    fused = fuse(net.graph(*readers), fp32_layers={y.name for y in readers})
    assert sum(isinstance(node.op, Cast) for node in fused.nodes) == 1


def test_no_launch_covers_layers_of_two_types():
    graph = small_classifier()
    for layer in (node.name for node in graph.nodes if isinstance(node.op, ops.Conv | ops.Pool)):
        for problem in planned(fuse(graph, fp32_layers={layer}), 1)[1]:
            assert len({node.compute_type for node in problem.span}) == 1


def resized():
    net = Network()
    x = net(ops.Resize((7, 7), "linear"), net.squeeze_excite(net.conv(net.input(8, 4, 4), 8)))
    x = net(ops.ConvTranspose(net.normal(8, 1, 3, 3, scale=0.3), None, window(3, 2), 8), x)
    return net.graph(net.conv(x, 8))


NETWORKS = {
    "classifier": small_classifier,
    "u-net": lambda: u_net(8),
    "resized": resized,
    "transformer": products.with_class_token,
    "yolo": lambda: yolo(32),
}


@pytest.mark.matrix
@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("seed", range(2))
def test_any_mixture_of_types_gives_the_right_answer(gpu, name, seed):
    graph, random = NETWORKS[name](), np.random.default_rng(seed)
    layers = {node.name for node in graph.nodes if random.random() < 0.3}
    inputs = random_inputs(graph, 2)
    assert_close(run(gpu, graph, layers, inputs)["output0"], evaluate(graph, inputs)["output0"])
