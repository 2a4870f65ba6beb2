"""Batch norms that use their batch's statistics: the kernels, the three forms of the unit, and the backend."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from convserve.engine import ops
from convserve.engine.batch_statistics import measuring
from convserve.engine.cuda.kernels import batch_norm
from convserve.engine.cuda.launch import Spec
from convserve.engine.cuda.ops import BatchUnit
from convserve.engine.cuda.passes import fuse
from convserve.engine.devices import Options, open_backend
from convserve.engine.errors import ModelError
from tests.engine.cuda.harness import Runner, assert_close, check_candidates, open_gpu, random_inputs
from tests.engine.cuda.networks import Network, small_classifier, window
from tests.engine.cuda.reference import evaluate


def by_batch(graph):
    nodes = (
        replace(n, op=replace(n.op, use_global_stats=False)) if isinstance(n.op, ops.BatchNorm) else n
        for n in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))


def moments(device, x):
    net = Network()
    graph = net.graph(net(ops.Moments(), net.input(*x.shape[1:])))
    with open_gpu(device) as gpu:
        runner = Runner(gpu, graph, Spec(gpu.target, len(x)), {"input0": x})
        problem = runner.problems[-1]
        (launch,) = problem.estimates
        return runner.run(problem, launch)["output0"]


def opened(graph, device, size, check=False, tune=False):
    return closing(open_backend(graph, None, Options(device, size, tune, check, buckets="on demand")))


@pytest.mark.parametrize(
    ("shape", "batch_size"),
    [((5,), 2), ((40,), 33), ((9, 31), 1), ((33, 16, 16), 2), ((8, 19, 9), 3), ((11, 3, 14, 13), 3)],
)
def test_any_rank_is_measured_and_normalised(device, shape, batch_size):
    net = Network()
    x = net.input(*shape)
    graph = by_batch(net.graph(net.norm(x), net(ops.Moments(), x)))
    names = [launch.kernel.name for launch in check_candidates(device, graph, batch_size=batch_size)]
    assert names == ["ingest", "moments", "batch_norm"]
    inputs = random_inputs(graph, batch_size)
    with opened(graph, "cpu", batch_size) as cpu:
        for actual, expected in zip(cpu.run(inputs).values(), evaluate(graph, inputs).values(), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, equal_nan=False)


@pytest.mark.parametrize("groups", [2, 256])
def test_a_large_mean_does_not_spoil_a_small_variance(device, monkeypatch, groups):
    monkeypatch.setattr(batch_norm, "MAX_ROW_GROUPS", groups)
    means = np.array([1000, -30_000, 60_000, 0.5])[:, None, None]
    noise = np.random.default_rng(0).normal(size=(5, 4, 60, 61))
    x = (means * (1 + 4e-4 * noise)).astype(np.float16).astype(np.float32)
    mean, variance = x.mean((0, 2, 3), float), x.var((0, 2, 3), float)
    naive = (x**2).mean((0, 2, 3)) - x.mean((0, 2, 3)) ** 2
    assert np.abs(naive / variance - 1).max() > 0.1

    net = Network()
    with opened(net.graph(net(ops.Moments(), net.input(4, 60, 61))), "cpu", 5) as cpu:
        for actual in moments(device, x), cpu.run({"input0": x})["output0"]:
            np.testing.assert_allclose(actual[-1, :, 0], mean, rtol=1e-6)
            np.testing.assert_allclose(actual[-1, :, 1], variance, rtol=2e-4)


def test_a_constant_channel_has_no_variance_and_nan_stays_in_its_own(device):
    x = np.full((3, 2, 700), 1234, np.float32)
    x[2, 1, 699] = np.nan
    np.testing.assert_array_equal(moments(device, x), [[[1234, 0], [np.nan, np.nan]]] * 3)


def unit(form):
    net = Network()
    x = net.input(12, 9, 7)
    y = net.unit(x, 12, 3, act=None)
    if form != "plain":
        y = net.add(net.unit(x, 12, act=None) if form == "shortcut" else x, y)
    return by_batch(net.graph(net(ops.RELU, y)))


@pytest.mark.parametrize("form", ["plain", "residual", "shortcut"])
def test_each_form_of_the_resnet_unit_ends_in_one_launch(device, form):
    *before, last = fuse(graph := unit(form)).nodes
    assert isinstance(last.op, BatchUnit)
    assert (last.op.residual, bool(last.op.shortcut)) == (form == "residual", form == "shortcut")
    convolutions = ["ResNetUnit", "StoredMoments"] * (2 if form == "shortcut" else 1)
    assert [node.op.type for node in before] == ["Ingest", *convolutions]
    check_candidates(device, graph, "batch_norm", 3)
    inputs = random_inputs(graph, 3)
    with opened(graph, "cpu", 3) as cpu:
        np.testing.assert_allclose(cpu.run(inputs)["output0"], evaluate(graph, inputs)["output0"], atol=1e-5)


@pytest.mark.parametrize(("gain", "offset"), [(1e5, 0), (1e-7, 0), (1, 3000)])
def test_a_convolution_whose_raw_output_fp16_cannot_hold_is_normalised_all_the_same(device, gain, offset):
    net = Network()
    shift = np.full(8, offset, np.float32)
    x = net(ops.Conv(net.normal(8, 8, 1, 1, scale=gain), shift, window(1)), net.input(8, 6, 6))
    y = net(ops.BatchNorm(net.uniform(8), net.normal(8), shift, net.uniform(8) * gain**2, gain**2 / 100), x)
    check_candidates(device, by_batch(net.graph(y)), "batch_norm", 3)


def test_a_short_batch_is_not_padded_with_an_earlier_ones_rows(gpu):
    graph = measuring(unit("shortcut"))
    inputs = random_inputs(graph, 8)
    with opened(graph, "cuda", 8, check=True) as backend:
        backend.run({name: 50 + x for name, x in inputs.items()})
        for count in 5, 3:
            short = {name: x[:count] for name, x in inputs.items()}
            outputs, again = backend.run(short), backend.run(short)
            for name, expected in evaluate(graph, short).items():
                assert_close(outputs[name], expected, name)
                assert outputs[name].tobytes() == again[name].tobytes()


def test_the_check_refuses_statistics_that_leave_out_a_sample(gpu, monkeypatch):
    right = batch_norm._moments

    def wrong(restore, x, y, spec):
        launch = right(restore, x, y, spec)
        return replace(launch, params=launch.params | {"rows": launch.params["rows"] // 2})

    monkeypatch.setattr(batch_norm, "_moments", wrong)
    with pytest.raises(ModelError, match=r"disagrees with the CPU: output 'BatchNorm2D2' .* at batch 2"):
        opened(measuring(unit("plain")), "cuda", 2, check=True)


@pytest.mark.matrix
def test_the_tuner_accepts_both_kernels(cache, caplog):
    net = Network()
    graph = by_batch(net.graph(net.norm(net.input(8, 5, 5))))
    with opened(graph, "cuda", 2, check=True, tune=True) as backend:
        assert backend.plan(2).chosen_by == "timings"
    assert "discarded" not in caplog.text


@pytest.mark.matrix
def test_a_whole_network_is_measured(device):
    graph = measuring(small_classifier())
    inputs = random_inputs(graph, 3)
    with opened(graph, f"cuda:{device}", 3, check=True) as backend:
        outputs = backend.run(inputs)
    for name, expected in evaluate(graph, inputs).items():
        assert_close(outputs[name], expected, name)
