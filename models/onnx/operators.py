"""A converter for each ONNX operator. Each signature is as much of its schema as we support."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from math import inf, prod
from typing import Literal

import numpy as np

from convserve.engine import ops
from convserve.engine.errors import ModelError
from convserve.engine.graph import Value
from convserve.engine.ops import Activation, Shape, require
from convserve.engine.window import Window
from convserve.models.importer.builder import (
    MIXES_BATCH,
    Builder,
    Flattened,
    Operand,
    Sizes,
    floats,
    image_size,
    integers,
    pair,
    reshaped,
    same_padding,
    split_padding,
    unsqueezed,
)
from convserve.models.importer.program import Constant, Program
from convserve.models.importer.translate import Converter, Dialect, applying
from convserve.models.onnx.folding import folder
from convserve.models.onnx.resize import resize

Ints = Sequence[int]
AutoPad = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]


def _either(tensor: Constant | None, attribute: Ints) -> Ints:
    """Later opsets take as an input what earlier ones took as an attribute."""
    return attribute if tensor is None else integers(tensor)


# Windows


def _window(x: Value, size: Ints, strides: Ints, pads: Ints, dilations: Ints, auto_pad: AutoPad) -> Window:
    image = image_size(x)
    window = Window(pair(size), pair(strides), dilation=pair(dilations))
    if auto_pad in ("NOTSET", ""):
        return replace(window, padding=(*pair(pads[:2]), *pair(pads[2:])))
    require(not any(pads), "it has both pads and auto_pad")
    if auto_pad == "VALID":
        return window
    return replace(window, padding=same_padding(image, window, auto_pad == "SAME_LOWER"))


def conv(
    b: Builder,
    x: Value,
    weight: Constant,
    bias: Constant | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (1, 1),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (0, 0, 0, 0),
    strides: Ints = (1, 1),
) -> Value:
    window = _window(x, kernel_shape or weight.shape[2:], strides, pads, dilations, auto_pad)
    return b.apply(ops.Conv(floats(weight), None if bias is None else floats(bias), window, group), x)


def conv_transpose(
    b: Builder,
    x: Value,
    weight: Constant,
    bias: Constant | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (1, 1),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (0, 0),
    output_shape: Ints = (),
    pads: Ints = (0, 0, 0, 0),
    strides: Ints = (1, 1),
) -> Value:
    window = _window(x, kernel_shape or weight.shape[2:], strides, pads, dilations, auto_pad)
    op = ops.ConvTranspose(floats(weight), None if bias is None else floats(bias), window, group)
    op = replace(op, output_padding=pair(output_padding))
    if output_shape or auto_pad.startswith("SAME"):
        op = replace(op, window=replace(window, padding=(0, 0, 0, 0)))
        full = np.array(op.output_shape(x.shape)[2:])
        excess = full - (pair(output_shape[-2:]) if output_shape else np.multiply(x.shape[2:], strides))
        require(bool(output_shape) or excess.min() >= 0, "its auto_pad needs a kernel as large as the stride")
        padding = split_padding(integers(np.maximum(excess, 0)), auto_pad != "SAME_UPPER")
        extra = pair(integers(op.output_padding - np.minimum(excess, 0)))
        op = replace(op, window=replace(window, padding=padding), output_padding=extra)
    return b.apply(op, x)


def pool(
    kind: Literal["Max", "Avg"],
    b: Builder,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (1, 1),
    pads: Ints = (0, 0, 0, 0),
    storage_order: int = 0,  # of the indices, which we don't compute
    strides: Ints = (1, 1),
) -> Value:
    window = _window(x, kernel_shape, strides, pads, dilations, auto_pad)
    overhangs = bool(ceil_mode) and window.positions(*image_size(x), True) != window.positions(*image_size(x))
    require(not (overhangs and auto_pad == "VALID"), "runtimes disagree on ceil_mode with auto_pad=VALID")
    return b.pool(x, ops.Pool(kind, window, overhangs, bool(count_include_pad)))


def global_pool(kind: Literal["Max", "Avg"], b: Builder, x: Value) -> Value:
    return b.reduce(kind, x, range(2, len(x.shape)), keep=True)


def reduction(
    kind: Literal["Max", "Avg", "Sum", "L2"],
    b: Builder,
    x: Value,
    along: Constant | None = None,
    *,
    axes: Ints = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    axes = _either(along, axes)
    if not axes and noop_with_empty_axes:
        return b.apply(Activation("Abs"), x) if kind == "L2" else x
    if kind == "L2":
        return b.apply(Activation("Sqrt"), b.reduce("Sum", b.arithmetic("Mul", x, x), axes, bool(keepdims)))
    return b.reduce(kind, x, axes, bool(keepdims))


# Weights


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
    require(weight.ndim == 2, "its weight is no single matrix")
    weight = weight.T if transB else weight
    weight = weight if alpha == 1 else weight * alpha
    if addend is None or beta == 0:
        return b.matmul(x, weight)
    if isinstance(addend, Value):
        return b.arithmetic("Add", b.matmul(x, weight), b.scale(addend, beta))
    return b.arithmetic("Add", b.matmul(x, weight), addend if beta == 1 else addend * beta)


def matmul(b: Builder, x: Value, weight: Constant) -> Value:
    return b.matmul(x, weight)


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
    return b.apply(ops.BatchNorm(floats(scale), floats(bias), floats(mean), floats(variance), epsilon), x)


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


# Elementwise


def arithmetic(operator: ops.Operator, b: Builder, *operands: Value | Constant) -> Value | Constant:
    if len(operands) > 2:  # a computed operand first, so that no step is between two constants
        operands = tuple(sorted(operands, key=lambda operand: not isinstance(operand, Value)))
    return reduce(partial(b.arithmetic, operator), operands)


def mean(b: Builder, *operands: Value | Constant) -> Value:
    return b.arithmetic("Div", arithmetic("Add", b, *operands), len(operands))


def negate(b: Builder, x: Value) -> Value:
    return b.scale(x, -1)


def reciprocal(b: Builder, x: Value) -> Value:
    return b.arithmetic("Div", 1.0, x)


def clip(b: Builder, x: Value, low: Constant | None = None, high: Constant | None = None) -> Value:
    return b.clip(x, -inf if low is None else float(low.item()), inf if high is None else float(high.item()))


def leaky_relu(b: Builder, x: Value, *, alpha: float = 0.01) -> Value:
    return b.apply(Activation("LeakyReLU", alpha), x)


def elu(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return b.apply(Activation("ELU", alpha), x)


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


def softmax(log: bool, b: Builder, x: Value, *, axis: int = -1) -> Value:
    return b.apply(ops.Softmax(b.axis(x, axis), log), x)


def softmax_before_opset_13(log: bool, b: Builder, x: Value, *, axis: int = 1) -> Value:
    """It ran over `axis` and all the axes after it, as one."""
    axis = b.axis(x, axis)
    return b.view(softmax(log, b, b.view(x, (*x.shape[:axis], prod(x.shape[axis:])))), x.shape)


def identity(b: Builder, x: Value) -> Value:
    return x


def dropout(
    b: Builder,
    x: Value,
    rate: Constant | None = None,
    training: Constant | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
) -> Value:
    require(training is None or not training.any(), "it was exported in training mode")
    return x


def cast(b: Builder, x: Value, *, to: Literal[1, 10, 11], saturate: int = 1, round_mode: str = "up") -> Value:
    """To float, half or double: the backend chooses the precision."""
    return x


def cast_like(
    b: Builder, x: Value | Constant, like: Value | Constant, *, saturate: int = 1, round_mode: str = "up"
) -> Operand:
    require(
        isinstance(like, Value) or like.dtype in (np.float16, np.float32, np.float64), "it casts to no float"
    )
    return x if isinstance(x, Value) else floats(x)


# Shapes


def shape(b: Builder, x: Value, *, start: int = 0, end: int | None = None) -> list[Sizes]:
    return b.fold(lambda sizes: sizes[start:end], b.shape(x))


def size(b: Builder, x: Value) -> list[Sizes]:
    return b.fold(np.prod, b.shape(x))


def reshape(b: Builder, x: Value, target: Sizes, *, allowzero: int = 0) -> Value | Flattened:
    if isinstance(target, Constant) and integers(target) == [-1] and prod(x.shape) > 1:
        return Flattened(x)
    return b.reshape(x, partial(reshaped, zero_copies=not allowzero), target)


def flatten(b: Builder, x: Value, *, axis: int = 1) -> Value:
    return b.reshape(x, lambda shape: (prod(shape[:axis]), prod(shape[axis:])))


def squeeze(b: Builder, x: Value, along: Constant | None = None, *, axes: Ints = ()) -> Value:
    def squeezed(shape: Shape) -> Shape:
        return np.broadcast_to(0, shape).squeeze(tuple(_either(along, axes)) or None).shape

    return b.reshape(x, squeezed)


def unsqueeze(b: Builder, x: Value, along: Constant | None = None, *, axes: Ints = ()) -> Value:
    return b.reshape(x, partial(unsqueezed, axes=_either(along, axes)))


def transpose(b: Builder, x: Value, *, perm: Ints = ()) -> Value:
    return b.transpose(x, perm or range(len(x.shape))[::-1])


def expand(b: Builder, x: Value, target: Sizes) -> Value:
    return b.expand(x, target)


def concat(b: Builder, *inputs: Value, axis: int) -> Value:
    return b.concat(inputs, axis)


def slice_(
    b: Builder,
    x: Value,
    starts: Constant,
    ends: Constant,
    axes: Constant | None = None,
    steps: Constant | None = None,
) -> Value:
    cuts = map(slice, integers(starts), integers(ends), _either(steps, [1] * starts.size))
    return b.slice(x, dict(zip(_either(axes, range(starts.size)), cuts, strict=True)))


def split(
    b: Builder,
    x: Value,
    sizes: Constant | None = None,
    *,
    axis: int = 0,
    num_outputs: int = 1,
    split: Ints = (),
) -> list[Value]:
    length = x.shape[b.axis(x, axis)]
    step = -(-length // num_outputs)
    even = [min(step, length - start) for start in range(0, length, step)]
    return b.split(x, axis, _either(sizes, split) or even)


def gather(b: Builder, x: Value | Flattened, indices: Sizes, *, axis: int = 0) -> Value:
    if isinstance(x, Flattened):
        return _unflatten(b, x.source, indices)
    if not isinstance(indices, Constant):
        raise ModelError("its indices depend on the batch size")
    axis = b.axis(x, axis)
    picked = [range(x.shape[axis])[index] for index in integers(indices)]
    runs: list[range] = []
    for index in picked:
        if runs and runs[-1].stop == index:
            runs[-1] = range(runs[-1].start, index + 1)
        else:
            runs.append(range(index, index + 1))
    require(len(runs) <= 16, "its indices are scattered")
    y = b.concat([b.slice(x, {axis: slice(run.start, run.stop)}) for run in runs], axis)
    return b.view(y, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _unflatten(b: Builder, x: Value, indices: Sizes) -> Value:
    """torch's `as_strided`, which its exporter leaves after a global pool: a reshape, if nothing moves."""

    def shape_of(order: Constant) -> Constant:
        require(np.array_equal(order.ravel(), np.arange(order.size)), MIXES_BATCH)
        return np.array(order.shape)

    return b.reshape(x, reshaped, *b.fold(shape_of, indices))


def pad(
    b: Builder,
    x: Value,
    pads: Constant,
    value: Constant | None = None,
    axes: Constant | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Value:
    widths = [pair(integers(both)) for both in pads.reshape(2, -1).T]
    by_axis = dict(zip(_either(axes, range(len(x.shape))), widths, strict=True))
    return b.pad(x, by_axis, mode, float(value.item()) if value is not None and value.size else 0.0)


def if_(b: Builder, condition: Constant, *, then_branch: Program, else_branch: Program) -> Program:
    """torch writes `squeeze` so, as a test of a size."""
    return then_branch if condition.item() else else_branch


CONVERTERS: dict[str, Converter] = {
    "Abs": applying(Activation("Abs")),
    "Add": partial(arithmetic, "Add"),
    "AveragePool": partial(pool, "Avg"),
    "BatchNormalization": batch_norm,
    "Cast": cast,
    "CastLike": cast_like,
    "Celu": celu,
    "Clip": clip,
    "Concat": concat,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "Div": partial(arithmetic, "Div"),
    "Dropout": dropout,
    "Elu": elu,
    "Erf": applying(Activation("Erf")),
    "Exp": applying(Activation("Exp")),
    "Expand": expand,
    "Flatten": flatten,
    "Gather": gather,
    "Gelu": gelu,
    "Gemm": gemm,
    "GlobalAveragePool": partial(global_pool, "Avg"),
    "GlobalMaxPool": partial(global_pool, "Max"),
    "HardSigmoid": hard_sigmoid,
    "HardSwish": applying(Activation("Hardswish")),
    "Identity": identity,
    "If": if_,
    "LayerNormalization": layer_norm,
    "LeakyRelu": leaky_relu,
    "Log": applying(Activation("Log")),
    "LogSoftmax": partial(softmax, True),
    "MatMul": matmul,
    "Max": partial(arithmetic, "Max"),
    "MaxPool": partial(pool, "Max"),
    "Mean": mean,
    "Min": partial(arithmetic, "Min"),
    "Mish": applying(Activation("Mish")),
    "Mul": partial(arithmetic, "Mul"),
    "Neg": negate,
    "Pad": pad,
    "Pow": partial(arithmetic, "Pow"),
    "PRelu": partial(arithmetic, "PReLU"),
    "Reciprocal": reciprocal,
    "ReduceL2": partial(reduction, "L2"),
    "ReduceMax": partial(reduction, "Max"),
    "ReduceMean": partial(reduction, "Avg"),
    "ReduceSum": partial(reduction, "Sum"),
    "Relu": applying(ops.RELU),
    "Reshape": reshape,
    "Resize": resize,
    "Selu": selu,
    "Shape": shape,
    "Sigmoid": applying(Activation("Sigmoid")),
    "Size": size,
    "Slice": slice_,
    "Softmax": partial(softmax, False),
    "Softplus": applying(Activation("Softplus")),
    "Softsign": softsign,
    "Split": split,
    "Sqrt": applying(Activation("Sqrt")),
    "Squeeze": squeeze,
    "Sub": partial(arithmetic, "Sub"),
    "Sum": partial(arithmetic, "Add"),
    "Swish": swish,
    "Tanh": applying(Activation("Tanh")),
    "Transpose": transpose,
    "Unsqueeze": unsqueeze,
}

_BEFORE_OPSET_13: dict[str, Converter] = {
    "LogSoftmax": partial(softmax_before_opset_13, True),
    "Softmax": partial(softmax_before_opset_13, False),
}


def dialect(opset: int) -> Dialect:
    converters = CONVERTERS | (_BEFORE_OPSET_13 if opset < 13 else {})
    return Dialect(converters, partial(folder, opset=opset), shape_operators=("Shape", "Size"))
