from itertools import combinations

import numpy as np
import pytest

from convserve.engine import devices
from convserve.engine.cuda.kernels.structs import divisor
from convserve.engine.cuda.launch import fill_struct
from convserve.engine.cuda.passes import fuse
from convserve.engine.cuda.planning.arena import ALIGNMENT, Lifetime, place
from convserve.engine.cuda.planning.plan import make_plan
from convserve.engine.cuda.source import struct_type
from convserve.engine.errors import ModelError
from tests.engine.cuda.networks import IMAGENET, Network, planned, resnet50

hypothesis = pytest.importorskip("hypothesis")
given, settings, st = hypothesis.given, hypothesis.settings, pytest.importorskip("hypothesis.strategies")

lifetimes = st.builds(
    lambda size, a, b: Lifetime(size, min(a, b), max(a, b)), st.integers(1, 5000), *[st.integers(0, 9)] * 2
)


@settings(derandomize=True, deadline=None)
@given(st.lists(lifetimes, max_size=20))
def test_buffers_that_live_together_never_share_memory(buffers):
    offsets = place(dict(enumerate(buffers)))
    assert all(offset % ALIGNMENT == 0 for offset in offsets.values())
    for (i, a), (j, b) in combinations(enumerate(buffers), 2):
        if max(a.first, b.first) <= min(a.last, b.last):
            assert offsets[i] + a.size <= offsets[j] or offsets[j] + b.size <= offsets[i]


def test_memory_is_reused_once_its_last_reader_has_run():
    assert place({"a": Lifetime(512, 0, 1), "b": Lifetime(256, 1, 2), "c": Lifetime(512, 2, 3)}) == {
        "a": 0,
        "b": 512,
        "c": 0,
    }


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.integers(0, 2**31 - 1), st.integers(1, 2**31 - 1))
def test_a_divisor_divides_exactly_in_32_bits(n, value):
    by = divisor(value)
    assert by["multiplier"] < 2**32
    for dividend in (n, n // value * value, max(n // value * value - 1, 0)):
        assert ((dividend * by["multiplier"] >> 32) + dividend) % 2**32 >> by["shift"] == dividend // value


def test_parameters_are_laid_out_as_the_source_declares_them():
    fields = struct_type("gather", "Source").fields
    assert {name: offset for name, (_, offset) in fields.items()} == {
        "data": 0,
        "pixels": 8,
        "spacing": 20,
        "is_float": 24,
        "first": 28,
        "length": 32,
        "quantization": 36,
    }
    assert struct_type("gather", "Params").fields["fill"][0] == np.float32


def test_a_missing_parameter_is_an_error():
    with pytest.raises(TypeError, match="shift"):
        fill_struct(struct_type("pool", "Divisor"), {"value": 1, "multiplier": 1}, None)


def test_a_block_is_not_fused_over_a_value_that_is_needed_elsewhere():
    net = Network()
    hidden = net.unit(net.input(16, 8, 8), 32)
    y = net.conv(net.depthwise(hidden), 16)

    def longest_span(*outputs):
        return max(
            len(problem.span) for problem in planned(fuse(net.graph(*outputs)), 1, normalization=None)[1]
        )

    assert (longest_span(y), longest_span(y, hidden)) == (3, 2)


def test_no_candidate_needs_more_shared_memory_than_the_card_has():
    problems = planned(fuse(resnet50()), 8, sm=75)[1]
    assert max(launch.shared_bytes for problem in problems for launch in problem.estimates) <= 64 * 1024


@pytest.mark.parametrize("verdict", [None, "wrong", "spills", 2.0, 0.5])
def test_only_a_winning_time_selects_a_candidate_on_trial(verdict):
    graph = fuse(resnet50())
    untimed, problems = planned(graph, 64)
    assert any(next(iter(problem.estimates)).needs_timing for problem in problems)
    assert not any(launch.needs_timing for launch in untimed.launches)

    timings = {
        problem.key(launch): verdict if launch.needs_timing else 1.0
        for problem in problems
        for launch in problem.estimates
        if verdict or not launch.needs_timing
    }
    assert any(launch.needs_timing for launch in make_plan(graph, problems, timings).launches) == (
        verdict == 0.5
    )


def test_a_batch_too_large_to_index_is_refused():
    with pytest.raises(ModelError, match=r"batch of 4096 is too large.*at most 2673"):
        devices.plan(resnet50(), IMAGENET, 4096)


def test_no_candidate_has_a_grid_that_cuda_would_refuse():
    net = Network()
    graph = fuse(net.graph(net.unit(net.depthwise(net.input(8, 530_000, 1), (3, 1)), 8)))
    grids = [
        launch.grid for problem in planned(graph, 1, normalization=None)[1] for launch in problem.estimates
    ]
    assert max(max(grid[1:], default=1) for grid in grids) <= 65535
