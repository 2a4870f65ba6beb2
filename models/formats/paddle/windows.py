"""Converters for the Paddle ops that slide a window over an image."""

from collections.abc import Sequence
from dataclasses import replace
from math import floor
from typing import Literal

import numpy as np

from convserve.engine import ops
from convserve.engine.errors import require
from convserve.engine.graph import Value
from convserve.engine.window import Window
from convserve.models.families.padding import same_padding
from convserve.models.formats.importer.builder import Builder
from convserve.models.formats.importer.operands import Ints, bounded, floats, image_size, integers, pair
from convserve.models.formats.importer.program import Constant
from convserve.models.formats.paddle.shapes import Layout

PaddingAlgorithm = Literal["EXPLICIT", "SAME", "VALID"]


def _window(
    x: Value, size: Ints, strides: Ints, paddings: Ints, algorithm: PaddingAlgorithm, dilations: Ints = (1, 1)
) -> Window:
    window = Window(pair(size), pair(strides))
    if algorithm == "SAME":  # for which Paddle ignores the dilation
        return replace(window, padding=same_padding(image_size(x), window))
    top, bottom, left, right = paddings if len(paddings) == 4 else np.repeat(pair(paddings), 2).tolist()
    padding = (top, left, bottom, right) if algorithm == "EXPLICIT" else (0, 0, 0, 0)
    return replace(window, padding=padding, dilation=pair(dilations))


def conv2d(
    b: Builder,
    x: Value,
    weight: Constant,
    *,
    strides: Ints,
    paddings: Ints,
    padding_algorithm: PaddingAlgorithm = "EXPLICIT",
    dilations: Ints = (1, 1),
    groups: int = 1,
    data_format: Layout = "NCHW",
) -> Value:
    window = _window(x, weight.shape[2:], strides, paddings, padding_algorithm, dilations)
    return b.apply(ops.Conv(floats(weight), None, window, groups), x)


def conv2d_transpose(
    b: Builder,
    x: Value,
    weight: Constant,
    output_size: Constant | None = None,
    *,
    strides: Ints,
    paddings: Ints,
    output_padding: Ints = (),
    padding_algorithm: Literal["EXPLICIT", "VALID"] = "EXPLICIT",
    dilations: Ints = (1, 1),
    groups: int = 1,
    data_format: Layout = "NCHW",
) -> Value:
    window = _window(x, weight.shape[2:], strides, paddings, padding_algorithm, dilations)
    op = ops.ConvTranspose(floats(weight), None, window, groups)
    if output_size is not None and output_size.size:
        output_padding = integers(output_size - op.output_shape(x.shape)[2:])
    return b.apply(replace(op, output_padding=pair(output_padding or (0, 0))), x)


def pool2d(
    b: Builder,
    x: Value,
    size: Constant,
    *,
    pooling_type: Literal["max", "avg"],
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    ceil_mode: bool = False,
    exclusive: bool = True,
    global_pooling: bool = False,
    adaptive: bool = False,
    padding_algorithm: PaddingAlgorithm = "EXPLICIT",
    data_format: Layout = "NCHW",
) -> Value:
    kind: Literal["Max", "Avg"] = "Max" if pooling_type == "max" else "Avg"
    image = image_size(x)
    if global_pooling or adaptive:
        return _adaptive_pool(b, x, kind, (1, 1) if global_pooling else pair(integers(size)))
    window = _window(x, integers(size), strides, paddings, padding_algorithm)
    if ceil_mode:
        travel = np.add(image, window.padding[:2]) + window.padding[2:] - window.size
        positions = tuple(-(-travel // window.stride) + 1)
        require(positions == window.positions(*image, True), "its last window holds nothing but padding")
    return b.pool(x, ops.Pool(kind, window, ceil_mode, count_padding=not exclusive))


def _adaptive_pool(b: Builder, x: Value, kind: Literal["Max", "Avg"], size: tuple[int, int]) -> Value:
    (height, width), (rows, columns) = image_size(x), size
    if height % rows == width % columns == 0:
        step = height // rows, width // columns
        return b.pool(x, ops.Pool(kind, Window(step, step)))
    require(kind == "Avg", f"an adaptive max pool's {rows}x{columns} must divide {height}x{width}")

    def averages(length: int, count: int) -> Constant:
        bounded([count, length])
        bins, pixels = np.arange(count)[:, None], np.arange(length)
        members = (bins * length // count <= pixels) & (pixels * count < (bins + 1) * length)
        return np.asarray(members / members.sum(axis=1, keepdims=True))

    return b.resample(x, averages(height, rows), averages(width, columns))


def max_pool2d_with_index(
    b: Builder,
    x: Value,
    *,
    kernel_size: Ints,
    strides: Ints,
    paddings: Ints,
    global_pooling: bool = False,
    adaptive: bool = False,
    ceil_mode: bool = False,
) -> Value:
    return pool2d(
        b,
        x,
        np.array(kernel_size),
        pooling_type="max",
        strides=strides,
        paddings=paddings,
        ceil_mode=ceil_mode,
        global_pooling=global_pooling,
        adaptive=adaptive,
    )


def interpolate(
    b: Builder,
    x: Value,
    size: Constant | None = None,
    size_list: Constant | None = None,
    scale_tensor: Constant | None = None,
    *,
    interp_method: Literal["nearest", "bilinear"],
    align_corners: bool,
    align_mode: int = 1,
    scale: Sequence[float] = (),
    out_d: int = -1,
    out_h: int = -1,
    out_w: int = -1,
    data_format: Layout = "NCHW",
) -> Value:
    given = size if size_list is None else size_list
    factors = floats(np.array(scale) if scale_tensor is None else scale_tensor).ravel()
    exact = None
    if given is not None:
        out_h, out_w = integers(given)
    elif factors.size and factors.min() > 0:
        factors = np.broadcast_to(factors, 2)
        lengths = factors * np.array(image_size(x), np.float32)
        out_h, out_w = map(floor, lengths)
        if not align_corners and (out_h, out_w) != tuple(lengths):
            exact = float(factors[0]), float(factors[1])
    op = ops.Resize(
        (out_h, out_w), "linear", "align_corners" if align_corners else "asymmetric", scales=exact
    )
    if interp_method == "nearest":
        op = replace(op, mode="nearest", rounding="round_prefer_ceil" if align_corners else "floor")
    elif align_mode == 0 and not align_corners:
        op = replace(op, coordinates="pytorch_half_pixel")
    return x if op.size == image_size(x) else b.apply(op, x)
