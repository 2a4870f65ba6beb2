"""The selections' kernels against float64, and under the tuner and the check."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from convserve.engine import devices, ops
from convserve.engine.backend import Options
from convserve.engine.cuda.launch import Spec
from convserve.engine.cuda.passes import fuse
from convserve.engine.cuda.planning.problems import find_problems
from convserve.engine.cuda.tuning import profiler
from convserve.engine.errors import ModelError
from convserve.engine.selections import ArgMax, Candidates, Levels, Selection, TopK
from tests.engine.cuda.harness import Runner, open_gpu, random_inputs
from tests.engine.cuda.networks import Network, window
from tests.engine.cuda.reference import evaluate
from tests.engine.selection_cases import assert_selected, case, every_case


@every_case
def test_ties_go_to_the_lower_index_and_an_overflow_spoils_its_image_alone(device, op, shapes):
    graph, inputs, expected = case(op, shapes)
    with open_gpu(device) as gpu:
        runner = Runner(gpu, graph, Spec(gpu.target, 3), inputs)
        problem = runner.problems[-1]
        assert_selected(op, runner.run(problem, *problem.estimates)["output0"], expected)


def near_ties():
    """A network whose channels differ by less than fp16 can tell, with every selection among its extras."""
    net = Network()
    weight = net.normal(1, 3, 1, 1) + net.normal(12, 3, 1, 1, scale=2e-4)
    y = net(ops.Conv(weight, None, window(1)), net.input(3, 6, 6))
    flat = net(ops.Reshape((1, 12, 36)), y)
    boxes = net(ops.Slice((range(1), range(4), range(36))), flat)
    extras = {
        "top": net(TopK(5), net(ops.Reshape((1, 432)), y)),
        "boxes": net(Candidates(9), boxes, net(ops.Activation("Sigmoid"), flat)),
        "classes": net(ArgMax(), y),
        "levels": net(Levels("sigmoid"), net.conv(y, 1)),
    }
    return net.graph(y, *extras.values()).ending_at({"y": y}, extras)


@pytest.mark.usefixtures("cache")
def test_the_check_passes_near_ties_that_the_cpu_ranks_otherwise():
    graph = near_ties()
    report = devices.check(graph, None, Options("cuda", 1, tune=False))
    assert report.passed
    assert list(report.errors) == ["y"]
    inputs = random_inputs(graph, 1)
    with closing(devices.open_backend(graph, None, Options("cuda", 1, tune=False, check=False))) as gpu:
        assert (gpu.results(inputs, ["classes"])["classes"] != evaluate(graph, inputs)["classes"]).any()


@pytest.mark.usefixtures("cache")
@pytest.mark.parametrize(
    ("name", "kernel", "fault"),
    [
        ("top", "top_k", {"classes": 9}),
        ("boxes", "best_classes", {"score_spacing": 0}),
        ("boxes", "candidates", {"anchors": 9}),
        ("classes", "mask", {"channels": 1}),
    ],
)
def test_the_check_refuses_a_selection_that_overlooks_scores(monkeypatch, name, kernel, fault):
    from convserve.engine.cuda.device.runtime import Gpu

    def call(gpu, launch, *args, original=Gpu.call):
        if launch.kernel.name == kernel:
            launch = replace(launch, params={**launch.params, **fault})
        return original(gpu, launch, *args)

    monkeypatch.setattr(Gpu, "call", call)
    with pytest.raises(ModelError, match=f"'{name}' differs by"):
        devices.open_backend(near_ties(), None, Options("cuda", 1, tune=False))


@pytest.mark.usefixtures("cache")
def test_the_check_refuses_a_wrong_flat_copy_of_an_output(monkeypatch):
    from convserve.engine.cuda.device.runtime import Gpu

    def call(gpu, launch, *args, original=Gpu.call):
        return original(gpu, replace(launch, grid=(1,)) if launch.kernel.name == "gather" else launch, *args)

    net = Network()
    y = net.conv(net.input(3, 64, 64), 1)
    flat = net(ops.Reshape((1, 64 * 64)), y)
    graph = net.graph(y, flat).ending_at({"y": y}, {"flat": flat})
    assert devices.check(graph, None, Options("cuda", 1, tune=False)).passed
    monkeypatch.setattr(Gpu, "call", call)
    with pytest.raises(ModelError, match="'flat' differs by"):
        devices.open_backend(graph, None, Options("cuda", 1, tune=False))


def test_the_tuner_confirms_every_selection(device):
    with open_gpu(device) as gpu:
        problems = find_problems(fuse(near_ties()), Spec(gpu.target, 2))
        trials = profiler.LaunchProfiler(gpu, problems)
        selecting = [problem for problem in problems if isinstance(problem.span[0].op, Selection)]
        assert [type(trials.measure(problem, *problem.estimates)) for problem in selecting] == [float] * 5


def selected(device, graph, inputs):
    with open_gpu(device) as gpu:
        runner = Runner(gpu, graph, Spec(gpu.target, 1), inputs)
        return runner.run(runner.problems[-1], *runner.problems[-1].estimates)["output0"][0]


def test_scores_that_are_all_equal_rank_by_index_alone(device):
    net = Network()
    graph = net.graph(net(TopK(64, "none"), net.input(70_000)))
    zeros = np.where(net.normal(1, 70_000) > 0, 0.0, -0.0).astype(np.float32)
    assert selected(device, graph, {"input0": zeros}).tolist() == [[0, index] for index in range(64)]


@pytest.mark.parametrize("distinct", [1, 3, 1000])
def test_blocks_that_share_out_the_rows_agree_on_where_ties_fall(device, distinct):
    net = Network()
    graph = net.graph(net(Candidates(601), net.input(4, 1500), net.input(1, 1500)))
    inputs = random_inputs(graph, 1)
    inputs["input1"] = net.random.integers(distinct, size=(1, 1, 1500)).astype(np.float32) - distinct // 2
    np.testing.assert_array_equal(selected(device, graph, inputs), evaluate(graph, inputs)["output0"][0])


def test_candidates_are_read_from_any_channels_of_an_output_that_joins_them(device):
    net = Network()
    scores, objectness, boxes = net.input(30, 70), net.input(1, 70), net.input(4, 70)
    joined = net(ops.Concat(1), net.input(7, 70), scores, objectness, boxes)
    rankings = net(Candidates(9), boxes, scores, objectness), net(Candidates(9, True), boxes, scores)
    graph = net.graph(joined, *rankings)
    inputs = random_inputs(graph, 2)
    with open_gpu(device) as gpu:
        runner = Runner(gpu, graph, Spec(gpu.target, 2), inputs)
        actual = runner.run(runner.problems[-1], *runner.problems[-1].estimates)
    for name, expected in evaluate(graph, inputs).items():
        np.testing.assert_allclose(actual[name], expected, rtol=2e-6)


def test_boxes_keep_fractions_of_a_pixel_that_fp16_would_round_away(device):
    net = Network()
    head = net(ops.Reshape((1, 8, 36)), net.conv(net.input(3, 6, 6), 8))
    offsets, logits = (net(ops.Slice((range(1), rows, range(36))), head) for rows in (range(4), range(4, 8)))
    boxes = net(ops.Arithmetic("Add", net.uniform(1, 4, 36, low=1100, high=1200)), offsets)
    graph = net.graph(net(Candidates(36), boxes, net(ops.Activation("Sigmoid"), logits)))
    inputs = random_inputs(graph, 1)
    actual, expected = selected(device, graph, inputs), evaluate(graph, inputs)["output0"][0]
    by_anchor = [rows[rows[:, 6].argsort(), :4] for rows in (actual, expected)]
    np.testing.assert_allclose(*by_anchor, atol=0.01, rtol=0)  # fp16's steps are 1 there
