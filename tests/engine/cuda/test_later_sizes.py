"""Input sizes that are opened on a loaded network, and closed again, while its other sizes keep running."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from convserve.engine import ops
from convserve.engine.cpu.backend import CpuBackend
from convserve.engine.cuda.passes import fuse
from convserve.engine.cuda.planning.plan import NEW_KERNEL_FACTOR, make_plan
from convserve.engine.devices import Options, open_backend
from convserve.engine.errors import ModelError
from convserve.engine.pictures import Picture
from convserve.models.images.photos import prepare_for_device
from tests.engine.cuda.harness import assert_close, random_inputs
from tests.engine.cuda.jpegs import by_pillow, recipe, save, scene
from tests.engine.cuda.networks import IMAGENET, Network, planned
from tests.engine.cuda.quantized_networks import QuantizedNetwork
from tests.engine.cuda.reference import evaluate
from tests.engine.cuda.test_auto_precision import UNIT, fails_on_white, flat, overflowing, pointwise

pytestmark = pytest.mark.usefixtures("gpu", "no_earlier_choices")
slow = pytest.mark.matrix

OPTIONS = Options("cuda", 4, tune=False, buckets="on demand", jpeg="host")


def opened(graph, normalization=IMAGENET, **options):
    return closing(open_backend(graph, normalization, replace(OPTIONS, **options)))


def segmenter(height, width):
    """Two convolutions, whose weights are the same at every size, and a constant that depends on the size."""
    net = Network()
    x = net.unit(net.unit(net.input(3, height, width), 16, 3), 8)
    return net.graph(net.constant("Add", x, 8, height, width))


def photos(graph, count):
    height, width = graph.inputs[0].shape[2:]
    return list(map(Picture, np.random.default_rng(0).integers(0, 256, (count, height, width, 3), np.uint8)))


def assert_right(backend, graph, count=1, normalization=IMAGENET):
    pictures = photos(graph, count)
    inputs = {"input0": normalization.apply(np.stack([picture.pixels for picture in pictures]))}
    assert_close(backend.run_pictures(pictures)["output0"], evaluate(graph, inputs)["output0"])


def test_a_later_size_takes_pictures_and_tensors_and_the_first_still_runs():
    small, large = segmenter(7, 7), segmenter(7, 13)
    with opened(small) as first:
        with closing(first.at_size(large)) as later:
            assert_right(later, large, 4)
            inputs = random_inputs(large, 2)
            assert_close(later.run(inputs)["output0"], evaluate(large, inputs)["output0"])
            assert_right(first, small)
        assert_right(first, small)


def test_a_much_larger_size_runs_in_smaller_batches():
    with opened(segmenter(4, 4)) as first, closing(first.at_size(segmenter(8, 8))) as later:
        later.make_plans(4, pictures=True)
        assert later.largest_planned(pictures=True) == later.max_batch_size == 2


def test_plans_can_be_made_ahead_of_the_batches_that_need_them(emulator):
    with opened(segmenter(4, 4)) as first, closing(first.at_size(graph := segmenter(3, 5))) as later:
        assert (later.largest_planned(pictures=True), later.largest_planned(pictures=False)) == (1, 0)
        later.make_plans(3, pictures=True)
        assert later.largest_planned(pictures=True) == 4
        with emulator.counting() as launches:
            assert_right(later, graph, 2)
        resizing = 3
        assert len(launches) == len(later.plan(2).launches) + resizing


def test_a_later_size_holds_only_its_own_constants_and_closing_it_frees_everything(emulator):
    with opened(segmenter(4, 4)) as first:
        before = first.device_bytes, emulator.memory_in_use()
        same_area = first.at_size(segmenter(2, 8))
        constant_bytes = first.device_bytes - before[0]
        assert 0 < constant_bytes <= 4 * 8 * 16 < same_area.own_bytes
        same_area.close()

        graph = segmenter(12, 12)
        gone, larger = weakref.ref(graph.inputs[0]), first.at_size(graph)
        assert first.plan(1).arena_bytes < larger.plan(1).arena_bytes / 2
        larger.close()
        del graph, larger
        gc.collect()
        assert gone() is None
        # The lanes shrink only when that halves them.
        assert first.device_bytes - before[0] < 2 * 1.125 * 3 * 12 * 12


def test_a_plan_keeps_to_preferred_kernels_unless_another_is_clearly_faster():
    def cycles(plan):
        return sum(problem.estimates[launch] for problem, launch in plan.choices)

    fastest, loaded = set(), set()
    for size in (160, 8, 120, 20, 90, 40, 60):
        net = Network()
        graph = fuse(net.graph(net.unit(net.unit(net.input(64, size, size), 128, 3), 256, 3)))
        best, problems = planned(graph, 1, normalization=None)
        plan = make_plan(graph, problems, {}, preferred=loaded)
        assert cycles(plan) <= NEW_KERNEL_FACTOR * cycles(best)
        fastest.update(launch.kernel for launch in best.launches)
        loaded.update(launch.kernel for launch in plan.launches)
    assert len(loaded) < len(fastest)


@slow
def test_memory_stays_flat_over_many_sizes(emulator):
    with opened(segmenter(8, 8)) as first:
        used = set()
        for height, width in np.ndindex(5, 5):
            with closing(first.at_size(graph := segmenter(height + 2, width + 2))) as later:
                assert_right(later, graph)
            used.add(emulator.memory_in_use())
        assert len(used) == 1


def test_batches_run_while_a_size_is_planned_and_checked(monkeypatch):
    from convserve.engine.cuda.device.runtime import Gpu
    from convserve.engine.cuda.tuning.planner import Planner

    def after_a_batch_on_another_thread(method):
        def wrapped(*arguments):
            if threading.current_thread() is threading.main_thread():
                pool.submit(assert_right, first, graph).result(timeout=30)
                steps.add(method.__name__)
            return method(*arguments)

        return wrapped

    steps = set()
    with opened(graph := segmenter(4, 4)) as first, ThreadPoolExecutor(1) as pool:
        for owner, name in (Planner, "plans"), (Gpu, "put"), (Gpu, "allocate_pinned"), (CpuBackend, "run"):
            monkeypatch.setattr(owner, name, after_a_batch_on_another_thread(getattr(owner, name)))
        with closing(first.at_size(segmenter(8, 8))) as later:
            later.make_plans(2, pictures=True)
    assert steps == {"plans", "put", "allocate_pinned", "run"}


@slow
def test_busy_lanes_get_right_answers_while_the_arena_and_the_lanes_grow_and_shrink():
    def keep_running():
        while not done.is_set():
            assert_right(first, graph, 2)

    done = threading.Event()
    with opened(graph := segmenter(4, 4), buckets="all") as first, ThreadPoolExecutor(2) as pool:
        running = [pool.submit(keep_running) for _ in range(2)]
        try:
            for side in (10, 14, 18):
                with closing(first.at_size(large := segmenter(side, side))) as later:
                    assert_right(later, large, later.max_batch_size)
        finally:
            done.set()
        for each in running:
            each.result()


def test_the_cpu_computes_one_sample_for_all_of_a_later_sizes_plans(monkeypatch):
    with opened(segmenter(4, 4)) as first:
        samples, run = [], CpuBackend.run
        monkeypatch.setattr(CpuBackend, "run", lambda cpu, xs: samples.extend(xs["input0"]) or run(cpu, xs))
        with closing(first.at_size(segmenter(3, 5))) as later:
            later.make_plans(2, pictures=True)
            later.make_plans(1, pictures=False)
        assert len(samples) == 1


def test_a_wrong_plan_at_a_later_size_is_refused_and_leaves_nothing_behind(emulator):
    with opened(graph := segmenter(6, 6)) as first:
        before = first.device_bytes
        with (
            emulator.inject(corrupt="elementwise"),
            pytest.raises(ModelError, match="disagrees with the CPU"),
        ):
            first.at_size(segmenter(3, 5))
        assert first.device_bytes == before
        assert_right(first, graph)


def test_a_plan_that_mixes_up_rows_at_a_later_size_is_refused(monkeypatch):
    from convserve.engine.cuda.device.lane import Lane

    with opened(segmenter(4, 4)) as first, closing(first.at_size(segmenter(3, 5))) as later:
        stage = Lane.stage_pictures
        monkeypatch.setattr(Lane, "stage_pictures", lambda lane, pictures: stage(lane, pictures[::-1]))
        with pytest.raises(ModelError, match="pictures at batch 2"):
            later.make_plans(2, pictures=True)
        assert later.largest_planned(pictures=True) == 1


@slow
def test_without_memory_a_later_size_is_refused_and_the_others_keep_running(emulator):
    with opened(graph := segmenter(4, 4)) as first:
        with emulator.inject(out_of_memory=True), pytest.raises(ModelError, match="out of memory"):
            first.at_size(segmenter(9, 9))
        assert_right(first, graph)
        with closing(first.at_size(large := segmenter(9, 9))) as later:
            assert_right(later, large)


@slow
def test_the_layers_kept_in_fp32_at_start_up_stay_so():
    def fragile(size):
        net = Network()
        return net.graph(net.conv(overflowing(net, net.unit(net.input(3, size, size), 8, 3))[1], 8))

    with opened(fragile(4), precision="auto") as first, closing(first.at_size(graph := fragile(6))) as later:
        assert later.layer_types == first.layer_types
        assert set(later.layer_types.values()) == {"fp16", "fp32"}
        assert_right(later, graph)


@slow
def test_a_size_that_overflows_on_the_checks_samples_runs_in_fp32(caplog):
    def summing(size):
        net = Network()
        mean = net(ops.GLOBAL_AVERAGE, pointwise(net, net.input(3, size, size), np.ones((8, 3))))
        total = net(ops.Arithmetic("Mul", np.float32([[[[size**2 * 1e3]]]])), mean)
        return net.graph(pointwise(net, total, np.eye(8) * 2**-14))

    with (
        opened(summing(2), UNIT, precision="auto") as first,
        closing(first.at_size(graph := summing(12))) as later,
    ):
        assert (first.precision, later.precision) == ("auto", "fp32")
        assert "at 12x12, so that size runs in fp32" in caplog.text
        assert_right(later, graph, normalization=UNIT)


@slow
def test_an_overflow_at_a_later_size_is_rerun_at_that_size():
    with opened(fails_on_white(8), UNIT, precision="auto") as first:
        for size in (6, 10):  # the second is opened when the network in fp32 already is
            graph, pictures = fails_on_white(size), flat([50, 255], size)
            with closing(first.at_size(graph)) as later:
                assert np.isnan(later.run_for_check(pictures, ["output0"])["output0"][1]).any()
                expected = CpuBackend(graph, UNIT, 2).run_pictures(pictures)["output0"]
                assert_close(later.run_pictures(pictures)["output0"], expected)
    assert first.device_bytes == 0


@slow
def test_an_int8_network_stays_int8_and_shares_its_weights():
    def quantized(height, width):
        net = QuantizedNetwork()
        return net.graph(net.through_bytes(net.unit(net.unit(net.input(16, height, width), 32, 3), 16)))

    with opened(quantized(6, 6), None) as first:
        before = first.device_bytes
        with closing(first.at_size(graph := quantized(5, 7))) as later:
            assert "int8" in later.layer_types.values()
            assert first.device_bytes == before
            inputs = random_inputs(graph, 2)
            np.testing.assert_array_equal(later.run(inputs)["output0"], evaluate(graph, inputs)["output0"])


@slow
def test_the_gpu_decodes_jpegs_for_a_later_size():
    file, preprocessing = save(scene(np.random.default_rng(0), 30, 50)), recipe((9, 15))
    with opened(segmenter(4, 4), jpeg="device") as first, closing(first.at_size(segmenter(9, 15))) as later:
        picture = prepare_for_device(file, preprocessing, later.picture_factory).picture
        assert picture.is_jpeg
        decoded = later.run_pictures([Picture(by_pillow(file, preprocessing))])
        np.testing.assert_array_equal(later.run_pictures([picture])["output0"], decoded["output0"])
