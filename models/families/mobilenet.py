"""Stacks of depthwise blocks: MobileNetV2 and V3, EfficientNet and its Lite, and PP-LCNet."""

from dataclasses import dataclass, replace
from math import ceil
from typing import Literal, Self

from convserve.engine.graph import Value
from convserve.engine.ops import RELU
from convserve.models.families.layers import ACTIVATIONS, HARD_SIGMOID, SIGMOID, Module
from convserve.models.sources.config import Config


@dataclass(frozen=True)
class Stage:
    """A sequence of blocks of one kind. Only the first has the stride.

    inverted:   1×1 expansion, depthwise, linear 1×1 projection, and a residual where the shape allows
    separable:  the same without the expansion
    plain:      depthwise and 1×1, both activated, with no residual
    pointwise:  one activated 1×1
    """

    block: Literal["inverted", "separable", "plain", "pointwise"]
    depth: int
    kernel: int = 3
    stride: int = 1
    se: bool = False
    relu: bool = False  # instead of the network's activation
    later_kernel: int | None = None  # after the first block, where it differs


@dataclass(frozen=True)
class MobileNet:
    """One stack of depthwise blocks. Fields that timm has as arguments are named as they are there."""

    stages: tuple[Stage, ...]
    act_layer: str
    v3: bool = False
    """Whether it follows MobileNetV3: a hard-sigmoid SE gate, and the last convolution after the global pool."""
    depth_multiplier: float = 1.0
    fix_first_last: bool = False
    """Whether the first and last stages are exempt from `depth_multiplier`."""
    pad_type: str = ""
    bn_eps: float = 1e-5

    first_conv = "conv_stem"

    def customized(self, args: Config) -> Self:
        args.ignore("channel_multiplier", "channel_divisor", "bn_momentum")
        return replace(
            self,
            act_layer=args.choice("act_layer", self.act_layer, ACTIVATIONS),
            depth_multiplier=args.positive("depth_multiplier", self.depth_multiplier),
            pad_type=args.choice("pad_type", self.pad_type, ("", "same")),
            bn_eps=args.positive("bn_eps", self.bn_eps),
        )

    def build(self, net: Module, x: Value, pool: str) -> Value:
        net = replace(net, epsilon=self.bn_eps, padding="same" if self.pad_type else "symmetric")
        activation = ACTIVATIONS[self.act_layer]
        x = net.apply("bn1.act", activation, net.conv_bn("conv_stem", "bn1", x, 3, stride=2))
        for number, stage in enumerate(self.stages):
            fixed = self.fix_first_last and number in (0, len(self.stages) - 1)
            later = replace(stage, stride=1, kernel=stage.later_kernel or stage.kernel)
            for index in range(stage.depth if fixed else ceil(stage.depth * self.depth_multiplier)):
                x = self._block(net / "blocks" / number / index, x, later if index else stage)
        if self.v3:
            x = net.apply("act2", activation, net.conv("conv_head", net.global_pool(x, pool), bias=True))
        else:
            x = net.global_pool(net.apply("bn2.act", activation, net.conv_bn("conv_head", "bn2", x)), pool)
        return net.classifier("classifier", net.flatten(x))

    def _block(self, block: Module, x: Value, stage: Stage) -> Value:
        activation = RELU if stage.relu else ACTIVATIONS[self.act_layer]

        def activated(
            conv: str, norm: str, x: Value, size: int = 1, stride: int = 1, groups: int = 1
        ) -> Value:
            return block.apply(f"{norm}.act", activation, block.conv_bn(conv, norm, x, size, stride, groups))

        def depthwise(norm: str, x: Value) -> Value:
            x = activated("conv_dw", norm, x, stage.kernel, stage.stride, groups=x.shape[1])
            if not stage.se:
                return x
            inner, gate = (RELU, HARD_SIGMOID) if self.v3 else (activation, SIGMOID)
            return block.squeeze_excite(x, "conv_reduce", inner, "conv_expand", gate)

        match stage.block:
            case "pointwise":
                return activated("conv", "bn1", x)
            case "plain":
                return activated("conv_pw", "bn2", depthwise("bn1", x))
            case "separable":
                y = block.conv_bn("conv_pw", "bn2", depthwise("bn1", x))
            case "inverted":
                y = block.conv_bn("conv_pwl", "bn3", depthwise("bn2", activated("conv_pw", "bn1", x)))
        return block.add(y, x) if stage.stride == 1 and y.shape == x.shape else y
