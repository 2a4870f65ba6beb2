"""The check of a quantised graph allows for ties that round the other way, and still refuses a wrong kernel."""

from contextlib import closing

import numpy as np
import pytest

from convserve.engine import devices, ops
from convserve.engine.devices import Options, open_backend
from convserve.engine.errors import ModelError
from convserve.engine.reports.summary import summarize
from tests.engine.cuda.harness import assert_close, random_inputs
from tests.engine.cuda.networks import Network, window
from tests.engine.cuda.reference import evaluate
from tests.engine.cuda.test_auto_precision import overflowing

pytestmark = pytest.mark.usefixtures("gpu")

OPTIONS = Options("cuda", 8, tune=False, buckets="on demand", precision="auto")


def coarsely_rounded(depth, rounding):
    """A float layer, whose rounding to fp16 tips a few ties, and int8 layers that spread them."""
    net = Network()
    x = net.conv(net.input(3, 8, 8), 16, 3)
    for _ in range(depth):
        scales = np.full(16, 1 / 400, np.float32)
        weight = np.rint(net.normal(16, 16, 3, 3, scale=1 / 11) * 400).clip(-127, 127) * scales[0]
        x = net(ops.Conv(weight, None, window(3), weight_scales=scales), net(rounding, x))
    return net.graph(x)


def test_a_right_gpu_passes_although_tipped_ties_take_it_past_the_limit_for_floats(caplog):
    graph = coarsely_rounded(8, ops.Quantize(0.1, 128))
    report = devices.check(graph, None, OPTIONS)
    assert report.passed
    assert 5e-2 < report.errors["output0"] < report.limit <= 0.5
    assert not caplog.messages, "no layer was moved to fp32 in pursuit of that error"
    assert [layer.compute_type for layer in summarize(graph).layers].count("int8") == 8


@pytest.mark.matrix
def test_the_same_holds_for_dynamic_quantisation():
    report = devices.check(coarsely_rounded(8, ops.DynamicQuantize()), None, OPTIONS)
    assert report.passed


@pytest.mark.matrix
def test_a_wrong_kernel_is_refused_under_that_limit(emulator):
    with emulator.inject(corrupt="^resnet_unit"), pytest.raises(ModelError, match="disagrees with the CPU"):
        open_backend(coarsely_rounded(8, ops.Quantize(0.1, 128)), None, OPTIONS)


def test_a_tensor_that_overflows_before_a_rounding_gets_the_right_answer():
    graph = coarsely_rounded(1, ops.Quantize(0.1, 128))
    inputs = random_inputs(graph, 2)
    inputs["input0"] *= np.float32([1e6, -1e5]).reshape(2, 1, 1, 1)
    with closing(open_backend(graph, None, OPTIONS)) as backend:
        assert_close(backend.run(inputs)["output0"], evaluate(graph, inputs)["output0"])


@pytest.mark.matrix
def test_layers_that_overflow_before_a_rounding_are_kept_in_fp32(no_earlier_choices, caplog):
    net = Network()
    huge, small = overflowing(net, net.unit(net.input(3, 6, 6), 8, 3))
    scales = np.full(8, 1 / 64, np.float32)
    integer = ops.Conv(np.rint(net.normal(8, 16, 1, 1, scale=20)) * scales[0], None, window(1), 1, scales)
    graph = net.graph(net(integer, net(ops.Quantize(0.05, 128), net.conv(small, 16))))
    with closing(open_backend(graph, None, OPTIONS)) as backend:
        assert {huge.name, small.name} <= backend.fp32_layers
        assert backend.layer_types[graph.nodes[-1].name] == "int8"
    assert "fp16 overflows on the start-up samples" in caplog.text


@pytest.mark.matrix
def test_a_large_tensor_is_run_again_only_if_it_overflows(caplog):
    net = Network()
    large = net(ops.Conv(np.ones((16, 3, 1, 1), np.float32), None, window(1)), net.input(3, 4, 4))
    small = net(ops.Conv(np.eye(16, dtype=np.float32)[..., None, None] / 2**14, None, window(1)), large)
    scales = np.full(8, 1 / 64, np.float32)
    integer = ops.Conv(np.rint(net.normal(8, 16, 1, 1, scale=20)) * scales[0], None, window(1), 1, scales)
    graph = net.graph(net(integer, net(ops.Quantize(1 / 16, 0), small)))
    with closing(open_backend(graph, None, OPTIONS)) as backend:
        for level, overflows in (4096, False), (32768, True):
            inputs = {"input0": np.full((1, 3, 4, 4), level, np.float32)}
            assert_close(backend.run(inputs)["output0"], evaluate(graph, inputs)["output0"])
            assert ("in fp32, one at a time" in caplog.text) == overflows
