import json
import logging
from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from convserve.engine import ops
from convserve.engine.cuda.passes import fuse
from convserve.engine.cuda.planning.plan import make_plan
from convserve.engine.cuda.tuning.cache import TimingCache
from convserve.engine.cuda.tuning.tuner import schedule, tune
from convserve.engine.devices import Options, open_backend
from tests.engine.cuda.harness import assert_close, open_gpu, random_inputs
from tests.engine.cuda.networks import Network, planned, small_classifier
from tests.engine.cuda.reference import evaluate

GRAPH = fuse(small_classifier())
DEFAULT, PROBLEMS = planned(GRAPH, 2)
SAFE = [problem for problem in PROBLEMS if problem.established]
"""The problems that have a candidate which needs no timing."""
FUSED_KERNELS = {"stem", "bottleneck", "inverted_residual"}


def tuned(measure, **options):
    return make_plan(GRAPH, PROBLEMS, tune(schedule(PROBLEMS, {}), measure, **options))


def kernels(plan):
    return {launch.kernel.name for launch in plan.launches}


def test_the_fastest_candidate_wins_whatever_the_cost_model_says():
    plan = tuned(lambda problem, launch: 1 / problem.estimates[launch] + 10 * (len(problem.span) - 1))
    assert plan.timed
    assert all(
        problem.estimates[launch] == max(problem.estimates.values()) for problem, launch in plan.choices
    )


@pytest.mark.parametrize(("share", "fused"), [(0.99, FUSED_KERNELS), (1.01, set())])
def test_a_fusion_is_chosen_only_if_it_beats_its_parts(share, fused):
    plan = tuned(lambda problem, _: len(problem.span) * (share if len(problem.span) > 1 else 1))
    assert kernels(plan) & FUSED_KERNELS == fused


@pytest.mark.parametrize("verdict", ["spills", "wrong"])
def test_a_bad_candidate_is_discarded_and_a_wrong_one_reported(verdict, caplog):
    plan = tuned(lambda _, launch: verdict if launch.kernel.name == "bottleneck" else 1.0)
    assert kernels(plan) & FUSED_KERNELS == {"stem", "inverted_residual"}
    assert ("discarded bottleneck<" in caplog.text) == (verdict == "wrong")


def test_a_layer_whose_every_candidate_spills_still_runs():
    assert "global_pool" in kernels(tuned(lambda *_: "spills"))


def test_the_budget_goes_to_each_problems_likeliest_established_candidate_first():
    seconds, measured = count(), []
    plan = tuned(lambda *choice: measured.append(choice) or 1.0, budget=len(SAFE), clock=seconds.__next__)
    assert measured == [(problem, problem.established[0]) for problem in SAFE]
    assert plan.timed
    assert set(plan.choices) <= set(measured)


def test_the_cost_model_decides_if_some_problem_was_never_timed():
    plan = tuned(lambda *_: 1.0, budget=3, clock=count().__next__)
    assert not plan.timed
    assert plan.launches == DEFAULT.launches


def test_an_untimed_candidate_beats_one_that_spills():
    measured = []
    plan = tuned(
        lambda _, launch: measured.append(launch) or "spills", budget=len(SAFE), clock=count().__next__
    )
    assert all(launch not in measured for problem, launch in plan.choices if len(problem.established) > 1)


def test_the_next_start_goes_on_where_the_budget_ended():
    everything = schedule(PROBLEMS, {})
    assert schedule(PROBLEMS, tune(everything, lambda *_: 1.0, 30, count().__next__)) == everything[30:]


def test_every_bucket_gets_a_safe_choice_first_and_then_promise_decides():
    def with_newcomer(problem):
        established = {launch: problem.estimates[launch] for launch in problem.established}
        favourite, cycles = next(iter(established.items()))
        newcomer = replace(favourite, grid=(*favourite.grid, 1), needs_timing=True)
        return replace(problem, estimates={newcomer: cycles / 2, **established})

    problems = [with_newcomer(problem) for problem in PROBLEMS + planned(GRAPH, 12)[1] if problem.established]
    choices, size = schedule(problems, {}), len(problems)
    largest_first = problems[len(SAFE) :] + problems[: len(SAFE)]
    assert choices[:size] == [(problem, list(problem.estimates)[1]) for problem in largest_first]
    assert all(launch.needs_timing for _, launch in choices[size : 2 * size])
    promise = [p.estimates[launch] / list(p.estimates.values())[1] for p, launch in choices[size:]]
    assert promise == sorted(promise)


def test_layers_of_the_same_shape_are_timed_once_and_other_batches_anew():
    net = Network()
    graph = fuse(net.graph(net.unit(net.unit(net.input(8, 4, 4), 8, 3), 8, 3)))
    one, two = (planned(graph, size, normalization=None)[1] for size in (1, 2))
    timings = tune(schedule(one, {}), lambda *_: 1.0)
    assert (len(one), len(timings)) == (3, len(one[0].estimates) + len(one[1].estimates))
    assert schedule(one, timings) == []
    assert len({problem for problem, _ in schedule(two, timings)}) == 2


def test_timings_are_kept_for_each_gpu_and_version_of_the_kernels(cache, monkeypatch):
    TimingCache("H100").add({"x": 1.5})
    TimingCache("H100").add({"y": "wrong", "z": 2.0})
    assert TimingCache("H100").read() == {"x": 1.5, "y": "wrong", "z": 2.0}
    assert TimingCache("T4").read() == {}
    monkeypatch.setattr("convserve.engine.cuda.tuning.cache.source_digest", lambda: "edited")
    assert TimingCache("H100").read() == {}


@pytest.mark.parametrize(
    "damage",
    [b"", b'{"a": {"x": 1.', b"\xff\xfe\xfd", b"[]", b'{"a": 1}', b'{"a": NaN}', b'{"a": {"x": 1.5}}'],
)
def test_a_damaged_cache_is_empty_and_can_be_refilled(cache, damage):
    timings = TimingCache("H100")
    cache.mkdir()
    timings.path.write_bytes(damage)
    assert timings.read() == {}
    timings.add({"y": 2.0})
    assert timings.read() == {"y": 2.0}


def test_an_unwritable_cache_is_only_a_warning(cache, caplog):
    cache.write_text("a file, where the folder should be")
    TimingCache("H100").add({"x": 1.5})
    assert "will tune again" in caplog.text


def small_block():
    net = Network()
    return net.graph(net.inverted_residual(net.input(8, 6, 6), 16, 8))


def load(graph, tune):
    backend = open_backend(graph, None, Options("cuda", 1, tune))
    inputs = random_inputs(graph, 1)
    assert_close(backend.run(inputs)["output0"], evaluate(graph, inputs)["output0"])
    return backend.plan(1)


def test_a_load_tunes_once_and_later_loads_use_its_timings(cache, caplog):
    caplog.set_level(logging.INFO)
    assert load(small_block(), tune=False).chosen_by == "cost model"
    plan = load(small_block(), tune=True)
    (file,) = cache.iterdir()
    assert all(time > 0 for time in json.loads(file.read_text()).values())
    assert plan.chosen_by == "timings"
    assert load(small_block(), tune=True) == load(small_block(), tune=False) == plan
    assert caplog.text.count("candidate launches") == 1


def test_a_wrong_fusion_is_found_on_the_device(cache, emulator, caplog):
    with emulator.inject(corrupt="inverted_residual"):
        plan = load(small_block(), tune=True)
    kinds = [launch.kernel.removesuffix("_tma") for launch in plan.launches]
    assert kinds == ["ingest", "resnet_unit", "depthwise", "resnet_unit"]
    assert "discarded inverted_residual<" in caplog.text


def test_a_wrong_favourite_does_not_become_the_reference(emulator):
    from convserve.engine.cuda.tuning.profiler import LaunchProfiler

    net = Network()
    problems = planned(fuse(net.graph(net.unit(net.input(64, 6, 6), 64))), 1, normalization=None)[1]
    problem = problems[-1]
    favourite = problem.established[0]

    def looks(launch):
        return launch.grid, launch.threads, launch.shared_bytes

    pattern = rf"resnet_unit grid=\({favourite.grid[0]}, .*shared={favourite.shared_bytes}$"
    with open_gpu(0) as gpu, gpu.active(), emulator.inject(corrupt=pattern):
        profiler = LaunchProfiler(gpu, problems)
        wrong = [launch for launch in problem.estimates if profiler.measure(problem, launch) == "wrong"]
    assert wrong == [launch for launch in problem.estimates if looks(launch) == looks(favourite)]


def test_an_overflow_in_some_channels_does_not_excuse_wrong_values_in_others(gpu):
    from convserve.engine.cuda.tuning.profiler import LaunchProfiler

    net = Network()
    y = net(
        ops.Arithmetic("Mul", np.float32([6e4, *[1e-3] * 7]).reshape(1, 8, 1, 1)),
        net.conv(net.input(64, 8, 8), 8),
    )
    problems = planned(fuse(net.graph(y)), 1, normalization=None)[1]
    right = problems[-1].established[0]
    one_pixel = replace(right, params={**right.params, "rows": {**right.params["rows"], "count": 1}})
    with open_gpu(gpu) as device, device.active():
        assert LaunchProfiler(device, problems).measure(problems[-1], one_pixel) == "wrong"
