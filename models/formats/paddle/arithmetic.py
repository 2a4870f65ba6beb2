"""Converters for the Paddle ops that compute without weights: arithmetic, reductions, activations."""

from functools import partial, reduce
from typing import Literal

import numpy as np

from convserve.engine import ops
from convserve.engine.errors import require
from convserve.engine.graph import Value
from convserve.engine.ops import Activation
from convserve.models.formats.importer.builder import Builder
from convserve.models.formats.importer.operands import Ints, integers_or, unsqueezed
from convserve.models.formats.importer.program import Constant


def combine(
    operator: ops.Operator, b: Builder, x: Value | Constant, y: Value | Constant, *, axis: int = -1
) -> Value:
    """Elementwise arithmetic. In legacy files, the operand with fewer axes is broadcast starting from `axis`."""

    def aligned(operand: Value | Constant) -> Value | Constant:
        missing = max(len(x.shape), len(y.shape)) - len(operand.shape)
        if axis == -1 or not missing:
            return operand
        require(0 <= axis <= missing, f"its operands do not line up at axis {axis}")
        front, back = range(axis), range(axis - missing, 0)
        if isinstance(operand, Value):
            return b.reshape(operand, partial(unsqueezed, axes=[*front, *back]))
        return np.expand_dims(operand, (*front, *back))

    return b.arithmetic(operator, aligned(x), aligned(y))


def add_n(b: Builder, *inputs: Value) -> Value:
    return reduce(partial(b.arithmetic, "Add"), inputs)


def scale(
    b: Builder, x: Value, factor: Constant, *, bias: float = 0.0, bias_after_scale: bool = True
) -> Value:
    return b.scale(x, factor.item(), bias if bias_after_scale else bias * factor.item())


def power(b: Builder, x: Value, *, y: float) -> Value:
    return b.arithmetic("Pow", x, y)


def square(b: Builder, x: Value) -> Value:
    return b.arithmetic("Mul", x, x)


def reduction(
    kind: Literal["Max", "Avg", "Sum"],
    b: Builder,
    x: Value,
    along: Constant | None = None,
    *,
    axis: Ints = (),
    keepdim: bool = False,
    reduce_all: Literal[False] = False,
    dtype: Literal["Undefined(ALL_DTYPE)", "float32"] = "float32",
) -> Value:
    return b.reduce(kind, x, integers_or(along, axis), keepdim)


def clip(b: Builder, x: Value, low: Constant, high: Constant) -> Value:
    return b.clip(x, float(low.item()), float(high.item()))


def hardtanh(b: Builder, x: Value, *, t_min: float, t_max: float) -> Value:
    return b.clip(x, t_min, t_max)


def relu6(b: Builder, x: Value, *, threshold: float = 6.0) -> Value:
    return b.clip(x, 0.0, threshold)


def leaky_relu(b: Builder, x: Value, *, negative_slope: float) -> Value:
    return b.apply(Activation("LeakyReLU", negative_slope), x)


def hardsigmoid(b: Builder, x: Value, *, slope: float, offset: float) -> Value:
    return b.apply(Activation("Hardsigmoid", slope, offset), x)


def hardswish(
    b: Builder, x: Value, *, threshold: Literal[6] = 6, scale: Literal[6] = 6, offset: Literal[3] = 3
) -> Value:
    return b.apply(Activation("Hardswish"), x)


def swish(b: Builder, x: Value, *, beta: Literal[1] = 1) -> Value:
    return b.apply(Activation("SiLU"), x)


def gelu(b: Builder, x: Value, *, approximate: bool = False) -> Value:
    return b.apply(Activation("GELUTanh" if approximate else "GELU"), x)


def softplus(b: Builder, x: Value, *, beta: float = 1.0, threshold: Literal[20] = 20) -> Value:
    """Softplus without its threshold, past which Paddle returns x: float32 cannot tell the two apart."""
    return b.scale(b.apply(Activation("Softplus"), b.scale(x, beta)), 1 / beta)


def mish(b: Builder, x: Value, *, threshold: Literal[20] = 20) -> Value:
    return b.apply(Activation("Mish"), x)


def dropout(
    b: Builder,
    x: Value,
    seed_tensor: Constant | None,
    rate: Constant,
    *,
    mode: Literal["upscale_in_train", "downgrade_in_infer"] = "downgrade_in_infer",
    is_test: bool = True,
    seed: int = 0,
    fix_seed: bool = False,
) -> Value:
    return x if mode == "upscale_in_train" else b.scale(x, 1 - rate.item())


def cast(b: Builder, x: Value, *, dtype: Literal["float16", "float32", "float64"]) -> Value:
    return x
