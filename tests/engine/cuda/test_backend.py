import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from convserve.engine import devices, ops
from convserve.engine.backend import bucket_sizes
from convserve.engine.devices import Options, open_backend
from convserve.engine.errors import DeviceError, ModelError
from convserve.engine.pictures import Picture
from tests.engine.cuda.harness import assert_close, random_inputs
from tests.engine.cuda.networks import IMAGENET, Network, small_classifier
from tests.engine.cuda.reference import evaluate

GRAPH = small_classifier()
OPTIONS = Options("cuda", max_batch_size=6, tune=False)

pytestmark = pytest.mark.usefixtures("cache")


def pictures_and_logits(count, seed):
    """Flat colours under noise, so that no two images have the same answer."""
    random = np.random.default_rng(seed)
    pixels = (random.integers(0, 200, (count, 1, 1, 3)) + random.integers(0, 56, (count, 16, 16, 3))).astype(
        np.uint8
    )
    return list(map(Picture, pixels)), evaluate(GRAPH, {"input0": IMAGENET.apply(pixels)})["output0"]


@pytest.mark.parametrize("buckets", ["all", "on demand"])
def test_alternating_batch_sizes_give_each_image_its_own_answer(each_gpu, buckets):
    backend = open_backend(GRAPH, IMAGENET, replace(OPTIONS, device=f"cuda:{each_gpu}", buckets=buckets))
    assert backend.device == f"cuda:{each_gpu}"
    for seed, count in enumerate((5, 2, 5, 1, 3)):
        pictures, expected = pictures_and_logits(count, seed)
        assert_close(backend.run_pictures(pictures)["output0"], expected)
        inputs = random_inputs(GRAPH, count, seed)
        assert_close(backend.run(inputs)["output0"], evaluate(GRAPH, inputs)["output0"])


def test_padding_is_under_a_third_of_any_bucket_above_eight():
    assert bucket_sizes(50) == [1, 2, 4, 8, 12, 16, 24, 32, 48, 50]
    for largest in range(1, 1100):
        sizes = bucket_sizes(largest)
        assert (sizes[0], sizes[-1]) == (1, largest)
        assert all(a < b and (b <= 8 or 3 * (b - (a + 1)) < b) for a, b in pairwise(sizes))


def test_a_batch_just_past_a_power_of_two_does_not_run_as_the_next():
    backend = open_backend(GRAPH, IMAGENET, replace(OPTIONS, max_batch_size=32, buckets="on demand"))
    assert [backend.plan(count).batch_size for count in (9, 13, 17)] == [12, 16, 24]
    pictures, expected = pictures_and_logits(9, 0)
    assert_close(backend.run_pictures(pictures)["output0"], expected)


def test_concurrent_runs_and_traces_do_not_disturb_each_other():
    backend = open_backend(GRAPH, IMAGENET, OPTIONS)

    def run(seed):
        pictures, expected = pictures_and_logits(1 + seed % 6, seed)
        if seed % 5 == 0:
            backend.trace(pictures[0])
        assert_close(backend.run_pictures(pictures)["output0"], expected)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(24)))


def test_requests_allocate_nothing(emulator):
    backend = open_backend(GRAPH, IMAGENET, OPTIONS)
    allocations = emulator.allocations()
    for count in range(1, 7):
        backend.run_pictures(pictures_and_logits(count, 0)[0])
        backend.run(random_inputs(GRAPH, count))
    assert emulator.allocations() == allocations


def test_closing_frees_what_the_backend_says_it_holds(emulator):
    backend = open_backend(GRAPH, IMAGENET, OPTIONS)
    held, before = backend.device_bytes, emulator.memory_in_use()
    backend.close()
    assert before - emulator.memory_in_use() >= held > 0
    assert backend.device_bytes == 0


def test_a_trace_has_the_plans_steps_and_all_the_work():
    backend = open_backend(GRAPH, IMAGENET, OPTIONS)
    steps = backend.trace(pictures_and_logits(1, 0)[0][0])
    assert [(s.kernel, s.layers, s.config) for s in steps] == [
        (launch.kernel, launch.layers, launch.config) for launch in backend.plan(1).launches
    ]
    assert sum(step.macs for step in steps) == sum(node.macs for node in GRAPH.nodes)
    assert (steps[0].input_shapes, steps[-1].output_shapes) == ([(1, 3, 16, 16)], [(1, 10)])
    assert all(step.ms > 0 for step in steps)
    assert len(backend.time_batch(2, repeats=3)) == 3


def test_the_check_passes_a_right_gpu():
    report = devices.check(GRAPH, IMAGENET, OPTIONS)
    assert report.passed
    assert report.errors["output0"] < 5e-3
    assert str(report).startswith("cuda:0 agrees with the CPU")


def test_a_wrong_kernel_is_refused_by_the_name_of_its_layer(emulator):
    (pool,) = (node.name for node in GRAPH.nodes if isinstance(node.op, ops.Reduce))
    with emulator.inject(corrupt="global_pool"):
        with pytest.raises(ModelError, match=f"disagrees with the CPU.*first layer that is off is '{pool}'"):
            open_backend(GRAPH, IMAGENET, OPTIONS)
        assert open_backend(GRAPH, IMAGENET, replace(OPTIONS, check=False)).device == "cuda:0"


def test_an_overflow_is_refused_even_behind_a_sigmoid():
    net = Network()
    huge = net(ops.Linear(np.full((4, 8), 1e6, np.float32), None), net(ops.Activation("Abs"), net.input(8)))
    graph = net.graph(net(ops.Activation("Sigmoid"), huge))
    with pytest.raises(ModelError, match=f"is not finite.*'{huge.name}'"):
        open_backend(graph, None, OPTIONS)


def test_a_nan_that_the_cpu_gives_too_is_not_blamed_on_fp16():
    net = Network()
    root = net(ops.Activation("Sqrt"), net.input(8))
    graph = net.graph(net(ops.Activation("Abs"), root))
    with pytest.raises(ModelError, match=f"NaN .* on the CPU too, from layer '{root.name}' on") as refusal:
        open_backend(graph, None, OPTIONS)
    assert "fp" not in str(refusal.value)


def test_an_output_near_zero_is_judged_by_its_absolute_error():
    net = Network()
    graph = net.graph(net(ops.Linear(net.normal(4, 8, scale=1e-9), None), net.input(8)))
    assert devices.check(graph, None, OPTIONS).passed


def test_running_out_of_memory_fails_only_that_load(emulator):
    serving = open_backend(GRAPH, IMAGENET, OPTIONS)
    with emulator.inject(out_of_memory=True), pytest.raises(ModelError, match="cuda:0 is out of memory"):
        open_backend(GRAPH, IMAGENET, OPTIONS)
    pictures, expected = pictures_and_logits(2, 0)
    assert_close(serving.run_pictures(pictures)["output0"], expected)


def test_a_fault_is_a_device_error(emulator):
    backend = open_backend(GRAPH, IMAGENET, OPTIONS)
    with emulator.inject(illegal_address=True), pytest.raises(DeviceError, match=r"(?i)illegal"):
        backend.run(random_inputs(GRAPH, 1))


def test_cuda_never_falls_back_and_auto_says_what_it_chose(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    assert open_backend(GRAPH, IMAGENET, replace(OPTIONS, device="auto")).device == "cuda:0"
    assert "using cuda:0, " in caplog.text
    with pytest.raises(ModelError, match="cannot use cuda:99: this machine has"):
        open_backend(GRAPH, IMAGENET, replace(OPTIONS, device="cuda:99"))

    monkeypatch.setattr("convserve.engine.cuda.device.runtime.device_count", lambda: 0)
    with pytest.raises(ModelError, match="cannot use cuda: this machine has no NVIDIA GPU"):
        open_backend(GRAPH, IMAGENET, OPTIONS)
    assert open_backend(GRAPH, IMAGENET, replace(OPTIONS, device="auto")).device == "cpu"
    assert "using the CPU, because this machine has no NVIDIA GPU" in caplog.text


def test_a_thread_that_runs_on_another_gpu_never_selects_the_first(emulator, monkeypatch):
    from cupy.cuda import runtime

    backend = open_backend(GRAPH, IMAGENET, replace(OPTIONS, device="cuda:1", buckets="on demand"))
    selected, select = set(), runtime.setDevice
    monkeypatch.setattr(runtime, "setDevice", lambda index: selected.add(index) or select(index))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(backend.run, random_inputs(GRAPH, 1)).result()
    assert selected == {1}
