"""Converters for the Paddle ops that have weights but no window."""

from typing import Literal

import numpy as np

from convserve.engine import ops
from convserve.engine.errors import require
from convserve.engine.graph import Value
from convserve.models.formats.importer.builder import Builder
from convserve.models.formats.importer.operands import floats
from convserve.models.formats.importer.program import Constant
from convserve.models.formats.paddle.shapes import Layout, flatten


def matmul(
    b: Builder,
    x: Value,
    y: Value | Constant,
    *,
    transpose_x: Literal[False] = False,
    transpose_y: bool = False,
    alpha: float = 1.0,
) -> Value:
    if not isinstance(y, Value):
        return b.scale(b.matmul(x, y.mT if transpose_y and y.ndim > 1 else y), alpha)
    *outer, rows, columns = range(len(y.shape))
    return b.scale(b.product(x, b.transpose(y, (*outer, columns, rows)) if transpose_y else y), alpha)


def matmul_with_flatten(
    b: Builder, x: Value, weight: Constant, *, x_num_col_dims: int = 1, y_num_col_dims: Literal[1] = 1
) -> Value:
    return b.matmul(flatten(b, x, start_axis=x_num_col_dims, stop_axis=-1), weight.reshape(len(weight), -1))


def batch_norm(
    b: Builder,
    x: Value,
    mean: Constant,
    variance: Constant,
    scale: Constant | None = None,
    bias: Constant | None = None,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    is_test: bool = True,
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
    data_format: Layout = "NCHW",
) -> Value:
    require(use_global_stats or not trainable_statistics, "it normalises by the statistics of each batch")
    scale = np.ones_like(mean) if scale is None else scale
    bias = np.zeros_like(mean) if bias is None else bias
    stored = tuple(b.call.inputs[1:3])
    return b.apply(
        ops.BatchNorm(floats(scale), floats(bias), floats(mean), floats(variance), epsilon, stored_as=stored),
        x,
    )


def layer_norm(
    b: Builder,
    x: Value,
    scale: Constant | None = None,
    bias: Constant | None = None,
    *,
    begin_norm_axis: int,
    epsilon: float = 1e-5,
) -> Value:
    return b.layer_norm(x, begin_norm_axis, scale, bias, epsilon)


def prelu(
    b: Builder, x: Value, slope: Constant, *, mode: Literal["all", "channel"], data_format: Layout = "NCHW"
) -> Value:
    return b.arithmetic("PReLU", x, slope.reshape(-1, *[1] * (len(x.shape) - 2)))
