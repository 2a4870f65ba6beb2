"""CUDA's math and half-precision functions, as NVRTC expands them for each card."""

import math

import numpy as np

from tests.emulator.support import cupy, kernel, to_device


def run(name, inputs, shape):
    out = cupy.empty(shape, inputs.dtype)
    kernel("library", name)((1,), (128,), (to_device(inputs), out))
    return out.get()


def test_float_functions(each_gpu):
    inputs = np.random.default_rng(0).normal(0, 3, 128).astype(np.float32)
    x = inputs.astype(np.float64)
    size = abs(x)
    expected = [
        *(np.exp(x), np.exp(x), np.expm1(x), np.log(size), np.log1p(size)),
        *(np.tanh(x), np.vectorize(math.erf)(x), size**x, np.sqrt(size), size**-0.5),
        *(1 / x, 3 / x, np.round(x), x.clip(0, 1), np.fmod(x, 0.75)),
        *(np.trunc(x), np.copysign(2, x), np.sin(x), np.isfinite(x), x / 3),
    ]
    np.testing.assert_allclose(
        run("floats", inputs, np.shape(expected)), expected, rtol=2e-6, equal_nan=False
    )


def test_half_functions(each_gpu):
    inputs = np.random.default_rng(0).normal(0, 2, (2, 128, 2)).astype(np.float16)
    inputs[0, ::7, 0] = inputs[1, ::5, 1] = np.nan
    a, b = inputs.astype(np.float64)
    exact = [
        *(a + b, a * b, a * b + a, np.fmax(a, b), np.fmin(a, b), np.maximum(a, b), np.minimum(a, b)),
        *(
            a > b,
            np.isnan(a),
            abs(a),
            a[:, ::-1],
            a,
            np.where(a < b, a, b),
            a[np.arange(128) ^ 1],
            np.floor(a),
        ),
    ]
    results = run("halves", inputs, (len(exact) + 1, 128, 2))
    np.testing.assert_array_equal(results[:-1], np.array(exact).astype(np.float16))
    np.testing.assert_allclose(results[-1], a / b, rtol=1e-3)
