"""The fused ops that the passes produce, each the work of one kernel."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from convserve.engine.cuda.layout import as_image
from convserve.engine.ops import Activation, Arithmetic, Array, Conv, Op, Shape
from convserve.engine.window import Window

POINTWISE = Window((1, 1))


@dataclass(frozen=True, eq=False)
class Affine:
    """x · scale + shift, for each channel."""

    scale: Array
    shift: Array


Epilogue = tuple[Activation | Affine, ...]
"""Elementwise steps that a kernel applies to its result before storing it."""

MAX_EPILOGUE_STEPS = 4
MAX_GATHER_INPUTS = 8


@dataclass(frozen=True, eq=False)
class ResNetUnit(Op):
    """epilogue(conv(x · gate) + r), where r is nothing, z if `residual`, or `shortcut`(z).

    The inputs are x, then the per-channel gate if `gated`, then z if r needs it.
    """

    conv: Conv
    gated: bool = False
    residual: bool = False
    shortcut: Conv | None = None
    epilogue: Epilogue = ()

    def output_shape(self, *inputs: Shape) -> Shape:
        # A linear layer is a pointwise convolution, of an input of any rank.
        shape = self.conv.output_shape(as_image(inputs[0]))
        return shape if len(inputs[0]) == 4 else (*shape[:2], *inputs[0][2:])

    def macs(self, *inputs: Shape) -> int:
        shortcut = self.shortcut.macs(as_image(inputs[-1])) if self.shortcut else 0
        return self.conv.macs(as_image(inputs[0])) + shortcut

    @property
    def plain(self) -> bool:
        """Whether it is one ungrouped convolution of one input."""
        return self.conv.groups == 1 and not (self.gated or self.residual or self.shortcut)


@dataclass(frozen=True, eq=False)
class Depthwise(Op):
    """epilogue(conv(x)), for a convolution with a group for each input channel."""

    conv: Conv
    epilogue: Epilogue = ()

    def output_shape(self, *inputs: Shape) -> Shape:
        return self.conv.output_shape(*inputs)

    def macs(self, *inputs: Shape) -> int:
        return self.conv.macs(*inputs)

    @property
    def multiplier(self) -> int:
        return len(self.conv.weight) // self.conv.groups


@dataclass(frozen=True, eq=False)
class Elementwise(Op):
    """epilogue(arithmetic(operands) + z), or with no arithmetic epilogue(x). z is last, if `residual`.

    An input has the output's shape, or one value for each channel.
    """

    arithmetic: Arithmetic | None = None
    residual: bool = False
    epilogue: Epilogue = ()

    def output_shape(self, *inputs: Shape) -> Shape:
        operands = inputs[:-1] if self.residual else inputs
        return self.arithmetic.output_shape(*operands) if self.arithmetic else operands[0]


@dataclass(frozen=True, eq=False)
class Gather(Op):
    """Moves values. Each output element names its origin in the inputs, flattened and laid end to end."""

    origins: NDArray[np.int32]  # has the output's shape; -1 stands for `fill`
    fill: float = 0.0

    def output_shape(self, *inputs: Shape) -> Shape:
        return self.origins.shape


@dataclass(frozen=True)
class View(Op):
    """Another shape for the same memory. It needs no launch."""

    shape: Shape

    def output_shape(self, *inputs: Shape) -> Shape:
        return self.shape


@dataclass(frozen=True)
class Ingest(Op):
    """Turns an input, as the host sends it, into an activation."""

    def output_shape(self, *inputs: Shape) -> Shape:
        return inputs[0]
