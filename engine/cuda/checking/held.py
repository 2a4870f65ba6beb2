"""Compiles and checks the kernels that fetch parts of a held result. No plan has them, so no other check does."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from convserve.engine.cuda import layout
from convserve.engine.cuda.checking.check import CheckFailed
from convserve.engine.cuda.device.held import DeviceResult
from convserve.engine.cuda.device.runtime import Allocations, Gpu
from convserve.engine.graph import Graph, Value
from convserve.engine.held import EXTRA_COLUMNS, HeldResult, HostResult
from convserve.engine.ops import Array

_MAP = 19, 23
"""More pixels than a block has threads."""
_SAMPLES = np.array([2, 0, 1, 2])
_ANCHORS = np.array([436, 0, 7, 200])
_WINDOWS = np.array([[0, 0, 23, 19], [22, 18, 23, 19], [3, 5, 20, 6], [7, 2, 9, 17]])


def prepare_held_kernels(graph: Graph, gpu_index: int, check: bool) -> None:
    """Runs them once if the graph needs them, so that no request waits for the compiler.

    With `check`, raises CheckFailed if they differ from the host. The values are small integers, whose sums are exact.
    """
    if EXTRA_COLUMNS not in graph.extras:
        return
    random, channels = np.random.default_rng(0), graph.extras[EXTRA_COLUMNS].shape[1]
    maps = random.integers(-8, 9, (3, channels, *_MAP)).astype(np.float32)
    weights = random.integers(-8, 9, (len(_SAMPLES), channels)).astype(np.float32)
    columns = maps.reshape(len(maps), channels, -1)
    with closing(Gpu(gpu_index)) as gpu, gpu.active():
        wrong = {
            "anchor_columns": _differ([each.columns(_SAMPLES, _ANCHORS) for each in _held(gpu, columns)]),
            "mask_logits": _differ(
                [each.weighted_sums(_SAMPLES, weights, _WINDOWS) for each in _held(gpu, maps)]
            ),
        }
    if check and (kernels := [name for name, differs in wrong.items() if differs]):
        raise CheckFailed(
            f"cuda:{gpu_index} disagrees with the CPU in {' and '.join(kernels)}, after the network. "
            "Use --device cpu, or --no-check to run it anyway."
        )


def _held(gpu: Gpu, array: Array) -> Iterator[HeldResult]:
    """The array on the host, and then on the GPU in each float type, since a later input size may take the other."""
    yield HostResult(array)
    shape = (1, *array.shape[1:])
    for value in Value("held", shape, "float16"), Value("held", shape, "float32"):
        stored = layout.to_storage(array.astype(value.dtype))
        result = DeviceResult(Allocations(gpu), gpu.stream)
        result.hold(value, gpu.put(stored.ravel().view(np.uint8)), len(array))
        gpu.stream.finish()
        yield result


def _differ(arrays: list[Array]) -> bool:
    return not all(np.array_equal(arrays[0], other) for other in arrays[1:])
