"""The check of gradient plans refuses a planted fault in any launch, and passes what only rounding has moved."""

from contextlib import closing

import numpy as np
import pytest

from convserve.engine import ops
from convserve.engine.devices import Options, open_backend
from convserve.engine.errors import ModelError
from convserve.engine.gradients.backward import differentiate
from tests.engine.cuda.harness import random_inputs
from tests.engine.cuda.networks import Network
from tests.engine.gradient_cases import CASES, forward_and_backward

pytestmark = pytest.mark.matrix


def checked(graph, each_launch=True):
    options = Options("cuda", 2, tune=False, buckets="on demand", check_each_launch=each_launch)
    return closing(open_backend(graph, None, options))


def times(net, x, factor):
    return net(ops.Arithmetic("Mul", np.full((1, 1, 1, 1), factor, np.float32)), x)


def backward(factor=1):
    """It has each of the backward kernels, and gradients of about `factor` times its seed."""
    net = Network()
    x = net.input(8, 5, 5)
    y = net(ops.LayerNorm(net.uniform(8), None, 1), net.depthwise(x))
    graph = net.graph(times(net, y, factor))
    return differentiate(graph, {"x": x, "filter": graph.nodes[0]})


@pytest.mark.parametrize(
    ("kernel", "layer"),
    [
        ("depthwise", "ReLU6|Clip"),
        ("layer_norm_gradient", "LayerNorm.*:gradient"),
        ("activation_gradient", "(ReLU6|Clip).*:gradient"),
        ("depthwise_input_gradient", "Conv.*:gradient"),
        ("depthwise_filter_gradient", "filter:gradient"),
    ],
)
@pytest.mark.parametrize("factor", [1, 1e-6, 1e3], ids=["plain", "faint", "overflowing"])
def test_a_wrong_launch_is_refused_by_its_layer_whatever_the_gradients_size(emulator, kernel, layer, factor):
    with checked(backward(factor)):
        pass
    with emulator.inject(corrupt=f"^{kernel} "), pytest.raises(ModelError, match=f"disagrees.*({layer})"):
        checked(backward(factor))


def test_each_bucket_is_checked_before_it_answers(emulator):
    graph = backward()
    with emulator.inject(corrupt=r"filter_gradient grid=\(9, 2,"), checked(graph) as backend:
        backend.run(random_inputs(graph, 1))
        with pytest.raises(ModelError, match="at batch 2"):
            backend.run(random_inputs(graph, 2))


def test_relus_that_rounding_tips_are_no_fault(gpu):
    net = Network()
    x = net.input(8, 16, 16)
    # The sum is stored in steps of 1/2, so a tenth of the ReLUs get 0 where they should get a little more.
    shifted = net(ops.Arithmetic("Add", np.full((1, 1, 1, 1), 512, np.float32)), x)
    restored = net(ops.Arithmetic("Sub", np.full((1, 1, 1, 1), 512, np.float32)), shifted)
    graph = net.graph(net(ops.RELU, restored))
    graph = differentiate(graph.ending_at(graph.outputs, {"shifted": shifted}), {"x": x})
    with pytest.raises(ModelError, match="disagrees"):
        checked(graph, each_launch=False)
    with checked(graph):
        pass


@pytest.mark.parametrize("name", CASES)
def test_every_rule_passes(gpu, name):
    with checked(forward_and_backward(name)[1]):
        pass
