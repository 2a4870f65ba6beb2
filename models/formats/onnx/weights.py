"""Converters for the ONNX operators that multiply by a matrix or normalise."""

from math import prod
from typing import Literal

import numpy as np

from convserve.engine import ops
from convserve.engine.errors import require
from convserve.engine.graph import Value
from convserve.models.formats.importer.builder import Builder
from convserve.models.formats.importer.operands import Sizes, floats
from convserve.models.formats.importer.program import Constant


def gemm(
    b: Builder,
    x: Value,
    weight: Constant,
    addend: Value | Constant | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: Literal[0] = 0,
    transB: int = 0,
) -> Value:
    require(weight.ndim == 2, "its weight is not a single matrix")
    weight = weight.T if transB else weight
    weight = weight if alpha == 1 else weight * alpha
    if addend is None or beta == 0:
        return b.matmul(x, weight)
    if isinstance(addend, Value):
        return b.arithmetic("Add", b.matmul(x, weight), b.scale(addend, beta))
    return b.arithmetic("Add", b.matmul(x, weight), addend if beta == 1 else addend * beta)


def matmul(b: Builder, x: Value | Sizes, y: Value | Sizes) -> Value:
    if isinstance(x, Value) and isinstance(y, Constant) and prod(y.shape[:-2]) == 1:
        return b.matmul(x, y)
    return b.product(x, y)


def batch_norm(
    b: Builder,
    x: Value,
    scale: Constant,
    bias: Constant,
    mean: Constant,
    variance: Constant,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: Literal[0] = 0,
) -> Value:
    # Exporters let unrelated layers share equal weights, so the node is known by its output.
    op = ops.BatchNorm(
        floats(scale), floats(bias), floats(mean), floats(variance), epsilon, stored_as=(b.call.outputs[0],)
    )
    return b.apply(op, x)


def layer_norm(
    b: Builder,
    x: Value,
    scale: Constant,
    bias: Constant | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    def flat(weight: Constant) -> Constant:
        return np.broadcast_to(weight, (1,) * len(x.shape[:axis]) + x.shape[axis:]).reshape(-1)

    b.axis(x, axis)
    return b.layer_norm(x, axis, flat(scale), None if bias is None else flat(bias), epsilon)


def instance_norm(b: Builder, x: Value, scale: Constant, bias: Constant, *, epsilon: float = 1e-5) -> Value:
    """Instance norm. torch exports group norm as this too, between reshapes and with neutral weights."""
    require(scale.shape == bias.shape == x.shape[1:2], "its weights are not one number for each channel")
    y, per_channel = b.layer_norm(x, 2, None, None, epsilon), (-1, *[1] * len(x.shape[2:]))
    y = b.arithmetic("Mul", y, scale.reshape(per_channel)) if (scale != 1).any() else y
    return b.arithmetic("Add", y, bias.reshape(per_channel)) if bias.any() else y


def group_norm(
    b: Builder,
    x: Value,
    scale: Constant,
    bias: Constant,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    """The weights are one for each channel, or before opset 21 for each group."""
    images, channels, *size = x.shape
    require(
        num_groups > 0 and channels % num_groups == 0,
        f"{num_groups} groups do not divide {channels} channels",
    )
    require(
        scale.shape == bias.shape and scale.shape in ((channels,), (num_groups,)),
        "its weights are not one number for each channel or group",
    )
    groups = b.view(x, (images, num_groups, prod(x.shape[1:]) // num_groups))
    y = b.view(b.layer_norm(groups, 2, None, None, epsilon), x.shape)
    scale, bias = (w.repeat(channels // w.size).reshape(-1, *[1] * len(size)) for w in (scale, bias))
    return b.arithmetic("Add", b.arithmetic("Mul", y, scale), bias)
