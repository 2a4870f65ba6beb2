"""The choices that are made by timing whole plans: slices of a batch, and launches that do not start early."""

from contextlib import closing, nullcontext
from dataclasses import replace

import numpy as np
import pytest

from convserve.engine import ops
from convserve.engine.batch_statistics import measuring
from convserve.engine.cuda.passes import fuse
from convserve.engine.cuda.planning.plan import Plan
from convserve.engine.cuda.tuning import whole_plans
from convserve.engine.devices import Options, open_backend
from convserve.engine.errors import ModelError
from convserve.engine.pictures import Picture
from tests.engine.cuda.harness import assert_close, random_inputs
from tests.engine.cuda.networks import IMAGENET, Network
from tests.engine.cuda.reference import evaluate

OPTIONS = Options("cuda", max_batch_size=6, batch_sizes=(1, 2, 4), jpeg="host")


def network():
    """Its images have an odd number of bytes, and its results are a buffer of two views, a view and a plain value."""
    net = Network()
    x = net.unit(net.input(3, 7, 5), 16, 3)
    joined = net(ops.Concat(1), x, net.depthwise(x))
    features = net(ops.Reshape((1, 16)), net(ops.GLOBAL_AVERAGE, net.unit(joined, 16)))
    return net.graph(joined, features, net.linear(features, 10))


GRAPH = network()


@pytest.fixture(autouse=True)
def default_launches(cache, monkeypatch):
    """Times each launch as the cost model expects, without running it, so that only whole plans are in question."""

    def measure(profiler, problem, launch):
        return "spills" if launch.needs_timing else float(problem.estimates[launch])

    monkeypatch.setattr("convserve.engine.cuda.tuning.profiler.LaunchProfiler.measure", measure)
    monkeypatch.setattr("convserve.engine.cuda.device.runtime.Gpu.compiling", lambda *_: nullcontext())
    monkeypatch.setattr(whole_plans, "BUDGET_SECONDS", np.inf)


@pytest.fixture
def set_times(monkeypatch):
    """Has plans take these milliseconds, by their batch size. It returns a list of the plans that get timed."""

    def set_times(times):
        def time(workspace, graph, plan):
            timed.append(plan)
            return float(times[plan.spec.batch_size])

        timed = []
        monkeypatch.setattr("convserve.engine.cuda.workspace.Workspace.time", time)
        return timed

    return set_times


PAIRS_ARE_FASTEST = {1: 4, 2: 5, 4: 12, 6: 18}


def opened(graph=GRAPH, normalization=IMAGENET, **options):
    return closing(open_backend(graph, normalization, replace(OPTIONS, **options)))


def shapes(backend):
    """The slices of each bucket, and the batch size of one."""
    return [(backend.plan(size).slices, backend.plan(size).batch_size) for size in (1, 2, 4, 6)]


def assert_right(backend, count):
    pixels = np.random.default_rng(count).integers(0, 256, (count, 7, 5, 3), np.uint8)
    tensors = random_inputs(GRAPH, count, seed=count)
    for actual, inputs in (
        (backend.run_pictures(list(map(Picture, pixels))), {"input0": IMAGENET.apply(pixels)}),
        (backend.run(tensors), tensors),
    ):
        for name, expected in evaluate(GRAPH, inputs).items():
            assert_close(actual[name], expected, name)


@pytest.mark.parametrize(
    ("times", "slices"), [(PAIRS_ARE_FASTEST, 3), ({1: 3, 2: 7, 4: 14, 6: 21}, 6)], ids=["pairs", "singles"]
)
def test_each_row_of_a_sliced_batch_gets_its_own_results_from_photos_and_tensors(set_times, times, slices):
    fused = fuse(GRAPH)
    assert fused.outputs["output1"].buffer
    assert sum(value.buffer is fused.outputs["output0"] for value in fused.producers) == 2
    set_times(times)
    with opened() as backend:
        assert backend.plan(6).slices == slices
        for count in 6, 3, 5, 1:
            assert_right(backend, count)


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ({1: 4, 2: 5, 4: 7, 6: 9}, [(1, 1), (1, 2), (1, 4), (1, 6)]),
        ({1: 4, 2: 5, 4: 9, 6: 18}, [(1, 1), (1, 2), (1, 4), (3, 2)]),
        ({1: 4, 2: 5, 4: 10.2, 6: 15.6}, [(1, 1), (1, 2), (1, 4), (3, 2)]),
        ({1: 4, 2: 9, 4: 8, 6: 20}, [(1, 1), (2, 1), (1, 4), (1, 6)]),
    ],
    ids=["nowhere", "in one bucket", "by over 3% only", "only by a size that divides"],
)
def test_a_batch_is_sliced_only_where_that_was_timed_faster(set_times, times, expected):
    set_times(times)
    with opened(check=False) as backend:
        assert shapes(backend) == expected


def test_later_loads_keep_the_slices_without_timing_them_again(set_times):
    timed = set_times(PAIRS_ARE_FASTEST)
    with opened(tune=False, check=False) as backend:
        assert shapes(backend) == [(1, 1), (1, 2), (1, 4), (1, 6)]
    assert not timed
    for tune, is_timed in (True, True), (True, False), (False, False):
        timed.clear()
        with opened(tune=tune, check=False) as backend:
            assert shapes(backend) == [(1, 1), (1, 2), (2, 2), (3, 2)]
        assert bool(timed) == is_timed


def test_a_load_with_no_time_left_for_whole_plans_leaves_them_to_the_next(set_times, monkeypatch):
    set_times(PAIRS_ARE_FASTEST)
    for budget, slices in (0, 1), (np.inf, 3):
        monkeypatch.setattr(whole_plans, "BUDGET_SECONDS", budget)
        with opened(check=False) as backend:
            assert backend.plan(6).slices == slices


def test_the_plan_says_how_often_it_runs(set_times):
    set_times(PAIRS_ARE_FASTEST)
    with opened(check=False) as backend:
        assert "at batch 2, chosen by timings, and run 3 times\n" in str(backend.plan(5))
        assert "at batch 2, chosen by timings\n" in str(backend.plan(2))


def test_a_batch_whose_samples_affect_each_other_is_never_sliced(set_times):
    set_times(PAIRS_ARE_FASTEST)
    graph = measuring(GRAPH)
    with opened(graph, check=False) as backend:
        for count in 2, 6:
            backend.run(random_inputs(graph, count))
        assert (backend.plan(6).slices, backend.plan(6).batch_size) == (1, 6)


def test_the_activations_of_a_row_come_from_its_own_slice(set_times):
    set_times(PAIRS_ARE_FASTEST)
    inputs = random_inputs(GRAPH, 6)
    layers = evaluate(GRAPH.ending_at({node.name: node.output for node in GRAPH.nodes}), inputs)
    with opened(normalization=None, check_each_launch=True) as backend:
        assert backend.plan(6).slices == 3
        for row in range(6):
            stored = backend.activations(inputs, row)
            traced = [value for value in stored if value in GRAPH.producers]
            assert len(traced) >= 4
            for value in traced:
                assert_close(stored[value], layers[value.name][[row]], value.name)


def test_the_check_at_load_refuses_slices_that_overwrite_each_others_results(set_times, monkeypatch):
    set_times(PAIRS_ARE_FASTEST)
    monkeypatch.setattr(Plan, "offset", lambda plan, buffer, slice_index=0: plan.offsets[buffer])
    with pytest.raises(ModelError, match=r"disagrees with the CPU.* at batch 4"), opened():
        pass


def late_starters(backend, emulator):
    """The kernels that wait for the launch before them to end, in a run of the largest batch."""
    inputs = random_inputs(GRAPH, backend.max_batch_size)
    with emulator.counting() as launches:
        results = backend.run(inputs)
    assert_close(results["output2"], evaluate(GRAPH, inputs)["output2"])
    return [launch.name for launch in launches if not launch.started_early]


ONE_TENSOR = {"normalization": None, "max_batch_size": 1, "batch_sizes": (), "check": False}


def test_every_launch_starts_early_where_none_loses_by_it(emulator):
    with opened(**ONE_TENSOR) as backend:
        assert late_starters(backend, emulator) == []


def test_a_launch_that_loses_by_starting_early_is_serialised_in_this_load_and_later_ones(emulator):
    with emulator.inject(slow="global_pool .* early=True"):
        with opened(**ONE_TENSOR, tune=False) as backend:
            assert late_starters(backend, emulator) == []
        with opened(**ONE_TENSOR) as backend:
            assert late_starters(backend, emulator) == ["global_pool"]
    for tune in True, False:  # timed afresh, it would now start early
        with opened(**ONE_TENSOR, tune=tune) as backend:
            assert late_starters(backend, emulator) == ["global_pool"]


def test_each_slice_serialises_what_its_own_batch_size_did(emulator, monkeypatch):
    def time(workspace, graph, plan):
        names = [plan.launches[index].kernel.name for index in plan.serialized]
        return 0.1 * plan.spec.batch_size**2 / (1 + (names == ["global_pool"] and plan.spec.batch_size == 1))

    monkeypatch.setattr("convserve.engine.cuda.workspace.Workspace.time", time)
    with opened(**ONE_TENSOR | {"max_batch_size": 2}) as backend:
        assert late_starters(backend, emulator) == ["global_pool"] * 2


def test_no_launch_starts_early_under_a_driver_whose_graphs_cannot_hold_one(emulator):
    from convserve.engine.cuda.device.compiler import installed

    if all(nvrtc.version[0] > 12 for nvrtc in installed()):
        pytest.skip("it needs an NVRTC for CUDA 12")
    with emulator.inject(driver=12020), opened(**ONE_TENSOR) as backend:
        assert late_starters(backend, emulator) == [launch.kernel for launch in backend.plan(1).launches]


def test_a_card_before_hopper_starts_no_launch_early(emulator):
    with opened(**ONE_TENSOR, device="cuda:1") as backend:
        assert late_starters(backend, emulator) == [launch.kernel for launch in backend.plan(1).launches]
