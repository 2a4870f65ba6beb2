"""The CPU backend against numpy in float64, element by element."""

import itertools
import math
import tempfile
from typing import get_args

import numpy as np
import pytest
from PIL import Image

from convserve.engine import ops
from convserve.engine.cpu.backend import CpuBackend
from convserve.engine.errors import InputError, ModelError
from convserve.engine.pictures import Crop, Normalization, Picture
from convserve.engine.tracer import Tracer
from convserve.engine.window import Window
from tests.engine.selection_cases import assert_selected, case, every_case

NORMALIZATION = Normalization((0.1, 0.2, 0.3), (0.5, 0.6, 0.7))


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def run(chain, *arrays):
    tracer = Tracer()
    values = [tracer.input(f"x{index}", (1, *array.shape[1:])) for index, array in enumerate(arrays)]
    feeds = {value.name: array for value, array in zip(values, arrays, strict=True)}
    for op in chain if isinstance(chain, list) else [chain]:
        values = [tracer.apply("layer", op, *values)]
    result = CpuBackend(tracer.graph({"y": values[0]}), None, 8).run(feeds)["y"]
    assert result.shape[1:] == values[0].shape[1:]
    return result


def assert_equal(actual, expected):
    assert (actual.dtype, actual.shape) == (np.float32, expected.shape)
    np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-5, equal_nan=False)


def taps(x, window, size, padding):
    """[taps, batch, channels, *size]: what each tap sees. Past the padding, that is NaN."""
    top, left, bottom, right = window.padding
    x = np.pad(x.astype(float), [(0, 0), (0, 0), (top, bottom), (left, right)], constant_values=padding)
    x = np.pad(x, [(0, 0), (0, 0), (0, 9), (0, 9)], constant_values=np.nan)
    (dy, dx), (sy, sx) = window.dilation, window.stride
    offsets = itertools.product(*map(range, window.size))
    return np.stack([x[..., i * dy :: sy, j * dx :: sx][..., : size[0], : size[1]] for i, j in offsets])


WINDOWS = [
    Window((1, 1)),
    Window((3, 3), (2, 2), (1, 1, 1, 1)),
    Window((3, 2), (1, 3), (2, 0, 1, 1)),
    Window((2, 3), (3, 2), (1, 3, 2, 0), (3, 2)),
]


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("window", WINDOWS)
def test_convolution(window, groups):
    x, weight, bias = normal(3, 4, 9, 8), normal(8, 4 // groups, *window.size), normal(8)
    size = window.positions(9, 8)
    seen = taps(x, window, size, 0).reshape(window.taps, 3, groups, -1, *size)
    expected = np.einsum("tngchw,goct->ngohw", seen, weight.reshape(groups, 8 // groups, -1, window.taps))
    expected = expected.reshape(3, 8, *size) + bias[:, None, None]
    assert_equal(run(ops.Conv(weight, bias, window, groups), x), expected)


@pytest.mark.parametrize("extra", [(0, 0), (1, 0), (2, 3)])
@pytest.mark.parametrize("window", WINDOWS)
def test_transposed_convolution(window, extra):
    x, weight, bias = normal(2, 4, 5, 4), normal(4, 3, *window.size), normal(6)
    (sy, sx), (dy, dx), (top, left, bottom, right) = window.stride, window.dilation, window.padding
    full = np.zeros((2, 6, 4 * sy + window.span[0] + extra[0], 3 * sx + window.span[1] + extra[1]))
    for channel, i, j in np.ndindex(4, *window.size):
        target = full[:, channel // 2 * 3 :, i * dy :: sy, j * dx :: sx][:, :3, :5, :4]
        target += x[:, channel, None] * weight[channel, :, i, j, None, None]
    expected = full[..., top : full.shape[2] - bottom, left : full.shape[3] - right] + bias[:, None, None]
    assert_equal(run(ops.ConvTranspose(weight, bias, window, 2, extra), x), expected)


@pytest.mark.parametrize(("kind", "count_padding"), [("Max", False), ("Avg", False), ("Avg", True)])
@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("window", WINDOWS[1:])
def test_pooling(window, ceil_mode, kind, count_padding):
    x = normal(2, 3, 10, 9) - 3
    seen = taps(x, window, window.positions(10, 9, ceil_mode), 0 if count_padding else np.nan)
    expected = (np.nanmax if kind == "Max" else np.nanmean)(seen, axis=0)
    assert_equal(run(ops.Pool(kind, window, ceil_mode, count_padding), x), expected)


def test_zeros_padded_before_a_max_pool_take_part_in_it():
    x = -np.ones((1, 1, 2, 2), np.float32)
    chain = [ops.Pad(((0, 0), (0, 0), (1, 1), (1, 1))), ops.Pool("Max", Window((2, 2), (2, 2)))]
    assert_equal(run(chain, x), np.zeros((1, 1, 2, 2)))


ACTIVATIONS = {
    "ReLU": lambda x: np.maximum(x, 0),
    "Clip": lambda x: np.clip(x, 0.25, 0.5),
    "LeakyReLU": lambda x: np.where(x < 0, x / 4, x),
    "ELU": lambda x: np.where(x < 0, np.expm1(x) / 4, x),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Hardsigmoid": lambda x: np.clip(x / 4 + 0.5, 0, 1),
    "Hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "SiLU": lambda x: x / (1 + np.exp(-x)),
    "GELU": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "GELUTanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "Tanh": np.tanh,
    "Softplus": lambda x: np.log1p(np.exp(x)),
    "Mish": lambda x: x * np.tanh(np.log1p(np.exp(x))),
    "Sin": np.sin,
    "Cos": np.cos,
    "Erf": np.vectorize(math.erf),
    "Exp": np.exp,
    "Log": np.log,
    "Sqrt": np.sqrt,
    "Abs": np.abs,
}


@pytest.mark.parametrize("function", get_args(ops.Function))
def test_activation(function):
    x = 4 * normal(2, 100)
    x = np.abs(x) if function in ("Log", "Sqrt") else x
    assert_equal(run(ops.Activation(function, 0.25, 0.5), x), ACTIVATIONS[function](x.astype(float)))


OPERATORS = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Max": np.maximum,
    "Min": np.minimum,
    "Pow": np.power,
    "PReLU": lambda x, slope: np.where(x < 0, x * slope, x),
}


@pytest.mark.parametrize("operator", get_args(ops.Operator))
def test_arithmetic_broadcasts_both_ways(operator):
    a, b, reference = normal(3, 4, 1), normal(3, 1, 5), OPERATORS[operator]
    a = np.abs(a) if operator == "Pow" else a
    assert_equal(run(ops.Arithmetic(operator), a, b), reference(a, b))
    assert_equal(run(ops.Arithmetic(operator, b[:1]), a), reference(a, b[:1]))
    assert_equal(run(ops.Arithmetic(operator, a[:1], constant_first=True), b), reference(a[:1], b))


X = normal(3, 4, 5, 6)
SCALE, BIAS, MATRIX = normal(4, seed=1), normal(4, seed=2), normal(4, 6)
WIDTHS = ((0, 0), (1, 0), (2, 7), (0, 3))


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def affine(x):
    return x * SCALE[:, None, None] + BIAS[:, None, None]


@pytest.mark.parametrize(
    ("op", "reference"),
    [
        (ops.Linear(MATRIX, BIAS), lambda x: x @ MATRIX.T + BIAS),
        (
            ops.BatchNorm(SCALE, BIAS, BIAS, SCALE**2, 0.1),
            lambda x: affine((x - BIAS[:, None, None]) / np.sqrt(SCALE**2 + 0.1)[:, None, None]),
        ),
        (
            ops.LayerNorm(SCALE, BIAS, 1, 0.1),
            lambda x: affine((x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 0.1)),
        ),
        (ops.GLOBAL_AVERAGE, lambda x: x.mean((2, 3), keepdims=True)),
        (ops.Reduce("Max", (2, 3)), lambda x: x.max((2, 3), keepdims=True)),
        (ops.Reduce("Avg", (1, 3)), lambda x: x.mean((1, 3), keepdims=True)),
        (ops.Reduce("Max", (1,)), lambda x: x.max(1, keepdims=True)),
        (ops.Softmax(1), lambda x: softmax(x, 1)),
        (ops.Softmax(3, log=True), lambda x: np.log(softmax(x, 3))),
        (ops.Resize((10, 18), "nearest"), lambda x: x.repeat(2, 2).repeat(3, 3)),
        (ops.Resize((5, 3), "linear"), lambda x: (x[..., ::2] + x[..., 1::2]) / 2),
        (ops.Resize((3, 2), "linear", "align_corners"), lambda x: x[..., ::2, ::5]),
        (ops.Resize((2, 3), "nearest", "asymmetric", "floor", (0.5, 0.5)), lambda x: x[..., :4:2, ::2]),
        (ops.Reshape((1, 20, 6)), lambda x: x.reshape(3, 20, 6)),
        (ops.Transpose((0, 2, 3, 1)), lambda x: x.transpose(0, 2, 3, 1)),
        (ops.Slice((range(1), range(1, 3), range(4, -1, -2), range(6))), lambda x: x[:, 1:3, ::-2]),
        (ops.Pad(WIDTHS, value=2), lambda x: np.pad(x, WIDTHS, constant_values=2)),
        *(
            (ops.Pad(WIDTHS, how), lambda x, how=how: np.pad(x, WIDTHS, how))
            for how in ("reflect", "edge", "wrap")
        ),
    ],
    ids=lambda value: value.type if isinstance(value, ops.Op) else "",
)
def test_other_ops(op, reference):
    assert_equal(run(op, X), reference(X.astype(float)))


def test_concatenation():
    assert_equal(run(ops.Concat(2), X, X[:, :, :2]), np.concatenate([X, X[:, :, :2]], 2))


@pytest.fixture(scope="module")
def network():
    tracer = Tracer()
    x = tracer.input("input", (1, 3, 16, 16))
    y = tracer.apply("conv", ops.Conv(normal(8, 3, 3, 3), None, Window((3, 3))), x)
    y = tracer.apply("bn", ops.BatchNorm(*np.ones((4, 8), np.float32)), y)
    y = tracer.apply("act", ops.Activation("Hardswish"), y)
    pooled = tracer.apply("pool", ops.GLOBAL_AVERAGE, y)
    y = tracer.apply("flatten", ops.Reshape((1, 8)), pooled)
    return tracer.graph({"y": y}).ending_at({"y": y, "again": y, "input": x}, {"pooled": pooled})


PICTURE = Picture(np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8))


def test_a_value_may_be_returned_twice_and_an_input_as_it_is(network):
    x = normal(2, 3, 16, 16)
    outputs = CpuBackend(network, None, 2).run({"input": x[::-1]})
    assert list(outputs) == ["y", "again", "input"]
    assert_equal(outputs["again"], outputs["y"])
    assert_equal(outputs["input"], x[::-1])


def test_pictures_are_cropped_and_normalised_and_extras_come_when_asked(network):
    backend = CpuBackend(network, NORMALIZATION, 2)
    image = Image.new("RGB", (20, 30), (255, 0, 51))
    pictures = [backend.prepare(image, Crop((30, 20), (7, 2), (16, 16))), PICTURE]
    assert "pooled" not in backend.run_pictures(pictures)
    outputs = backend.run_pictures(pictures, ["pooled"])
    assert_equal(outputs["input"][0, :, 5, 5], np.array([0.9 / 0.5, -0.2 / 0.6, -0.1 / 0.7]))
    assert_equal(outputs["pooled"][..., 0, 0], outputs["y"])


def test_pictures_need_a_normalization(network):
    with pytest.raises(InputError, match="no preprocessing"):
        CpuBackend(network, None, 1).run_pictures([PICTURE])


def test_every_trace_times_every_layer_and_leaves_no_file(network, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    backend = CpuBackend(network, NORMALIZATION, 1)
    for steps in backend.trace(PICTURE), backend.trace(PICTURE):
        assert [step.layers for step in steps] == [["conv"], ["bn"], ["act"], ["pool"], ["flatten"]]
        assert all(step.ms > 0 for step in steps)
        assert all(a.start_ms + a.ms == b.start_ms for a, b in itertools.pairwise(steps))
        assert (steps[0].macs, steps[0].bytes) == (216 * 14 * 14, 4 * (3 * 256 + 8 * 196 + 216))
    assert not list(tmp_path.iterdir())


def test_what_onnxruntime_refuses_is_a_model_error_of_one_line():
    with pytest.raises(ModelError, match=r"^onnxruntime cannot run the model: [^\n]*$"):
        run(ops.Resize((2, 2), "unheard of"), X)


@every_case
def test_selections(op, shapes):
    graph, inputs, expected = case(op, shapes)
    assert_selected(op, CpuBackend(graph, None, 3).run(inputs)["output0"], expected)


def test_attention_and_products():
    q, k, v, bias = normal(2, 3, 5, 4), normal(2, 3, 7, 4), normal(2, 3, 7, 6), normal(1, 1, 5, 7)
    weights = np.exp(0.3 * np.einsum("nhqc,nhkc->nhqk", q, k, dtype=float) + bias)
    expected = np.einsum("nhqk,nhkc->nhqc", weights / weights.sum(3, keepdims=True), v)
    assert_equal(run(ops.Attention(0.3, bias), q, k, v), expected)
    assert_equal(run(ops.MatMul(), k.swapaxes(2, 3), v), np.einsum("nhka,nhkb->nhab", k, v, dtype=float))


def test_folding_a_batch_norm_leaves_the_graphs_weights_as_they_are():
    """onnxruntime is given large weights in place, and a GPU's check reads them after it."""
    x, weight = normal(2, 64, 5, 5), normal(64, 64, 3, 3) / 24
    conv, norm = (
        ops.Conv(weight.copy(), None, Window((3, 3))),
        ops.BatchNorm(*np.full((4, 64), 4, np.float32), 0),
    )
    assert_equal(run([conv, norm], x), 2 * (run(conv, x) - 4) + 4)
    np.testing.assert_array_equal(conv.weight, weight)


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("log", [False, True])
def test_a_softmax_over_an_inner_axis_takes_large_masked_and_spoilt_values(axis, log):
    x = 30 * normal(3, 6, 6, 130) + 1000
    x[0, 1, 1], x[1, 2, 2, 3] = -np.inf, np.nan
    shifted = x.astype(float) - x.max(axis, keepdims=True)
    logarithms = shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
    actual = run(ops.Softmax(axis, log), x)
    np.testing.assert_allclose(actual, logarithms if log else np.exp(logarithms), rtol=1e-5, atol=1e-6)
    assert np.isnan(actual).sum() == 6
