"""The three gradients that the forward ops cannot express. Each takes a layer's output gradient, then its input."""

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
    """gradient · f′(x). At a corner, the slope is that of the flatter side."""

    layer: Activation

    def output_shape(self, *inputs: Shape) -> Shape:
        _require_gradient(self.layer, *inputs)
        return inputs[1]


@dataclass(frozen=True, eq=False)
class LayerNormGradient(Op):
    """For a norm over the channels. Written in other ops, its variance would overflow fp16."""

    layer: LayerNorm

    def output_shape(self, *inputs: Shape) -> Shape:
        require(self.layer.axis == 1, f"it normalises the channels, not axis {self.layer.axis}")
        _require_gradient(self.layer, *inputs)
        return inputs[1]


@dataclass(frozen=True, eq=False)
class FilterGradient(Op):
    """[1, channels, height, width]: one sample's share of the gradient of a depthwise convolution's filter."""

    layer: Conv

    dtype = "float32"

    def output_shape(self, *inputs: Shape) -> Shape:
        require(self.layer.weight.shape[1] == 1, "only a depthwise convolution has a filter gradient")
        _require_gradient(self.layer, *inputs)
        return 1, len(self.layer.weight), *self.layer.window.size

    def macs(self, *inputs: Shape) -> int:
        return self.layer.macs(inputs[1])
