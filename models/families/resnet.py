"""timm's ResNet, with its variants: deep stems, pooled shortcuts, groups (ResNeXt) and squeeze-excite."""

from dataclasses import dataclass, replace
from typing import Self

from convserve.engine.graph import Value
from convserve.engine.ops import RELU, Pool
from convserve.engine.window import Window
from convserve.models.families.layers import ACTIVATIONS, SIGMOID, Module
from convserve.models.sources.config import Config

STEM_POOL = Pool("Max", Window((3, 3), (2, 2), (1, 1, 1, 1)))
SHORTCUT_POOL = Pool("Avg", Window((2, 2), (2, 2)), ceil_mode=True)


@dataclass(frozen=True)
class ResNet:
    """One variant of ResNet. The fields are named after timm's arguments."""

    layers: tuple[int, ...]
    bottleneck: bool = True
    cardinality: int = 1
    stem_type: str = ""
    avg_down: bool = False
    se: bool = False
    act_layer: str = "relu"

    @property
    def first_conv(self) -> str:
        return "conv1.0" if self.stem_type else "conv1"

    def customized(self, args: Config) -> Self:
        args.ignore("channels", "base_width", "stem_width", "block_reduce_first", "zero_init_last")
        return replace(
            self,
            layers=args.counts("layers", self.layers),
            cardinality=args.count("cardinality", self.cardinality),
            stem_type=args.choice("stem_type", self.stem_type, ("", "deep", "deep_tiered")),
            avg_down=args.flag("avg_down", self.avg_down),
            act_layer=args.choice("act_layer", self.act_layer, ACTIVATIONS),
        )

    def build(self, net: Module, x: Value, pool: str) -> Value:
        x = net.apply("maxpool", STEM_POOL, self._stem(net, x))
        for stage, depth in enumerate(self.layers, 1):
            for index in range(depth):
                x = self._block(net / f"layer{stage}" / index, x, stride=2 if stage > 1 and index == 0 else 1)
        return net.classifier("fc", net.flatten(net.global_pool(x, pool)))

    def _activate(self, module: Module, name: str, x: Value) -> Value:
        return module.apply(name, ACTIVATIONS[self.act_layer], x)

    def _stem(self, net: Module, x: Value) -> Value:
        if not self.stem_type:
            return self._activate(net, "act1", net.conv_bn("conv1", "bn1", x, 7, stride=2))
        x = self._activate(net, "conv1.2", net.conv_bn("conv1.0", "conv1.1", x, 3, stride=2))
        x = self._activate(net, "conv1.5", net.conv_bn("conv1.3", "conv1.4", x, 3))
        return self._activate(net, "act1", net.conv_bn("conv1.6", "bn1", x, 3))

    def _block(self, block: Module, x: Value, stride: int) -> Value:
        if self.bottleneck:
            y = self._activate(block, "act1", block.conv_bn("conv1", "bn1", x))
            y = self._activate(block, "act2", block.conv_bn("conv2", "bn2", y, 3, stride, self.cardinality))
            y = block.conv_bn("conv3", "bn3", y)
        else:
            y = self._activate(block, "act1", block.conv_bn("conv1", "bn1", x, 3, stride))
            y = block.conv_bn("conv2", "bn2", y, 3)
        if self.se:
            y = block.squeeze_excite(y, "fc1", RELU, "fc2", SIGMOID)
        if stride > 1 or x.shape[1] != y.shape[1]:
            x = self._project(block / "downsample", x, stride)
        return self._activate(block, "act3" if self.bottleneck else "act2", block.add(y, x))

    def _project(self, shortcut: Module, x: Value, stride: int) -> Value:
        if not self.avg_down:
            return shortcut.conv_bn("0", "1", x, stride=stride)
        return shortcut.conv_bn("1", "2", shortcut.apply("0", SHORTCUT_POOL, x) if stride > 1 else x)
