"""The check refuses a plan with a planted fault, and passes right models whose outputs are awkward."""

from dataclasses import replace

import numpy as np
import pytest

from convserve.engine import devices, ops
from convserve.engine.cpu.backend import CpuBackend
from convserve.engine.cuda import layout
from convserve.engine.devices import Options, open_backend
from convserve.engine.errors import ModelError
from tests.engine.cuda.harness import assert_close, random_inputs
from tests.engine.cuda.networks import IMAGENET, Network
from tests.engine.cuda.reference import evaluate

pytestmark = pytest.mark.usefixtures("cache")

SIGMOID = ops.Activation("Sigmoid")


def options(max_batch_size, **others):
    return Options("cuda", max_batch_size, tune=False, **others)


def classifier(*last):
    net = Network()
    y = net.head(net.unit(net.input(3, 4, 4), 16), 10)
    for op in last:
        y = net(op, y)
    return net.graph(y)


def detector(channels_last, classes, bias):
    """Four coordinates in the hundreds beside scores of about exp(`bias`), for 36 anchors."""
    net = Network()
    x = net.unit(net.input(3, 6, 6), 16)
    boxes = net(ops.Arithmetic("Mul", np.full((1, 1, 1, 1), 640, np.float32)), net(SIGMOID, net.conv(x, 4)))
    logits = net(ops.Arithmetic("Add", np.full((1, 1, 1, 1), bias, np.float32)), net.conv(x, classes))
    y = net(ops.Reshape((1, 4 + classes, 36)), net(ops.Concat(1), boxes, net(SIGMOID, logits)))
    return net.graph(net(ops.Transpose((0, 2, 1)), y) if channels_last else y)


@pytest.fixture
def spoil(monkeypatch):
    """Has a function change, in place, every result that comes back from the GPU."""
    read = layout.from_storage

    def spoil(change):
        monkeypatch.setattr(layout, "from_storage", lambda *args: (change(y := read(*args)), y)[1])

    return spoil


@pytest.fixture
def skip_last_image(monkeypatch):
    """Shrinks one kernel's grid, in the plans for one batch size."""
    from convserve.engine.cuda.device.runtime import Gpu

    call = Gpu.call

    def skip(kernel, field, full, short):
        def shrunk(gpu, launch, *args):
            if launch.kernel.name == kernel and field == "grid" and launch.grid == full:
                launch = replace(launch, grid=short)
            elif launch.kernel.name == kernel and launch.params.get(field) == full:
                launch = replace(launch, params={**launch.params, field: short})
            return call(gpu, launch, *args)

        monkeypatch.setattr(Gpu, "call", shrunk)

    return skip


@pytest.mark.parametrize("size", [2, 12, 13])
def test_a_wrong_kernel_in_any_one_bucket_is_refused(emulator, size):
    corrupt = emulator.inject(corrupt=rf"global_pool grid=\(1, {size},")
    with corrupt, pytest.raises(ModelError, match=f"at batch {size}; the first layer that is off is '.*Pool"):
        open_backend(classifier(), IMAGENET, options(13))


def test_a_fault_in_the_plans_for_tensors_alone_is_refused(monkeypatch):
    from convserve.engine.cuda.device.lane import Lane

    stage = Lane.stage_tensors
    monkeypatch.setattr(Lane, "stage_tensors", lambda lane, xs: stage(lane, {n: -x for n, x in xs.items()}))
    with pytest.raises(ModelError, match="for tensors at batch 1"):
        open_backend(classifier(), IMAGENET, options(1))
    assert not devices.check(classifier(), IMAGENET, options(1)).passed


def test_a_plan_that_is_built_on_demand_is_checked_once_before_it_answers(emulator):
    graph = classifier()
    backend = open_backend(graph, IMAGENET, options(4, buckets="on demand"))
    with emulator.inject(corrupt=r"global_pool grid=\(1, 4,"):
        for _ in range(2):
            with pytest.raises(ModelError, match="for tensors at batch 4"):
                backend.run(random_inputs(graph, 3))
        inputs = random_inputs(graph, 2)
        assert_close(backend.run(inputs)["output0"], evaluate(graph, inputs)["output0"])
    with emulator.counting() as launches:
        backend.run(inputs)
    assert len(launches) == len(backend.plan(2).launches)


@pytest.mark.parametrize(("row", "source"), [(1, 0), (8, 0), (15, 7), (64, 0), (69, 68), (3, 67)])
def test_a_row_that_gets_another_rows_answer_is_refused(spoil, row, source):
    spoil(lambda y: len(y) == 70 and np.copyto(y[row], y[source]))
    assert not devices.check(classifier(), IMAGENET, options(70, buckets="on demand")).passed


@pytest.mark.parametrize(
    "fault",
    [("global_pool", "grid", (1, 4), (1, 3)), ("normalize", "rows", 4, 3)],
    ids=["pool", "final softmax"],
)
def test_a_kernel_that_skips_an_image_is_refused(skip_last_image, fault):
    skip_last_image(*fault)
    with pytest.raises(ModelError, match="at batch 4"):
        open_backend(classifier(ops.Softmax(1)), IMAGENET, options(4))


def test_the_cpu_computes_as_few_samples_for_a_large_batch_as_for_one(monkeypatch):
    rows, run = [], CpuBackend.run
    monkeypatch.setattr(CpuBackend, "run", lambda cpu, xs: rows.append(len(xs["input0"])) or run(cpu, xs))
    open_backend(classifier(), IMAGENET, options(32))
    assert sum(rows) == 8


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("classes", "bias"), [(1, -2), (1, -9), (20, -9)])
def test_a_detectors_scores_are_judged_apart_from_its_boxes(spoil, channels_last, classes, bias):
    graph = detector(channels_last, classes, bias)
    assert devices.check(graph, IMAGENET, options(2)).passed
    shape = graph.outputs["output0"].shape[1:]
    spoil(lambda y: y.shape[1:] == shape and (y[..., -1] if channels_last else y[:, -1]).fill(0))
    assert not devices.check(graph, IMAGENET, options(2)).passed


def test_a_small_output_beside_large_ones_in_a_flat_vector_is_judged_alone(spoil):
    graph = classifier(ops.Arithmetic("Mul", np.float32([[1e-2, *[500] * 9]])))
    assert devices.check(graph, IMAGENET, options(1)).passed
    spoil(lambda y: y[:, 0].fill(0))
    assert not devices.check(graph, IMAGENET, options(1)).passed


def test_scores_too_small_for_fp16_pass():
    assert devices.check(detector(False, 20, -17), IMAGENET, options(8)).passed


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("contrast", [1, 1e-2], ids=["lively", "nearly constant"])
def test_logits_near_zero_dead_channels_and_embeddings_pass(seed, contrast):
    net = Network(seed)
    x = net(ops.Arithmetic("Mul", np.full((1, 1, 1, 1), contrast, np.float32)), net.input(3, 4, 4))
    features = net.unit(net.unit(x, 16), 512)
    embedding = net(ops.GLOBAL_AVERAGE, features)
    graph = net.graph(features, embedding, net.head(features, 1000), net.head(features, 1))
    assert max(devices.check(graph, IMAGENET, options(8)).errors.values()) < 2.5e-2


def test_a_model_that_overflows_on_some_samples_still_loads():
    net = Network()
    x = net(ops.Arithmetic("Sub", np.float32([[1]])), net.input(1))  # the first sample is near 1
    x = net(ops.Arithmetic("Mul", np.float32([[8e4]])), x)
    assert open_backend(net.graph(x), None, options(8)).device == "cuda:0"
