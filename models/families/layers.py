"""The layers that all families are built from, each recorded under its name in the checkpoint.

A builder states what the weights cannot tell: depths, kernel sizes, strides, groups, activations. Widths are
read from the weights.
"""

from dataclasses import dataclass, replace
from math import prod
from typing import Literal

import numpy as np

from convserve.engine import ops
from convserve.engine.graph import Value
from convserve.engine.ops import Activation, Array, Op
from convserve.engine.tracer import Tracer
from convserve.engine.window import Window
from convserve.models.families.padding import same_padding
from convserve.models.sources.weights import Weights

SIGMOID = Activation("Sigmoid")
HARD_SIGMOID = Activation("Hardsigmoid", 1 / 6, 1 / 2)

ACTIVATIONS = {
    "relu": ops.RELU,
    "relu6": ops.RELU6,
    "leaky_relu": Activation("LeakyReLU", 0.01),
    "silu": Activation("SiLU"),
    "swish": Activation("SiLU"),
    "hard_swish": Activation("Hardswish"),
    "mish": Activation("Mish"),
    "gelu": Activation("GELU"),
    "gelu_tanh": Activation("GELUTanh"),
}
"""The activation functions, by timm's names."""

GLOBAL_POOLS = ("avg", "max", "avgmax", "catavgmax")

Padding = Literal["symmetric", "same", "none"]
"""`same` is TensorFlow's: just enough for ceil(size / stride) outputs, with any odd pixel at the far end."""


@dataclass(frozen=True)
class Module:
    """A module in the checkpoint's hierarchy of names. `module / "name"` is its child."""

    tracer: Tracer
    weights: Weights
    epsilon: float = 1e-5
    padding: Padding = "symmetric"
    prefix: str = ""
    headless: bool = False
    """Whether the checkpoint has no classifier, so that its output is the pooled features."""

    def __truediv__(self, name: str | int) -> "Module":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __getitem__(self, name: str) -> Array:
        return self.weights[self.prefix + name]

    def apply(self, name: str, op: Op, *inputs: Value) -> Value:
        return self.tracer.apply(self.prefix + name, op, *inputs)

    def add(self, x: Value, shortcut: Value) -> Value:
        return self.apply("add", ops.Arithmetic("Add"), x, shortcut)

    def conv(
        self, name: str, x: Value, size: int = 1, stride: int = 1, groups: int = 1, bias: bool = False
    ) -> Value:
        window = Window((size, size), (stride, stride))
        if self.padding == "same":
            window = replace(window, padding=same_padding((x.shape[2], x.shape[3]), window))
        elif self.padding == "symmetric":
            window = replace(window, padding=(size // 2,) * 4)
        op = ops.Conv(self[f"{name}.weight"], self[f"{name}.bias"] if bias else None, window, groups)
        return self.apply(name, op, x)

    def conv_bn(
        self, conv: str, norm: str, x: Value, size: int = 1, stride: int = 1, groups: int = 1
    ) -> Value:
        x = self.conv(conv, x, size, stride, groups)
        scale, bias, mean, variance = (
            self[f"{norm}.{part}"] for part in ("weight", "bias", "running_mean", "running_var")
        )
        stored = f"{self.prefix}{norm}.running_mean", f"{self.prefix}{norm}.running_var"
        return self.apply(norm, ops.BatchNorm(scale, bias, mean, variance, self.epsilon, stored_as=stored), x)

    def layer_norm(self, name: str, x: Value) -> Value:
        """Normalises each pixel over its channels."""
        return self.apply(
            name, ops.LayerNorm(self[f"{name}.weight"], self[f"{name}.bias"], 1, self.epsilon), x
        )

    def classifier(self, name: str, x: Value) -> Value:
        if self.headless:
            return x
        return self.apply(name, ops.Linear(self[f"{name}.weight"], self[f"{name}.bias"]), x)

    def flatten(self, x: Value) -> Value:
        return self.apply("flatten", ops.Reshape((1, prod(x.shape))), x)

    def squeeze_excite(
        self, x: Value, squeeze: str, activation: Activation, excite: str, gate: Activation
    ) -> Value:
        """Scales each channel by a gate computed from the means of all."""
        se = self / "se"
        y = se.apply("pool", ops.GLOBAL_AVERAGE, x)
        y = se.apply("act", activation, se.conv(squeeze, y, bias=True))
        y = se.apply("gate", gate, se.conv(excite, y, bias=True))
        return se.apply("scale", ops.Arithmetic("Mul"), x, y)

    def global_pool(self, x: Value, kind: str) -> Value:
        """Pools each channel over the whole image. `kind` is one of timm's, as in `GLOBAL_POOLS`."""
        if kind in ("avg", "max"):
            return self.apply("global_pool", ops.Reduce("Avg" if kind == "avg" else "Max", (2, 3)), x)
        pool = self / "global_pool"
        average = pool.apply("avg", ops.GLOBAL_AVERAGE, x)
        maximum = pool.apply("max", ops.Reduce("Max", (2, 3)), x)
        if kind == "catavgmax":
            return pool.apply("concat", ops.Concat(1), average, maximum)
        half = np.full((1, 1, 1, 1), 0.5, np.float32)
        return pool.apply("halve", ops.Arithmetic("Mul", half), pool.add(average, maximum))
