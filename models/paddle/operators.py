"""A converter for each Paddle op, under its name in Paddle 3. Some take a legacy attribute too."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from math import floor, prod
from typing import Literal

import numpy as np

from convserve.engine import ops
from convserve.engine.graph import Value
from convserve.engine.ops import Activation, Shape, require
from convserve.engine.window import Window
from convserve.models.importer.builder import (
    Builder,
    Sizes,
    bounded,
    floats,
    image_size,
    integers,
    pair,
    reshaped,
    same_padding,
    unsqueezed,
)
from convserve.models.importer.program import Constant
from convserve.models.importer.translate import Converter, applying

Ints = Sequence[int]
Layout = Literal["NCHW", "AnyLayout", "NC", "NCL", "NCDHW"]
PaddingAlgorithm = Literal["EXPLICIT", "SAME", "VALID"]


# Windows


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
        room = np.add(image, window.padding[:2]) + window.padding[2:] - window.size
        positions = tuple(-(-room // window.stride) + 1)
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
    return b.reduce(kind, x, axis if along is None else integers(along), keepdim)


# Weights


def matmul(
    b: Builder,
    x: Value,
    weight: Constant,
    *,
    transpose_x: Literal[False] = False,
    transpose_y: bool = False,
    alpha: float = 1.0,
) -> Value:
    return b.scale(b.matmul(x, weight.mT if transpose_y and weight.ndim > 1 else weight), alpha)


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
    return b.apply(ops.BatchNorm(floats(scale), floats(bias), floats(mean), floats(variance), epsilon), x)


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


# Elementwise


def arithmetic(
    operator: ops.Operator, b: Builder, x: Value | Constant, y: Value | Constant, *, axis: int = -1
) -> Value:
    """In legacy files, `axis` is where the operand with fewer axes lines up with the other."""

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


def clip(b: Builder, x: Value, low: Constant, high: Constant) -> Value:
    return b.clip(x, float(low.item()), float(high.item()))


def hardtanh(b: Builder, x: Value, *, t_min: float, t_max: float) -> Value:
    return b.clip(x, t_min, t_max)


def relu6(b: Builder, x: Value, *, threshold: float = 6.0) -> Value:
    return b.clip(x, 0.0, threshold)


def leaky_relu(b: Builder, x: Value, *, negative_slope: float) -> Value:
    return b.apply(Activation("LeakyReLU", negative_slope), x)


def elu(b: Builder, x: Value, *, alpha: float) -> Value:
    return b.apply(Activation("ELU", alpha), x)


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
    """Past the threshold Paddle returns x, which float32 cannot tell from the function."""
    return b.scale(b.apply(Activation("Softplus"), b.scale(x, beta)), 1 / beta)


def mish(b: Builder, x: Value, *, threshold: Literal[20] = 20) -> Value:
    return b.apply(Activation("Mish"), x)


def softmax(log: bool, b: Builder, x: Value, *, axis: int = -1) -> Value:
    return b.apply(ops.Softmax(b.axis(x, axis), log), x)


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


def identity(b: Builder, x: Value) -> Value:
    return x


def cast(b: Builder, x: Value, *, dtype: Literal["float16", "float32", "float64"]) -> Value:
    return x


# Shapes


def shape(b: Builder, x: Value) -> Sizes:
    return b.shape(x)


def reshape(b: Builder, x: Value, target: Sizes) -> Value:
    return b.reshape(x, reshaped, target)


def flatten(b: Builder, x: Value, *, start_axis: int, stop_axis: int) -> Value:
    start, stop = range(len(x.shape))[start_axis], range(len(x.shape))[stop_axis] + 1
    return b.reshape(x, lambda shape: (*shape[:start], prod(shape[start:stop]), *shape[stop:]))


def squeeze(b: Builder, x: Value, axes: Constant | None = None) -> Value:
    """It leaves alone a listed axis whose size is not 1."""
    every = range(len(x.shape))
    listed = [every[axis] for axis in integers(axes)] if axes is not None and axes.size else every

    def squeezed(shape: Shape) -> Ints:
        return [size for axis, size in enumerate(shape) if size != 1 or axis not in listed]

    return b.reshape(x, squeezed)


def unsqueeze(b: Builder, x: Value, axes: Constant) -> Value:
    """One axis after another, unlike ONNX's."""
    return b.reshape(x, lambda shape: reduce(unsqueezed, ([axis] for axis in integers(axes)), shape))


def transpose(b: Builder, x: Value, *, perm: Ints) -> Value:
    return b.transpose(x, perm)


def channel_shuffle(b: Builder, x: Value, *, groups: int, data_format: Layout = "NCHW") -> Value:
    grouped = b.view(x, (1, groups, x.shape[1] // groups, prod(x.shape[2:])))
    return b.view(b.transpose(grouped, (0, 2, 1, 3)), x.shape)


def concat(b: Builder, axis: Constant, *inputs: Value) -> Value:
    return b.concat(inputs, int(axis.item()))


def split(b: Builder, x: Value, sections: Constant | None, axis: Constant, *, num: int = 0) -> list[Value]:
    along = b.axis(x, int(axis.item()))
    length = x.shape[along]
    if sections is None or not sections.size:
        require(0 < num <= length, f"{length} cannot be split into {num}")
        return b.split(x, along, [length // num] * num)
    sizes = integers(sections)
    return b.split(x, along, [length - sum(sizes) - 1 if size == -1 else size for size in sizes])


def split_with_num(b: Builder, x: Value, axis: Constant, *, num: int) -> list[Value]:
    return split(b, x, None, axis, num=num)


def slice_(
    b: Builder,
    x: Value,
    starts: Constant,
    ends: Constant,
    *,
    axes: Ints,
    decrease_axis: Ints = (),
    infer_flags: Ints = (),
) -> Value:
    y = b.slice(x, dict(zip(axes, map(slice, integers(starts), integers(ends)), strict=True)))
    return squeeze(b, y, np.array(decrease_axis)) if decrease_axis else y


def pad(
    b: Builder, x: Value, value: Constant | None = None, *, paddings: Ints, pad_value: float = 0.0
) -> Value:
    widths = dict(enumerate(zip(paddings[::2], paddings[1::2], strict=True)))
    return b.pad(x, widths, "constant", float(pad_value if value is None else value.item()))


def pad3d(
    b: Builder,
    x: Value,
    paddings: Constant,
    *,
    mode: Literal["constant", "reflect", "replicate", "circular"],
    pad_value: float = 0.0,
    data_format: Layout = "NCDHW",
) -> Value:
    """Paddle pads an image so too, between an unsqueeze and a squeeze. The last axis is listed first."""
    widths = {4 - index: pair(integers(both)) for index, both in enumerate(paddings.reshape(3, 2))}
    return b.pad(
        x, widths, "edge" if mode == "replicate" else "wrap" if mode == "circular" else mode, pad_value
    )


CONVERTERS: dict[str, Converter] = {
    "abs": applying(Activation("Abs")),
    "add": partial(arithmetic, "Add"),
    "add_n": add_n,
    "assign": identity,
    "batch_norm": batch_norm,
    "bilinear_interp": interpolate,
    "cast": cast,
    "channel_shuffle": channel_shuffle,
    "clip": clip,
    "concat": concat,
    "conv2d": conv2d,
    "conv2d_transpose": conv2d_transpose,
    "depthwise_conv2d": conv2d,
    "depthwise_conv2d_transpose": conv2d_transpose,
    "divide": partial(arithmetic, "Div"),
    "dropout": dropout,
    "elementwise_pow": partial(arithmetic, "Pow"),
    "elu": elu,
    "erf": applying(Activation("Erf")),
    "exp": applying(Activation("Exp")),
    "flatten": flatten,
    "gelu": gelu,
    "hardsigmoid": hardsigmoid,
    "hardswish": hardswish,
    "hardtanh": hardtanh,
    "layer_norm": layer_norm,
    "leaky_relu": leaky_relu,
    "log": applying(Activation("Log")),
    "log_softmax": partial(softmax, True),
    "matmul": matmul,
    "matmul_with_flatten": matmul_with_flatten,
    "max": partial(reduction, "Max"),
    "max_pool2d_with_index": max_pool2d_with_index,
    "maximum": partial(arithmetic, "Max"),
    "mean": partial(reduction, "Avg"),
    "minimum": partial(arithmetic, "Min"),
    "mish": mish,
    "multiply": partial(arithmetic, "Mul"),
    "nearest_interp": interpolate,
    "pad": pad,
    "pad3d": pad3d,
    "pool2d": pool2d,
    "pow": power,
    "prelu": prelu,
    "relu": applying(ops.RELU),
    "relu6": relu6,
    "reshape": reshape,
    "scale": scale,
    "shape": shape,
    "shape64": shape,
    "sigmoid": applying(Activation("Sigmoid")),
    "silu": applying(Activation("SiLU")),
    "slice": slice_,
    "softmax": partial(softmax, False),
    "softplus": softplus,
    "split": split,
    "split_with_num": split_with_num,
    "sqrt": applying(Activation("Sqrt")),
    "square": square,
    "squeeze": squeeze,
    "subtract": partial(arithmetic, "Sub"),
    "sum": partial(reduction, "Sum"),
    "swish": swish,
    "sync_batch_norm": batch_norm,
    "tanh": applying(Activation("Tanh")),
    "transpose": transpose,
    "unsqueeze": unsqueeze,
}
