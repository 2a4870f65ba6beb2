"""Fetching parts of a result that has stayed on the device, against float64."""

from contextlib import contextmanager

import numpy as np
import pytest

from convserve.engine.cuda import layout
from convserve.engine.graph import Value
from convserve.engine.held import HostResult
from tests.engine.cuda.harness import FP32_TOLERANCE, assert_close, open_gpu

STORED = pytest.mark.parametrize(("dtype", "channels"), [("float16", 32), ("float16", 1), ("float32", 51)])


@contextmanager
def held_on_both(device, array):
    """The array as the kernels hold it, with junk in its padding and after a smaller batch, and as the host does."""
    from convserve.engine.cuda.device.held import DeviceResult
    from convserve.engine.cuda.device.runtime import Allocations

    stored = layout.to_storage(array)
    stored[..., array.shape[1] :] = 77
    value = Value("x", (1, *array.shape[1:]), array.dtype.name)
    with open_gpu(device) as gpu, gpu.active():
        result, address = DeviceResult(Allocations(gpu), gpu.stream), gpu.put(stored.ravel().view(np.uint8))
        for count in 1, len(array):
            result.hold(value, address, count)
            gpu.stream.finish()
        gpu.stream.fill(address, 0xFF, stored.nbytes)  # as the next batch overwrites the arena
        yield result, HostResult(array.astype(np.float32))


@STORED
def test_the_columns_of_chosen_anchors_are_exact(device, dtype, channels):
    random = np.random.default_rng(0)
    array = random.normal(size=(3, channels, 70)).astype(dtype)
    with held_on_both(device, array) as results:
        for count in 0, 2, 300:
            samples, anchors = random.integers(3, size=count), random.integers(70, size=count)
            expected = [array[sample, :, anchor] for sample, anchor in zip(samples, anchors, strict=True)]
            for result in results:
                actual = result.columns(samples, anchors)
                np.testing.assert_array_equal(actual, np.reshape(expected, (count, channels)))


@STORED
def test_each_window_has_its_own_weighted_sum_of_its_own_sample(device, dtype, channels):
    random = np.random.default_rng(0)
    array = random.normal(size=(3, channels, 19, 23)).astype(dtype)
    samples = np.array([2, 0, 1, 2, 2])
    windows = np.array([[0, 0, 23, 19], [22, 18, 23, 19], [3, 5, 20, 6], [7, 0, 8, 19], [4, 2, 21, 18]])
    weights = random.normal(size=(5, channels)).astype(np.float32)
    expected = [
        np.tensordot(np.float64(own), np.float64(array[sample]), 1)[top:bottom, left:right].ravel()
        for sample, own, (left, top, right, bottom) in zip(samples, weights, windows, strict=True)
    ]
    with held_on_both(device, array) as results:
        for result in results:
            assert result.weighted_sums(samples[:0], weights[:0], windows[:0]).size == 0
            actual = result.weighted_sums(samples, weights, windows)
            assert_close(actual, np.concatenate(expected), tolerance=FP32_TOLERANCE)


def test_an_index_outside_the_result_never_reaches_a_kernel(gpu):
    one, weights = np.array([1]), np.ones((1, 8), np.float32)
    with held_on_both(gpu, np.ones((2, 8, 3, 5), np.float16)) as (result, _):
        for sample, anchor in (2, 0), (0, 15), (0, -1):
            with pytest.raises(IndexError):
                result.columns(sample * one, anchor * one)
        for window in [0, 0, 6, 3], [0, 0, 5, 4], [-1, 0, 5, 3]:
            with pytest.raises(IndexError):
                result.weighted_sums(one, weights, np.array([window]))
