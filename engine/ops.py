"""The operations that a graph is made of. Each states its own output shape, parameters and cost.

Shapes describe one sample in the source model's layout (NCHW for images). Axis 0 is the batch, and is written as 1.
No op moves or broadcasts that axis, and an op that computes across it sets `mixes_samples`. Axes are never negative.
Weights are float32.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from math import prod
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from convserve.engine.errors import require
from convserve.engine.window import Pair, Window

Shape = tuple[int, ...]
Array = NDArray[np.float32]
DType = Literal["float16", "float32", "int32", "uint8"]


def _image(shape: Shape) -> tuple[int, int, int]:
    require(len(shape) == 4, f"it takes an image [batch, channels, height, width], not {list(shape)}")
    return shape[1], shape[2], shape[3]


def _expect(what: str, array: Array | None, *shape: int) -> None:
    if array is not None:
        require(array.shape == shape, f"its {what} has shape {list(array.shape)}, not {list(shape)}")


def _inner_axis(axis: int, shape: Shape) -> None:
    require(0 < axis < len(shape), f"axis {axis} is the batch or lies outside {list(shape)}")


def _present(*arrays: Array | None) -> tuple[Array, ...]:
    return tuple(array for array in arrays if array is not None)


class Op(ABC):
    dtype: DType = "float16"
    """The type in which a GPU stores the output. The CPU keeps both kinds of float in float32."""
    reads_float32 = False
    """Whether its kernel takes inputs that are stored in float32, as well as fp16."""

    @abstractmethod
    def output_shape(self, *inputs: Shape) -> Shape:
        """Raises ModelError if the inputs do not suit the op or its weights."""

    @property
    def type(self) -> str:
        """What a summary calls this op."""
        return type(self).__name__

    @property
    def mixes_samples(self) -> bool:
        """Whether a sample's output depends on the other samples. If so, a batch may not be padded or split."""
        return False

    @property
    def parameters(self) -> tuple[Array, ...]:
        """The trained tensors."""
        return ()

    @property
    def statistics(self) -> tuple[Array, ...]:
        """The tensors that are stored but not trained."""
        return ()

    def macs(self, *inputs: Shape) -> int:
        """Multiply-accumulates in convolutions and matrix products, for one sample."""
        return 0


class _Weighted(Op):
    weight: Array
    bias: Array | None

    @property
    def parameters(self) -> tuple[Array, ...]:
        return _present(self.weight, self.bias)


class _Quantizable(_Weighted):
    weight_scales: Array | None

    def integer_weight(self) -> NDArray[np.int8]:
        """In a quantised layer, the int8 values that `weight_scales` multiplies."""
        assert self.weight_scales is not None
        return self.weight_steps(self.weight_scales).clip(-128, 127).astype(np.int8)

    def weight_steps(self, scales: Array) -> Array:
        """Each weight as the nearest whole multiple of its output channel's scale."""
        return np.asarray(np.rint(self.weight / scales.reshape(-1, *[1] * (self.weight.ndim - 1))))


@dataclass(frozen=True, eq=False)
class Conv(_Quantizable):
    weight: Array  # [out_channels, in_channels / groups, height, width]
    bias: Array | None
    window: Window
    groups: int = 1
    weight_scales: Array | None = None
    """In a quantised layer, one for each output channel, whose weights are int8 values times that scale."""
    uint8_weight_scales: Array | None = None
    """The same, for a file whose weights are uint8 values less a zero point. A GPU runs such a layer in float."""

    type = "Conv2D"

    def output_shape(self, *inputs: Shape) -> Shape:
        channels, height, width = _image(inputs[0])
        require(self.weight.ndim == 4, f"its weight has shape {list(self.weight.shape)}, not four axes")
        out_channels = len(self.weight)
        require(
            self.groups > 0 and channels % self.groups == 0 and out_channels % self.groups == 0,
            f"{self.groups} groups do not divide {channels} input and {out_channels} output channels",
        )
        _expect("weight", self.weight, out_channels, channels // self.groups, *self.window.size)
        _expect("bias", self.bias, out_channels)
        _expect("weight scale", self.weight_scales, out_channels)
        return 1, out_channels, *self.window.positions(height, width)

    def macs(self, *inputs: Shape) -> int:
        return self.weight.size * prod(self.output_shape(*inputs)[2:])


@dataclass(frozen=True, eq=False)
class ConvTranspose(_Weighted):
    """A transposed convolution.

    The window's padding is cropped from the output, and then `output_padding` is added at the bottom and the right.
    """

    weight: Array  # [in_channels, out_channels / groups, height, width]
    bias: Array | None
    window: Window
    groups: int = 1
    output_padding: Pair = (0, 0)

    type = "Conv2DTranspose"

    def output_shape(self, *inputs: Shape) -> Shape:
        channels, *size = _image(inputs[0])
        require(self.weight.ndim == 4, f"its weight has shape {list(self.weight.shape)}, not four axes")
        require(
            self.groups > 0 and channels % self.groups == 0,
            f"{self.groups} groups do not divide {channels} channels",
        )
        require(min(self.output_padding) >= 0, "its output padding is negative")
        window, out_channels = self.window, self.weight.shape[1] * self.groups
        _expect("weight", self.weight, channels, self.weight.shape[1], *window.size)
        _expect("bias", self.bias, out_channels)
        full = [(size[i] - 1) * window.stride[i] + window.span[i] + self.output_padding[i] for i in (0, 1)]
        return 1, out_channels, *(full[i] - window.padding[i] - window.padding[i + 2] for i in (0, 1))

    def macs(self, *inputs: Shape) -> int:
        return self.weight.size * prod(inputs[0][2:])


@dataclass(frozen=True, eq=False)
class Linear(_Quantizable):
    """A fully connected layer, over the last axis."""

    weight: Array  # [out_features, in_features]
    bias: Array | None
    weight_scales: Array | None = None
    uint8_weight_scales: Array | None = None
    """Both are as in `Conv`."""

    def output_shape(self, *inputs: Shape) -> Shape:
        shape = inputs[0]
        _inner_axis(len(shape) - 1, shape)
        require(self.weight.ndim == 2, f"its weight has shape {list(self.weight.shape)}, not two axes")
        _expect("weight", self.weight, len(self.weight), shape[-1])
        _expect("bias", self.bias, len(self.weight))
        _expect("weight scale", self.weight_scales, len(self.weight))
        return *shape[:-1], len(self.weight)

    def macs(self, *inputs: Shape) -> int:
        return self.weight.size * prod(inputs[0][:-1])


@dataclass(frozen=True, eq=False)
class Constant(Op):
    """The same tensor for every sample, such as a class token. Its input is used only for the batch size."""

    array: Array

    reads_float32 = True

    def output_shape(self, *inputs: Shape) -> Shape:
        require(self.array.shape[:1] == (1,), f"its shape {list(self.array.shape)} is not one sample's")
        return self.array.shape

    @property
    def parameters(self) -> tuple[Array, ...]:
        return (self.array,)


@dataclass(frozen=True)
class MatMul(Op):
    """The product of two computed tensors of equal rank, as matrices in their last two axes."""

    def output_shape(self, *inputs: Shape) -> Shape:
        a, b = inputs
        require(
            len(a) == len(b) > 2 and a[:-2] == b[:-2] and a[-1] == b[-2],
            f"shapes {list(a)} and {list(b)} do not multiply as matrices",
        )
        return *a[:-1], b[-1]

    def macs(self, *inputs: Shape) -> int:
        return prod(inputs[0]) * inputs[1][-1]


MAX_KEY_WIDTH = 128


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """softmax(scale · queries · keysᵀ + bias) · values, each of which is [1, heads..., length, width]."""

    scale: float
    bias: Array | None = None  # broadcasts to [1, heads..., queries, keys]; minus infinity masks a key
    trained: bool = False  # whether a summary counts the bias as a parameter

    def output_shape(self, *inputs: Shape) -> Shape:
        queries, keys, values = inputs
        scores = MatMul().output_shape(queries, (*keys[:-2], keys[-1], keys[-2]))
        require(keys[-1] <= MAX_KEY_WIDTH, f"its keys are {keys[-1]} wide, of at most {MAX_KEY_WIDTH}")
        if self.bias is not None:
            biased = Arithmetic("Add", self.bias).output_shape(scores)
            require(biased == scores, f"its bias is larger than its scores {list(scores)}")
        return MatMul().output_shape(scores, values)

    @property
    def parameters(self) -> tuple[Array, ...]:
        return _present(self.bias) if self.trained else ()

    def macs(self, *inputs: Shape) -> int:
        queries, keys, values = inputs
        return prod(queries[:-1]) * keys[-2] * (keys[-1] + values[-1])


@dataclass(frozen=True, eq=False)
class BatchNorm(Op):
    """Normalises axis 1 with the moving statistics or, without `use_global_stats`, with the batch's `Moments`."""

    scale: Array
    bias: Array
    mean: Array
    variance: Array
    epsilon: float = 1e-5
    use_global_stats: bool = True
    stored_as: tuple[str, ...] = field(default=(), repr=False)
    """The names by which its format's writer finds the moving statistics in the model's files."""

    type = "BatchNorm2D"

    @property
    def mixes_samples(self) -> bool:
        return not self.use_global_stats

    def output_shape(self, *inputs: Shape) -> Shape:
        _inner_axis(1, inputs[0])
        for what in ("scale", "bias", "mean", "variance"):
            _expect(what, getattr(self, what), inputs[0][1])
        return inputs[0]

    @property
    def parameters(self) -> tuple[Array, ...]:
        return self.scale, self.bias

    @property
    def statistics(self) -> tuple[Array, ...]:
        return self.mean, self.variance

    @property
    def gain(self) -> Array:
        """What each channel is multiplied by, when the moving statistics are used."""
        return np.asarray(self.scale / np.sqrt(self.variance + np.float32(self.epsilon)))


@dataclass(frozen=True)
class Moments(Op):
    """Each channel's mean and biased variance over the whole batch, as [1, channels, 2] for every sample."""

    dtype = "float32"
    mixes_samples = True

    def output_shape(self, *inputs: Shape) -> Shape:
        _inner_axis(1, inputs[0])
        return 1, inputs[0][1], 2


@dataclass(frozen=True, eq=False)
class LayerNorm(Op):
    """Normalises over one axis; reshape first to normalise over several."""

    scale: Array
    bias: Array | None
    axis: int
    epsilon: float = 1e-5

    def output_shape(self, *inputs: Shape) -> Shape:
        _inner_axis(self.axis, inputs[0])
        _expect("scale", self.scale, inputs[0][self.axis])
        _expect("bias", self.bias, inputs[0][self.axis])
        return inputs[0]

    @property
    def parameters(self) -> tuple[Array, ...]:
        return _present(self.scale, self.bias)


Function = Literal[
    "ReLU",
    "Clip",  # to [alpha, beta]; either may be infinite
    "LeakyReLU",  # slope alpha below zero
    "ELU",  # alpha (exp(x) - 1) below zero
    "Sigmoid",
    "Hardsigmoid",  # clip(alpha x + beta, 0, 1)
    "Hardswish",
    "SiLU",
    "GELU",
    "GELUTanh",
    "Tanh",
    "Softplus",
    "Mish",
    "Erf",
    "Exp",
    "Log",
    "Sqrt",
    "Abs",
    "Sin",
    "Cos",
]


@dataclass(frozen=True)
class Activation(Op):
    """A function that is applied to each element separately."""

    function: Function
    alpha: float = 0.0
    beta: float = 0.0

    @property
    def type(self) -> str:
        return "ReLU6" if self == RELU6 else self.function

    def output_shape(self, *inputs: Shape) -> Shape:
        return inputs[0]


RELU = Activation("ReLU")
RELU6 = Activation("Clip", 0.0, 6.0)


@dataclass(frozen=True)
class Quantize(Op):
    """Rounds to eight bits and back, as ONNX's QuantizeLinear and DequantizeLinear do together.

    The output is (clip(round(x / scale) + zero_point, 0, 255) - zero_point) * scale, with ties to even. An int8
    tensor is the same with 128 added to its zero point. A layer with `weight_scales` that reads this output can
    multiply integers.
    """

    scale: float
    zero_point: int

    def output_shape(self, *inputs: Shape) -> Shape:
        require(0 < self.scale < float("inf"), f"its scale is {self.scale}, not a positive number")
        require(0 <= self.zero_point <= 255, f"its zero point is {self.zero_point}, outside 0 to 255")
        return inputs[0]


@dataclass(frozen=True)
class DynamicQuantize(Op):
    """`Quantize`, with the scale and zero point that fit each sample's own range, widened to include zero.

    This is ONNX's DynamicQuantizeLinear at batch 1. At larger batches that takes one range for all samples, which
    would make a photo's answer depend on the others.
    """

    def output_shape(self, *inputs: Shape) -> Shape:
        _inner_axis(1, inputs[0])
        return inputs[0]


Operator = Literal["Add", "Sub", "Mul", "Div", "Max", "Min", "Pow", "PReLU"]


@dataclass(frozen=True, eq=False)
class Arithmetic(Op):
    """An operator on two inputs, or on one and a constant, of equal rank. Axes of size 1 broadcast."""

    operator: Operator
    constant: Array | None = None
    constant_first: bool = False
    trained: bool = False  # whether a summary counts the constant as a parameter

    @property
    def type(self) -> str:
        return self.operator

    def output_shape(self, *inputs: Shape) -> Shape:
        operands = inputs if self.constant is None else (*inputs, self.constant.shape)
        require(len(operands) == 2, f"it takes two operands, not {len(operands)}")
        a, b = operands
        require(
            len(a) == len(b) and b[0] == 1 and all(m == n or 1 in (m, n) for m, n in zip(a, b, strict=True)),
            f"shapes {list(a)} and {list(b)} do not broadcast",
        )
        return tuple(map(max, a, b))

    @property
    def parameters(self) -> tuple[Array, ...]:
        return _present(self.constant) if self.trained else ()


@dataclass(frozen=True)
class Pool(Op):
    kind: Literal["Max", "Avg"]
    window: Window
    ceil_mode: bool = False
    count_padding: bool = False  # whether an average counts padding; it never counts what `ceil_mode` adds

    @property
    def type(self) -> str:
        return f"{self.kind}Pool2D"

    def output_shape(self, *inputs: Shape) -> Shape:
        channels, height, width = _image(inputs[0])
        return 1, channels, *self.window.positions(height, width, self.ceil_mode)

    def divisors(self, image: Shape) -> Array:
        """The number of window elements that each output pixel's average divides by, as [height, width]."""
        window, positions = self.window, self.output_shape(image)[2:]

        def counted(i: int) -> Array:
            before, after, size = window.padding[i], window.padding[i + 2], image[2 + i]
            starts = np.arange(positions[i])[:, None] * window.stride[i] - before
            taps = starts + np.arange(window.size[i]) * window.dilation[i]
            low, high = (-before, size + after) if self.count_padding else (0, size)
            return np.asarray(((low <= taps) & (taps < high)).sum(axis=1), np.float32)

        return np.outer(counted(0), counted(1))


@dataclass(frozen=True)
class Reduce(Op):
    """The maximum or mean over `axes`, which remain with size 1. Over (2, 3), it is a global pool."""

    kind: Literal["Max", "Avg"]
    axes: tuple[int, ...]

    @property
    def type(self) -> str:
        if self.axes == (2, 3):
            return f"Adaptive{self.kind}Pool2D"
        return "ReduceMax" if self.kind == "Max" else "ReduceMean"

    def output_shape(self, *inputs: Shape) -> Shape:
        require(bool(self.axes) and self.axes == tuple(sorted(set(self.axes))), "its axes must ascend")
        for axis in self.axes:
            _inner_axis(axis, inputs[0])
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(inputs[0]))


GLOBAL_AVERAGE = Reduce("Avg", (2, 3))


@dataclass(frozen=True)
class Softmax(Op):
    axis: int
    log: bool = False

    @property
    def type(self) -> str:
        return "LogSoftmax" if self.log else "Softmax"

    def output_shape(self, *inputs: Shape) -> Shape:
        _inner_axis(self.axis, inputs[0])
        return inputs[0]


@dataclass(frozen=True)
class Resize(Op):
    """Resizes height and width. `coordinates` and `rounding` mean what they do in ONNX's Resize."""

    size: Pair
    mode: Literal["nearest", "linear"]
    coordinates: Literal["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"] = "half_pixel"
    rounding: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor"
    scales: tuple[float, float] | None = None  # the source's scales, if `size` had to be rounded down

    def output_shape(self, *inputs: Shape) -> Shape:
        return 1, _image(inputs[0])[0], *self.size


@dataclass(frozen=True)
class Reshape(Op):
    shape: Shape

    def output_shape(self, *inputs: Shape) -> Shape:
        require(
            self.shape[:1] == (1,) and prod(self.shape) == prod(inputs[0]),
            f"{list(inputs[0])} cannot become {list(self.shape)} with the batch kept first",
        )
        return self.shape


@dataclass(frozen=True)
class Transpose(Op):
    order: tuple[int, ...]

    def output_shape(self, *inputs: Shape) -> Shape:
        require(
            sorted(self.order) == list(range(len(inputs[0]))) and self.order[0] == 0,
            f"{list(self.order)} is not an order of the axes of {list(inputs[0])} that keeps the batch first",
        )
        return tuple(inputs[0][axis] for axis in self.order)


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def output_shape(self, *inputs: Shape) -> Shape:
        for shape in inputs:
            _inner_axis(self.axis, shape)
        others = {(shape[: self.axis], shape[self.axis + 1 :]) for shape in inputs}
        require(len(others) == 1, f"{[list(shape) for shape in inputs]} differ off axis {self.axis}")
        before, after = others.pop()
        return *before, sum(shape[self.axis] for shape in inputs), *after


@dataclass(frozen=True)
class Slice(Op):
    ranges: tuple[range, ...]  # the indices kept, for each axis

    def output_shape(self, *inputs: Shape) -> Shape:
        require(
            len(self.ranges) == len(inputs[0])
            and all(
                kept and kept[0] in range(size) and kept[-1] in range(size)
                for kept, size in zip(self.ranges, inputs[0], strict=True)
            ),
            f"the slice is empty or lies outside {list(inputs[0])}",
        )
        return tuple(map(len, self.ranges))


@dataclass(frozen=True)
class Pad(Op):
    widths: tuple[tuple[int, int], ...]  # before and after, for each axis
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant"
    value: float = 0.0

    def output_shape(self, *inputs: Shape) -> Shape:
        require(
            len(self.widths) == len(inputs[0])
            and self.widths[0] == (0, 0)
            and min(map(min, self.widths)) >= 0,
            f"{list(self.widths)} does not pad {list(inputs[0])} outwards with the batch left alone",
        )
        return tuple(size + sum(widths) for size, widths in zip(inputs[0], self.widths, strict=True))
