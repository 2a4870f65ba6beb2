"""The three gradient ops that forward ops cannot express. Each takes a layer's output gradient and its input."""

from dataclasses import dataclass

from convserve.engine.errors import require
from convserve.engine.ops import Activation, Conv, Function, LayerNorm, Op, Shape

DIFFERENTIABLE: tuple[Function, ...] = (
    "ReLU",
    "Clip",
    "LeakyReLU",
    "Sigmoid",
    "Hardsigmoid",
    "Hardswish",
    "SiLU",
    "GELU",
    "GELUTanh",
    "Tanh",
    "Mish",
)


def _require_gradient(layer: Op, gradient: Shape, x: Shape) -> None:
    expected = layer.output_shape(x)
    require(gradient == expected, f"its gradient has shape {list(gradient)}, not {list(expected)}")


@dataclass(frozen=True)
class ActivationGradient(Op):
    """gradient · f′(x). Where f has a corner, the smaller of the two slopes is used."""

    layer: Activation

    def output_shape(self, *inputs: Shape) -> Shape:
        _require_gradient(self.layer, *inputs)
        return inputs[1]


@dataclass(frozen=True, eq=False)
class LayerNormGradient(Op):
    """The input gradient of a layer norm over the channels. In simpler ops, its variance would overflow fp16."""

    layer: LayerNorm

    def output_shape(self, *inputs: Shape) -> Shape:
        require(self.layer.axis == 1, f"it normalises the channels, not axis {self.layer.axis}")
        _require_gradient(self.layer, *inputs)
        return inputs[1]


@dataclass(frozen=True, eq=False)
class FilterGradient(Op):
    """One sample's gradient of a depthwise convolution's filter, as [1, channels, height, width]."""

    layer: Conv

    dtype = "float32"

    def output_shape(self, *inputs: Shape) -> Shape:
        require(self.layer.weight.shape[1] == 1, "only a depthwise convolution has a filter gradient")
        _require_gradient(self.layer, *inputs)
        return 1, len(self.layer.weight), *self.layer.window.size

    def macs(self, *inputs: Shape) -> int:
        return self.layer.macs(inputs[1])
