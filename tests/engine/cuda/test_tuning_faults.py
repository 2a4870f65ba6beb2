"""A load survives what goes wrong with one candidate, or with the tuner's memory."""

import gc
import json
from dataclasses import replace
from itertools import count
from unittest.mock import Mock

import numpy as np
import pytest

from convserve.engine import ops
from convserve.engine.cuda.passes import fuse
from convserve.engine.cuda.source import Kernel
from convserve.engine.cuda.tuning.tuner import schedule
from convserve.engine.errors import DeviceError, ModelError
from tests.engine.cuda.harness import open_gpu
from tests.engine.cuda.networks import Network, mobilenet_v2, planned
from tests.engine.cuda.test_tuning import load, small_block


def offer(monkeypatch, change):
    """Offers the planner what `change` makes of the estimates of each convolution's resnet_unit launches."""
    from convserve.engine.cuda.tuning import planner

    def changed(problem):
        units = {x: cycles for x, cycles in problem.estimates.items() if x.kernel.name == "resnet_unit"}
        return replace(problem, estimates=change(units)) if units else problem

    find = planner.find_problems
    monkeypatch.setattr(planner, "find_problems", lambda *spec: list(map(changed, find(*spec))))


def variant(launch, config, **changes):
    kernel = Kernel.of(launch.kernel.name, **dict(launch.kernel.config) | config)
    return replace(launch, kernel=kernel, **changes)


def broken(launch):
    return variant(launch, {"Activation": "NoSuchType"})


def one_layer():
    net = Network()
    return net.graph(net.unit(net.input(8, 6, 6), 16))


def verdicts(cache):
    (file,) = cache.iterdir()
    return json.loads(file.read_text())


@pytest.mark.parametrize("tune", [True, False])
def test_a_favourite_that_does_not_compile_is_dropped_and_reported_once(tune, cache, monkeypatch, caplog):
    offer(monkeypatch, lambda estimates: {broken(next(iter(estimates))): 1.0, **estimates})
    assert load(one_layer(), tune).chosen_by == ("timings" if tune else "cost model")
    (warning,) = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert "dropped a candidate" in warning
    assert '"NoSuchType" is undefined' in warning
    assert not (tune and any("NoSuchType" in label for label in verdicts(cache)))


@pytest.mark.parametrize("tune", [True, False])
def test_a_layer_with_no_candidate_that_compiles_fails_the_load_with_the_reason(tune, cache, monkeypatch):
    offer(monkeypatch, lambda estimates: {broken(next(iter(estimates))): 1.0})
    with pytest.raises(ModelError, match=r"does not compile.*NoSuchType"):
        load(one_layer(), tune)


@pytest.mark.parametrize("tune", [True, False])
def test_a_fusion_that_lacks_the_resources_to_launch_is_dropped(tune, cache, emulator, caplog):
    assert "inverted_residual" in [launch.kernel for launch in load(small_block(), tune=False).launches]
    with emulator.inject(starved="inverted_residual"):
        plan = load(small_block(), tune)
    assert "inverted_residual" not in [launch.kernel for launch in plan.launches]
    assert "needs more registers" in caplog.text


def test_a_model_loads_where_its_trials_do_not_fit_and_is_tuned_at_the_next_start(cache, emulator, caplog):
    net = Network()
    graph = net.graph(net(ops.GLOBAL_AVERAGE, net.unit(net.input(3, 24, 24), 64)))
    output_bytes = 2 * 64 * 24 * 24  # which the model holds once, and a trial twice
    gc.collect()  # earlier tests' models
    with emulator.inject(memory_bytes=emulator.memory_in_use() + 2 * output_bytes):
        assert load(graph, tune=True).chosen_by == "cost model"
    assert caplog.text.count("too little GPU memory") == 1
    assert all(isinstance(verdict, float) for verdict in verdicts(cache).values())
    assert load(graph, tune=True).chosen_by == "timings"


def test_candidates_that_need_timing_cannot_outvote_the_established(gpu):
    from convserve.engine.cuda.tuning.profiler import LaunchProfiler

    *others, problem = planned(fuse(one_layer()), 1, normalization=None)[1]
    right = problem.established[0]
    without_relu = [
        variant(launch, {"Activation": "Chain<>"}, needs_timing=True) for launch in problem.established
    ]
    sound = replace(right, needs_timing=True)
    problem = replace(problem, estimates=dict.fromkeys([*without_relu, sound, right], 1.0))
    with open_gpu(gpu) as device, device.active():
        profiler = LaunchProfiler(device, [*others, problem])
        assert {profiler.measure(problem, launch) for launch in without_relu} == {"wrong"}
        assert profiler.measure(problem, sound) > 0
        assert profiler.measure(problem, right) > 0


def test_a_new_candidate_that_faults_the_gpu_costs_one_start(cache, emulator, monkeypatch):
    from convserve.engine.cuda.device.runtime import Stream

    def with_newcomer(estimates):
        return {variant(next(iter(estimates)), {"NEW": 1}, needs_timing=True): 1.0, **estimates}

    def run(stream, call, run=Stream.run):
        if call.launch.needs_timing:
            monkeypatch.setattr(emulator.faults, "context_lost", True)
        run(stream, call)

    offer(monkeypatch, with_newcomer)
    monkeypatch.setattr(Stream, "run", run)
    with emulator.inject(), pytest.raises(DeviceError, match=r"while trying resnet_unit<.*start again"):
        load(one_layer(), tune=True)
    assert load(one_layer(), tune=True).chosen_by == "timings"


def peak_bytes(monkeypatch, problems):
    """The most that the profiler holds over a whole schedule. Allocations are counted, and nothing is run."""
    import cupy

    from convserve.engine.cuda.tuning.profiler import LaunchProfiler

    held = []
    with open_gpu(0) as gpu, monkeypatch.context() as patch:
        addresses = count(1 << 40, 1 << 40)

        def memory(size):
            held.append(gpu.allocated_bytes + size)
            return Mock(ptr=next(addresses), size=size)

        patch.setattr(cupy.cuda, "Memory", memory)
        gpu.function = gpu.can_run = Mock()
        gpu.spills = Mock(return_value=False)
        gpu.stream = Mock(**{"read.return_value": np.zeros(8, np.uint8), "time.return_value": [1.0]})
        profiler = LaunchProfiler(gpu, problems)
        assert all(profiler.measure(*choice) > 0 for choice in schedule(problems, {}))
    return max(held)


def test_tuning_mobilenet_at_batch_256_holds_little_more_than_its_largest_layer_twice(emulator, monkeypatch):
    expansion = 256 * 112 * 112 * (16 + 2 * 96) * 2
    peak = peak_bytes(monkeypatch, planned(fuse(mobilenet_v2()), 256)[1])
    assert expansion < peak < expansion + (128 << 20)


def test_the_weights_of_earlier_candidates_do_not_pile_up(emulator, monkeypatch):
    net = Network()
    x = net.input(256, 1, 1)
    for channels in range(255, 235, -1):
        x = net.conv(x, channels)
    layer_bytes = 2 * 256 * 256
    monkeypatch.setattr("convserve.engine.cuda.tuning.profiler.KEPT_WEIGHT_BYTES", 0, raising=False)
    problems = planned(fuse(net.graph(x)), 1, normalization=None)[1]
    assert peak_bytes(monkeypatch, problems) < 8 * layer_bytes
