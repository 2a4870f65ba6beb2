"""`auto` keeps in fp32 the layers that need it on the start-up samples, and reruns any input that overflows."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from convserve.engine import devices, ops
from convserve.engine.devices import Options, open_backend, open_backends
from convserve.engine.errors import ModelError
from convserve.engine.pictures import Normalization, Picture
from convserve.engine.selections import ArgMax, Candidates, TopK
from convserve.engine.tracer import Tracer
from tests.engine.cuda.harness import assert_close, random_inputs
from tests.engine.cuda.networks import IMAGENET, Network, small_classifier, window
from tests.engine.cuda.reference import evaluate

pytestmark = pytest.mark.usefixtures("gpu", "no_earlier_choices")
slow = pytest.mark.matrix

AUTO = Options("cuda", 4, tune=False, buckets="on demand", precision="auto")
UNIT = Normalization((0, 0, 0), (1, 1, 1))


def opened(graph, normalization=None, **options):
    return closing(open_backend(graph, normalization, replace(AUTO, **options)))


def pointwise(net, x, weight, bias=None):
    weight = np.float32(weight)[..., None, None]
    return net(ops.Conv(weight, None if bias is None else np.full(len(weight), bias, "f"), window(1)), x)


def among_others(fragile):
    """A network with the two layers that `fragile` makes in its middle, and their names."""
    net = Network()
    x = net.unit(net.unit(net.input(3, 6, 6), 8, 3), 8)
    first, second = fragile(net, x)
    return net.graph(net.head(net.unit(net.unit(second, 8, 3), 8), 10)), {first.name, second.name}


def overflowing(net, x):
    huge = pointwise(net, x, net.uniform(8, 8) * 4e4)
    return huge, pointwise(net, huge, np.eye(8) * 2**-17)


def cancelling(net, x):
    """Near 3,000, fp16's steps are 2."""
    shifted = pointwise(net, x, np.eye(8), 3000)
    return shifted, pointwise(net, shifted, np.eye(8), -3000)


def with_vanishing_weights(net, x):
    """Only the second layer is at fault, and no rounding of a value shows it."""
    large = pointwise(net, x, np.eye(8) * 4000)
    tiny = pointwise(net, large, np.eye(8) * 8e-8)
    return tiny, net(ops.Arithmetic("Mul", np.full((1, 1, 1, 1), 3000, "f")), net(ops.RELU, tiny))


@pytest.mark.parametrize(
    ("fragile", "complaint"),
    [(overflowing, "overflows"), pytest.param(cancelling, "has an error of", marks=slow)],
)
def test_exactly_the_layers_that_need_fp32_get_it_and_the_log_names_them(fragile, complaint, caplog):
    graph, needed = among_others(fragile)
    inputs = random_inputs(graph, 2)
    with opened(graph) as backend:
        assert {layer for layer, kind in backend.layer_types.items() if kind == "fp32"} == needed
        planned = {layer for x in backend.plan(1).launches if x.compute_type == "fp32" for layer in x.layers}
        assert planned == needed
        assert_close(backend.run(inputs)["output0"], evaluate(graph, inputs)["output0"])
    (message,) = caplog.messages
    assert all(word in message for word in (complaint, *needed))


@slow
def test_a_layer_that_the_ranking_misses_is_still_found():
    graph, needed = among_others(with_vanishing_weights)
    with opened(graph) as backend:
        assert needed <= backend.fp32_layers
        assert len(backend.fp32_layers) == 3


@slow
def test_the_choice_is_remembered_and_a_damaged_or_wrong_record_is_not_trusted(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    graph, needed = among_others(overflowing)

    def searches():
        caplog.clear()
        with opened(graph) as backend:
            assert backend.fp32_layers == needed
        return "looking for the layers" in caplog.text

    assert [searches(), searches()] == [True, False]
    (record,) = tmp_path.glob("fp32-layers/*")
    for damage in "[1", '["Conv2D1"]':
        record.write_text(damage)
        assert searches()


@slow
def test_a_plan_of_mixed_types_can_be_tuned(cache):
    net = Network()
    graph = net.graph(net.conv(overflowing(net, net.conv(net.input(8, 4, 4), 8))[1], 8))
    inputs = random_inputs(graph, 1)
    with opened(graph, tune=True, max_batch_size=1) as backend:
        assert (backend.plan(1).chosen_by, len(backend.fp32_layers)) == ("timings", 2)
        assert_close(backend.run(inputs)["output0"], evaluate(graph, inputs)["output0"])
    assert "wrong" not in next(cache.iterdir()).read_text()


@slow
def test_the_check_reports_on_the_types_that_would_serve():
    graph = among_others(cancelling)[0]
    assert max(devices.check(graph, None, replace(AUTO, precision="fp16")).errors.values()) > 1e-2
    assert max(devices.check(graph, None, AUTO).errors.values()) <= 1e-2


@slow
def test_a_network_that_fp16_suits_runs_as_it_does_in_fp16(caplog):
    graph = small_classifier()
    with opened(graph, IMAGENET) as auto, opened(graph, IMAGENET, precision="fp16") as fp16:
        assert (auto.plan(1), auto.device_bytes) == (fp16.plan(1), fp16.device_bytes)
    assert not caplog.messages


@slow
def test_a_wrong_kernel_in_both_types_is_still_refused(emulator):
    net = Network()
    with emulator.inject(corrupt="^resnet_unit"), pytest.raises(ModelError, match="is off is 'Conv"):
        opened(net.graph(net.conv(net.input(8, 4, 4), 8)))


def fails_on_white(size=8):
    """Class scores for each pixel. Only a pixel that is brighter than any of the check's samples overflows."""
    net = Network()
    mean = net(ops.Pool("Avg", window(5)), net.input(3, size, size))
    huge = pointwise(net, mean, np.full((8, 3), 6.6e4 / 3))
    scores = net.conv(net(ops.RELU6, pointwise(net, huge, np.eye(8) * 2**-14)), 5)
    graph = net.graph(scores, net.head(scores, 6))
    tracer = Tracer.after(graph)
    column = tracer.apply("column", ops.Reshape((1, 6, 1)), graph.outputs["output1"])
    anchor = [
        tracer.apply(name, ops.Slice((range(1), kept, range(1))), column)
        for name, kept in {"box": range(4), "classes": range(4, 6)}.items()
    ]
    extras = {
        "mask": tracer.apply("mask", ArgMax(), scores),
        "boxes": tracer.apply("boxes", Candidates(1), *anchor),
        "top": tracer.apply("top", TopK(2), graph.outputs["output1"]),
    }
    return tracer.graph(graph.outputs, extras)


def flat(levels, size=8):
    return [Picture(np.full((size, size, 3), level, np.uint8)) for level in levels]


def on_cpu(graph, pictures, extras, outputs):
    with opened(graph, UNIT, device="cpu") as cpu:
        return cpu.run_pictures(pictures, extras, outputs)


def assert_same(actual, expected):
    for name, array in expected.items():
        if array.dtype == np.uint8:
            np.testing.assert_array_equal(actual[name], array)
        else:
            assert_close(actual[name], array, name)


@pytest.fixture
def fragile():
    with opened(graph := fails_on_white(), UNIT) as backend:
        assert not backend.fp32_layers
        yield graph, backend


@pytest.mark.parametrize(
    ("extras", "outputs"),
    [
        (["top"], []),
        (["mask"], ["output0"]),
        pytest.param([], ["output0"], marks=slow),
        pytest.param(["mask"], [], marks=slow),
        pytest.param(["boxes"], [], marks=slow),
    ],
    ids=str,
)
def test_a_photo_that_overflows_gets_the_right_answer_whatever_is_asked_for(fragile, extras, outputs):
    (graph, backend), pictures = fragile, flat([255, 50, 255])
    assert np.isnan(backend.run_for_check(pictures, ["output1"])["output1"][:, 0]).tolist() == [
        True,
        False,
        True,
    ]
    expected = on_cpu(graph, pictures, extras, outputs)
    assert_same(backend.run_pictures(pictures, extras, outputs), expected)
    with backend.borrow_results(pictures, extras, outputs) as borrowed:
        assert_same(borrowed, expected)


def test_a_tensor_beyond_fp16_gets_the_right_answer_and_a_nan_stays_nan(fragile):
    graph, backend = fragile
    inputs = {"input0": np.float32([0.2, -1e6, np.nan, 1e6]).reshape(4, 1, 1, 1) * np.ones((3, 8, 8), "f")}
    actual, rows = backend.run(inputs)["output1"], [0, 1, 3]
    assert_close(
        actual[rows], evaluate(graph.ending_at(graph.outputs), {"input0": inputs["input0"][rows]})["output1"]
    )
    assert np.isnan(actual[2]).all()


@slow
def test_both_lanes_can_overflow_at_once_on_first_use():
    graph, pictures = fails_on_white(), flat([50, 255])
    with opened(graph, UNIT) as backend, ThreadPoolExecutor(4) as pool:
        before = backend.device_bytes

        def borrow(_):
            with backend.borrow_results(pictures, [], ["output0"]) as results:
                assert_same(results, on_cpu(graph, pictures, [], ["output0"]))

        list(pool.map(borrow, range(4), timeout=60))
        assert backend.device_bytes > before
    assert backend.device_bytes == 0


@slow
def test_each_input_size_is_rerun_at_that_size():
    graphs = fails_on_white(8), fails_on_white(12)
    backends = open_backends(graphs, UNIT, AUTO)
    with closing(backends[0]):
        for graph, backend, size in zip(graphs, backends, (8, 12), strict=True):
            pictures = flat([50, 255], size)
            assert_same(backend.run_pictures(pictures), on_cpu(graph, pictures, [], None))


@slow
def test_without_memory_for_fp32_only_the_overflowing_row_is_spoilt_and_only_for_now(
    fragile, emulator, caplog
):
    (graph, backend), pictures = fragile, flat([50, 255])
    backend.run_pictures(flat([50, 50]))
    with emulator.inject(out_of_memory=True):
        assert np.isnan(backend.run_pictures(pictures)["output1"][:, 0]).tolist() == [False, True]
    assert "cannot be run again in fp32" in caplog.text
    assert_same(backend.run_pictures(pictures), on_cpu(graph, pictures, [], None))
