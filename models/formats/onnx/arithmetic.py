"""Converters for the ONNX operators that compute without weights: arithmetic, reductions, activations."""

from functools import partial, reduce
from math import inf, prod
from typing import Literal

import numpy as np

from convserve.engine import ops
from convserve.engine.errors import require
from convserve.engine.graph import Value
from convserve.engine.ops import Activation
from convserve.models.formats.importer.builder import Builder
from convserve.models.formats.importer.converters import elu, softmax
from convserve.models.formats.importer.operands import Ints, Operand, Sizes, floats, integers_or
from convserve.models.formats.importer.program import Constant


def combine(operator: ops.Operator, b: Builder, *operands: Value | Sizes) -> Value | Sizes:
    if len(operands) > 2:  # a computed operand first, so that no step is between two constants
        operands = tuple(sorted(operands, key=lambda operand: not isinstance(operand, Value)))
    return reduce(partial(b.arithmetic, operator), operands)


def mean(b: Builder, *operands: Value | Constant) -> Value:
    return b.arithmetic("Div", combine("Add", b, *operands), len(operands))


def negate(b: Builder, x: Value) -> Value:
    return b.scale(x, -1)


def reciprocal(b: Builder, x: Value) -> Value:
    return b.arithmetic("Div", 1.0, x)


def reduction(
    kind: Literal["Max", "Min", "Avg", "Sum", "L2"],
    b: Builder,
    x: Value,
    along: Constant | None = None,
    *,
    axes: Ints = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    axes = integers_or(along, axes)
    if not axes and noop_with_empty_axes:
        return b.apply(Activation("Abs"), x) if kind == "L2" else x
    if kind == "L2":
        return b.apply(Activation("Sqrt"), b.reduce("Sum", b.arithmetic("Mul", x, x), axes, bool(keepdims)))
    if kind == "Min":
        return negate(b, b.reduce("Max", negate(b, x), axes, bool(keepdims)))
    return b.reduce(kind, x, axes, bool(keepdims))


def lp_normalization(b: Builder, x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    """A vector of zeros stays zeros, as in onnxruntime."""
    if p == 1:
        length = b.reduce("Sum", b.apply(Activation("Abs"), x), [axis], keep=True)
    else:
        length = reduction("L2", b, x, axes=[axis])
    return b.arithmetic("Div", x, b.clip(length, float(np.finfo(np.float32).tiny), inf))


def clip(b: Builder, x: Value, low: Constant | None = None, high: Constant | None = None) -> Value:
    return b.clip(x, -inf if low is None else float(low.item()), inf if high is None else float(high.item()))


def leaky_relu(b: Builder, x: Value, *, alpha: float = 0.01) -> Value:
    return b.apply(Activation("LeakyReLU", alpha), x)


def selu(b: Builder, x: Value, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Value:
    return b.scale(elu(b, x, alpha=alpha), gamma)


def celu(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    require(alpha > 0, "its alpha is not positive")
    return b.scale(elu(b, b.scale(x, 1 / alpha)), alpha)


def hard_sigmoid(b: Builder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return b.apply(Activation("Hardsigmoid", alpha, beta), x)


def swish(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return b.arithmetic("Mul", x, b.apply(Activation("Sigmoid"), b.scale(x, alpha)))


def gelu(b: Builder, x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return b.apply(Activation("GELU" if approximate == "none" else "GELUTanh"), x)


def softsign(b: Builder, x: Value) -> Value:
    return b.arithmetic("Div", x, b.scale(b.apply(Activation("Abs"), x), 1, offset=1))


def softmax_before_opset_13(log: bool, b: Builder, x: Value, *, axis: int = 1) -> Value:
    """The older Softmax, which runs over `axis` and all the axes after it together."""
    axis = b.axis(x, axis)
    return b.view(softmax(log, b, b.view(x, (*x.shape[:axis], prod(x.shape[axis:])))), x.shape)


def dropout(
    b: Builder,
    x: Value,
    rate: Constant | None = None,
    training: Constant | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
) -> Value:
    drops = training is not None and training.any() and (rate is None or rate.any())
    require(not drops, "it was exported in training mode")
    return x


def cast(b: Builder, x: Value, *, to: Literal[1, 10, 11], saturate: int = 1, round_mode: str = "up") -> Value:
    """Ignores a cast to float, half or double, since the backend chooses the precision."""
    return x


def cast_like(
    b: Builder, x: Value | Constant, like: Value | Constant, *, saturate: int = 1, round_mode: str = "up"
) -> Operand:
    require(
        isinstance(like, Value) or like.dtype in (np.float16, np.float32, np.float64),
        "it casts to a type that is not float",
    )
    return x if isinstance(x, Value) else floats(x)
