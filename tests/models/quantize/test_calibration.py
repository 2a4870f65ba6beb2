"""The steps that change weights, each against the float network that it starts from."""

from dataclasses import replace

import numpy as np
import pytest

from convserve.engine.cpu.backend import CpuBackend
from convserve.engine.ops import Conv, Linear
from convserve.engine.tracer import Tracer
from convserve.engine.window import Window
from convserve.models.formats.readers import read_checkpoint
from convserve.models.quantize.equalization import equalize, scalable_groups
from convserve.models.quantize.folding import fold_into_convolutions
from convserve.models.quantize.ranges import Histogram
from convserve.models.quantize.weights import InputStatistics, round_weights
from tests.models.checkpoints import save_tiny_resnet
from tests.models.onnx.files import normal, save


def run(graph, x):
    return CpuBackend(graph, None, len(x)).run({graph.inputs[0].name: x})


def test_folding_and_equalising_change_neither_outputs_nor_pooled_features(tmp_path):
    graph = read_checkpoint(save_tiny_resnet(tmp_path / "timm")).graph
    graph = replace(graph, outputs={**graph.outputs, "pooled": graph.find("global_pool")})
    folded = fold_into_convolutions(graph)
    assert "BatchNorm2D" not in {node.op.type for node in folded.nodes}
    peaks = {value: np.exp(2 * normal(1, value.shape[1])) for value in folded.values.values()}
    equalized = equalize(folded, peaks)
    assert any(folded.find("layer1.1.act3") in group for group in scalable_groups(folded))
    assert not np.allclose(equalized.nodes[0].op.weight, folded.nodes[0].op.weight, rtol=0.1)
    x = normal(3, 3, 32, 32)
    for name, expected in run(graph, x).items():
        np.testing.assert_allclose(run(equalized, x)[name], expected, rtol=1e-4, atol=1e-4)


def test_constants_for_each_channel_are_folded_and_others_stay(tmp_path):
    body = "a = Conv(x, weight) b = Mul(a, gain) c = Add(b, shift) y = Add(c, table)"
    constants = {"weight": normal(4, 4, 1, 1), "gain": normal(4, 1, 1), "shift": 2.0, "table": normal(6, 5)}
    graph = read_checkpoint(save(tmp_path, body, **constants)).graph
    folded, x = fold_into_convolutions(graph), normal(2, 4, 6, 5)
    assert [node.op.type for node in folded.nodes] == ["Conv2D", "Add"]
    np.testing.assert_allclose(run(folded, x)["y"], run(graph, x)["y"], atol=1e-5)


@pytest.mark.parametrize(
    "op",
    [
        Conv(normal(8, 160, 3, 3), None, Window((3, 3), padding=(1, 1, 1, 1))),
        Conv(normal(8, 80, 3, 2), normal(8), Window((3, 2), (2, 1), (2, 0, 1, 1), (2, 3)), groups=2),
        Linear(normal(8, 12), normal(8)),
    ],
    ids=["several blocks", "grouped, strided and dilated", "linear"],
)
def test_weights_lose_less_than_by_rounding_each_to_its_nearest_level(op):
    """The inputs are correlated and have a mean, as activations do."""
    x = 1 + normal(12, 1, 12, 12).cumsum(axis=3) + normal(12, 160, 12, 12) / 4

    def outputs(op):
        tracer = Tracer()
        y = tracer.apply("layer", replace(op, weight_scales=None), tracer.input("x", (1, *x.shape[1:])))
        return run(tracer.graph({"y": y}), x[8:])["y"]

    statistics = InputStatistics(op)
    for photo in x[:8]:
        statistics.add(photo[None])
    rounded = round_weights(op, statistics)
    scales = rounded.weight_scales.reshape(-1, *[1] * (op.weight.ndim - 1))
    np.testing.assert_array_equal(rounded.integer_weight() * scales, rounded.weight)
    nearest = replace(op, weight=np.rint(op.weight / scales) * scales)
    error, plain_error = (np.square(outputs(each) - outputs(op)).mean() for each in (rounded, nearest))
    assert error < plain_error / 2


def test_a_range_clips_a_long_tail_and_keeps_zero_exact():
    values = np.random.default_rng(0).laplace(1, 1, 2_000_000).astype(np.float32)
    histogram = Histogram()
    histogram.add(values)
    best = histogram.best_rounding()

    def error(scale, zero_point):
        return np.square(
            ((np.rint(values / scale) + zero_point).clip(0, 255) - zero_point) * scale - values
        ).mean()

    full = np.ptp(values) / 255
    assert error(best.scale, best.zero_point) < 0.9 * error(full, round(-values.min() / full))
