"""The CPU's rewrites remove what they are for, and change no answer."""

from itertools import permutations

import numpy as np
import onnxruntime
import pytest

from convserve.engine import ops
from convserve.engine.cpu.backend import CpuBackend
from convserve.engine.cpu.passes import optimize
from convserve.engine.tracer import Tracer
from convserve.engine.window import Window
from tests.engine.cuda.reference import evaluate
from tests.engine.test_cpu import assert_equal, normal

SILU = ops.Activation("SiLU")


def conv(inputs, outputs, side=1, groups=1, bias=True):
    weight = normal(outputs, inputs // groups, side, side) / (side * inputs**0.5)
    window = Window((side, side), padding=(side // 2,) * 4)
    return ops.Conv(weight, normal(outputs) if bias else None, window, groups)


def channels(*bounds, rows=range(6)):
    return ops.Slice((range(1), range(*bounds), rows, range(4)))


def types_after_optimizing(graph):
    """The op types that are left, once the backend has given the answers of the graph as it was."""
    inputs = {x.name: normal(2, *x.shape[1:], seed=index) for index, x in enumerate(graph.inputs)}
    actual, expected = CpuBackend(graph, None, 2).run(inputs), evaluate(graph, inputs)
    for name in graph.outputs:
        assert_equal(actual[name], expected[name])
    return [node.op.type for node in optimize(graph).nodes]


def split_network(first, slices, also_returned=()):
    tracer = Tracer()
    values = {"conv": tracer.apply("conv", first, tracer.input("x", (1, 8, 6, 4)))}
    values["activated"] = tracer.apply("activation", SILU, values["conv"])
    parts = {
        f"part{index}": tracer.apply("slice", op, values["activated"]) for index, op in enumerate(slices)
    }
    return tracer.graph(parts | {name: values[name] for name in also_returned})


@pytest.mark.parametrize("first", [conv(8, 24), conv(8, 24, 3, bias=False)], ids=["1x1", "3x3"])
def test_a_convolution_that_is_only_split_becomes_one_for_each_part(first):
    graph = split_network(first, [channels(0, 7), channels(8, 24)])
    assert types_after_optimizing(graph) == ["Conv2D", "SiLU"] * 2


@pytest.mark.parametrize(
    "graph",
    [
        split_network(conv(8, 24), [channels(0, 16), channels(8, 24)]),
        split_network(conv(8, 24), [channels(0, 8), channels(8, 24, 2)]),
        split_network(conv(8, 24), [channels(0, 8), channels(8, 24, rows=range(3))]),
        split_network(conv(8, 24, groups=2), [channels(0, 8), channels(8, 24)]),
        split_network(conv(8, 24), [channels(0, 8), channels(8, 24)], ["conv"]),
        split_network(conv(8, 24), [channels(0, 8), channels(8, 24)], ["activated"]),
    ],
    ids=["overlapping", "stepped", "cropped", "grouped", "convolution returned", "activation returned"],
)
def test_any_other_sliced_convolution_is_computed_once(graph):
    assert types_after_optimizing(graph) == ["Conv2D", "SiLU", "Slice", "Slice"]


def pyramid(resize, last, enlarged_first=True):
    tracer = Tracer()
    coarse, fine = tracer.input("coarse", (1, 16, 3, 2)), tracer.input("fine", (1, 8, *resize.size))
    parts = [tracer.apply("resize", resize, coarse), fine][:: 1 if enlarged_first else -1]
    return tracer.graph({"y": tracer.apply("conv", last, tracer.apply("concat", ops.Concat(1), *parts))})


@pytest.mark.parametrize("enlarged_first", [True, False])
@pytest.mark.parametrize("size", [(6, 4), (7, 5)])
def test_an_enlarged_part_of_a_concatenation_is_convolved_while_it_is_small(size, enlarged_first):
    graph = pyramid(ops.Resize(size, "nearest", "asymmetric", "floor"), conv(24, 8), enlarged_first)
    assert "Concat" not in types_after_optimizing(graph)
    assert sum(node.macs for node in optimize(graph).nodes) == 8 * (16 * 3 * 2 + 8 * size[0] * size[1])


@pytest.mark.parametrize(
    ("mode", "last"),
    [("linear", conv(24, 8)), ("nearest", conv(24, 8, 3)), ("nearest", conv(24, 8, groups=2))],
    ids=["interpolated", "3x3", "grouped"],
)
def test_any_other_concatenation_stays(mode, last):
    assert types_after_optimizing(pyramid(ops.Resize((6, 4), mode), last)) == ["Resize", "Concat", "Conv2D"]


SCALE = ops.Arithmetic("Mul", np.full((1, 1, 1, 1), -1.5, np.float32))
SHIFT = ops.Arithmetic("Add", normal(1, 8, 1, 1), constant_first=True)
NORM = ops.BatchNorm(normal(8), normal(8, seed=1), normal(8, seed=2), 1 + normal(8, seed=3) ** 2)


def chain(*layers, also_returned=None, shape=(1, 8, 6, 4)):
    tracer = Tracer()
    values = [tracer.input("x", shape)]
    for op in layers:
        values.append(tracer.apply("layer", op, values[-1]))
    return tracer.graph({"y": values[-1]} | ({"inner": values[also_returned]} if also_returned else {}))


@pytest.mark.parametrize(
    ("graph", "types"),
    [
        (chain(SCALE, SHIFT, NORM, SCALE), "BatchNorm2D"),
        (chain(SILU, SCALE, SHIFT, conv(8, 5, bias=False)), "SiLU Conv2D"),
        (chain(SHIFT, ops.Conv(normal(5, 8, 2, 2), normal(5), Window((2, 2)))), "Conv2D"),
        (chain(SCALE, SHIFT, conv(8, 5, 3)), "BatchNorm2D Conv2D"),
        (chain(SCALE, SHIFT, conv(8, 6, groups=2)), "BatchNorm2D Conv2D"),
        (chain(SCALE, SHIFT, conv(8, 5), also_returned=1), "Mul Conv2D"),
        (chain(SCALE, SHIFT, conv(8, 5), also_returned=2), "BatchNorm2D Conv2D"),
        (chain(SCALE, ops.Arithmetic("Add", normal(1, 8, 6, 1)), conv(8, 5)), "Mul Add Conv2D"),
        (chain(SCALE, SHIFT, shape=(1, 1, 6, 4)), "Mul Add"),
    ],
    ids=[
        "merged",
        "1x1",
        "2x2",
        "padded",
        "grouped",
        "first returned",
        "both returned",
        "by row",
        "broadcast",
    ],
)
def test_scales_and_shifts_are_merged_and_folded_into_the_next_convolution(graph, types):
    assert types_after_optimizing(graph) == types.split()


def test_a_batch_of_large_activations_runs_in_parts_unless_its_results_are_large(monkeypatch):
    monkeypatch.setattr("convserve.engine.cpu.backend.available_cores", lambda: 1)
    x, runs, run = normal(5, 8, 256, 256), [], onnxruntime.InferenceSession.run
    monkeypatch.setattr(
        onnxruntime.InferenceSession, "run", lambda *a: runs.append(len(a[2]["input0"])) or run(*a)
    )
    for last, rows in (ops.Reduce("Max", (2, 3)), [3, 2]), (SILU, [5]):
        graph = chain(SCALE, last, shape=(1, 8, 256, 256))
        assert_equal(CpuBackend(graph, None, 5).run({"x": x})["y"], evaluate(graph, {"x": x})["y"])
        assert runs == rows
        runs.clear()


def test_a_transposition_is_the_same_in_one_move_or_two():
    tracer = Tracer()
    x = tracer.input("x", (1, 2, 3, 4, 5, 6))
    orders = [(0, *order) for order in permutations(range(1, 6))]
    types_after_optimizing(
        tracer.graph({str(each): tracer.apply("t", ops.Transpose(each), x) for each in orders})
    )
