"""A layer that is too large for every kernel runs on the CPU, with all that follows it."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from convserve.engine import devices, ops
from convserve.engine.cpu.cut_backend import open_on_cpu
from convserve.engine.cpu.graph_part import cut_before
from convserve.engine.selections import TopK
from convserve.engine.tracer import Tracer
from tests.engine.cuda.harness import assert_close, random_inputs
from tests.engine.cuda.networks import IMAGENET, Network
from tests.engine.cuda.reference import evaluate
from tests.engine.cuda.test_later_sizes import OPTIONS, assert_right, opened, photos

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.fixture(autouse=True)
def small_grids(monkeypatch):
    """In place of 65,535, which takes a megapixel."""
    monkeypatch.setattr("convserve.engine.cuda.planning.problems.MAX_GRID", 20)


def windowed_attention(height, width):
    """Attention within each window of four pixels, as in Swin. Each window takes one row of the kernel's grid."""
    net = Network()
    features = net.unit(photo := net.input(3, height, width), 8)
    tokens = net(ops.Reshape((1, height * width // 4, 4, 8)), features)
    mixed = net(ops.Attention(0.3, None), tokens, tokens, tokens)
    graph = net.graph(net.head(net.add(net(ops.Reshape(features.shape), mixed), net.conv(photo, 8)), 5))
    tracer = Tracer.after(graph)
    return tracer.graph(graph.outputs, {"top": tracer.apply("top", TopK(2), graph.outputs["output0"])})


def test_a_graph_is_cut_before_a_layer_that_has_no_kernel(caplog):
    with opened(graph := windowed_attention(10, 10)) as backend:
        plan = backend.plan(1)
        assert plan.cut.layer.startswith("Attention")
        assert str(plan.cut) in caplog.text
        assert devices.plan(graph, IMAGENET, 1, plan.arch).cut == plan.cut
        assert any(layer.startswith("Conv") for launch in plan.launches for layer in launch.layers)
        whole, inputs = graph.ending_at(graph.outputs), random_inputs(graph, 2)
        assert_close(backend.run(inputs)["output0"], evaluate(whole, inputs)["output0"])
        assert_right(backend, whole)
        results = backend.run_pictures(photos(graph, 1), ["top"])
        assert np.argmax(results["output0"]) in results["top"]


def test_the_check_covers_the_layers_before_one_that_has_no_kernel(caplog):
    report = devices.check(windowed_attention(10, 10), None, replace(OPTIONS, max_batch_size=1))
    assert report.passed
    assert all(name.endswith("(at the cut)") for name in report.errors)
    assert "Cut at Attention" in caplog.text


def test_a_size_that_is_cut_counts_the_memory_of_its_own_session():
    graph = cut_before(whole := windowed_attention(200, 200), ())
    with closing(open_on_cpu(graph, None, 1)) as backend:
        assert backend.own_bytes > 4 * max(np.prod(value.shape) for value in whole.values.values())


@pytest.mark.matrix
@pytest.mark.parametrize("sides", [(4, 10), (10, 4), (10, 12)], ids=str)
def test_each_input_size_is_cut_only_if_it_must_be(sides):
    first, later = (windowed_attention(side, side) for side in sides)
    with opened(first, IMAGENET) as backend:
        sized = backend.at_size(later)
        assert bool(sized.plan(1).cut) == (sides[1] > 4)
        assert_right(sized, later.ending_at(later.outputs))
        assert sized.picture_factory is backend.picture_factory
        sized.close()
        assert_right(backend, first.ending_at(first.outputs))
