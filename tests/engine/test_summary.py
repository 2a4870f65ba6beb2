from dataclasses import asdict

import numpy as np
import pytest

from convserve.engine import ops
from convserve.engine.errors import InputError
from convserve.engine.reports.summary import summarize
from convserve.engine.tracer import Tracer
from convserve.engine.window import Window


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.fixture
def graph():
    tracer = Tracer()
    x = tracer.input("input", (1, 3, 256, 256))
    x = tracer.apply("conv", ops.Conv(ones(8, 3, 4, 4), None, Window((4, 4), (4, 4))), x)
    x = tracer.apply("bn", ops.BatchNorm(ones(8), ones(8), ones(8), ones(8)), x)
    x = tracer.apply("flatten", ops.Reshape((1, 8 * 64 * 64)), x)
    return tracer.graph({"logits": tracer.apply("fc", ops.Linear(ones(10, 8 * 64 * 64), ones(10)), x)})


def test_totals_count_moving_statistics_as_not_trainable(graph):
    summary = asdict(summarize(graph))
    assert [layer["name"] for layer in summary["layers"]] == ["conv", "bn", "fc"]
    assert summary.pop("layers")[0] == {
        "compute_type": "fp32",
        "name": "conv",
        "type": "Conv2D",
        "input_shapes": [[1, 3, 256, 256]],
        "output_shape": [1, 8, 64, 64],
        "params": 384,
        "macs": 384 * 64 * 64,
        "trainable_params": 384,
        "non_trainable_params": 0,
    }
    assert summary == {
        "cut": None,
        "total_params": 384 + 32 + 327_690,
        "trainable_params": 384 + 16 + 327_690,
        "non_trainable_params": 16,
        "macs": 384 * 64 * 64 + 327_680,
        "size_mb": {"input": 0.75, "forward_backward": 0.5, "params": 1.25, "total": 2.5},
    }


def test_each_row_tells_trainable_parameters_from_moving_statistics(graph):
    rows = [(x.params, x.trainable_params, x.non_trainable_params) for x in summarize(graph).layers]
    assert rows == [(384, 384, 0), (32, 16, 16), (327_690, 327_690, 0)]


def test_a_model_without_statistics_prints_no_columns_for_them(graph):
    lines = str(summarize(graph.ending_at({"y": graph.nodes[0].output}))).splitlines()
    assert lines[1].split()[-4:] == ["Param", "#", "MACs", "Compute"]


def test_the_batch_size_scales_shapes_and_sizes_but_not_macs(graph):
    summary = summarize(graph, 4)
    assert summary.layers[-1].output_shape == [4, 10]
    assert (summary.size_mb.input, summary.size_mb.forward_backward, summary.size_mb.params) == (3, 2, 1.25)
    assert summary.macs == summarize(graph).macs
    with pytest.raises(InputError, match="at least 1"):
        summarize(graph, 0)


def test_a_shared_tensor_counts_once_even_transposed():
    weight, tracer = ones(4, 6), Tracer()
    x = tracer.apply("encode", ops.Linear(weight, None), tracer.input("x", (1, 6)))
    x = tracer.apply("decode", ops.Linear(weight.T, None), x)
    x = tracer.apply("equal", ops.Linear(weight.copy(), None), x)
    summary = summarize(tracer.graph({"y": x}))
    assert [layer.params for layer in summary.layers] == [24, 0, 24]
    assert (summary.total_params, summary.macs) == (48, 72)


def test_it_prints_as_a_table(graph):
    summary = summarize(graph)
    lines = [" ".join(line.split()) for line in str(summary).splitlines()]
    assert repr(summary) == str(summary)
    assert lines[1] == "Layer (type) Input Shape Output Shape Param # Trainable Statistics MACs Compute"
    assert lines[3] == "conv (Conv2D) [[1, 3, 256, 256]] [1, 8, 64, 64] 384 384 1,572,864 fp32"
    assert lines[4] == "bn (BatchNorm2D) [[1, 8, 64, 64]] [1, 8, 64, 64] 32 16 16 0 fp32"
    assert {"Total params: 328,106", "Non-trainable params: 16", "Params size (MB): 1.25"} <= set(lines)
