"""timm's ConvNeXt. Its linear layers become 1×1 convolutions, so that nothing is ever transposed."""

from dataclasses import dataclass, replace
from typing import Self

from convserve.engine.errors import require
from convserve.engine.graph import Value
from convserve.engine.ops import Arithmetic, Conv
from convserve.engine.window import Window
from convserve.models.families.layers import ACTIVATIONS, Module
from convserve.models.sources.config import Config


@dataclass(frozen=True)
class ConvNeXt:
    """One variant of ConvNeXt. The fields are named as timm's arguments are."""

    depths: tuple[int, ...]
    stem_type: str = "patch"
    head_norm_first: bool = False
    act_layer: str = "gelu"
    norm_eps: float = 1e-6

    first_conv = "stem.0"

    def customized(self, args: Config) -> Self:
        args.ignore("dims", "conv_mlp", "ls_init_value", "head_init_scale")
        return replace(
            self,
            depths=args.counts("depths", self.depths),
            stem_type=args.choice("stem_type", self.stem_type, ("patch", "overlap", "overlap_tiered")),
            head_norm_first=args.flag("head_norm_first", self.head_norm_first),
            act_layer=args.choice("act_layer", self.act_layer, ACTIVATIONS),
            norm_eps=args.positive("norm_eps", self.norm_eps),
        )

    def build(self, net: Module, x: Value, pool: str) -> Value:
        net = replace(net, epsilon=self.norm_eps)
        x = self._stem(net / "stem", x)
        for number, depth in enumerate(self.depths):
            stage = net / "stages" / number
            if number:
                x = _patches(stage, "downsample.1", stage.layer_norm("downsample.0", x), 2)
            for index in range(depth):
                x = self._block(stage / "blocks" / index, x)
        head = net / "head"
        if self.head_norm_first:
            x = head.global_pool(net.layer_norm("norm_pre", x), pool)
        else:
            x = head.layer_norm("norm", head.global_pool(x, pool))
        return head.classifier("fc", head.flatten(x))

    def _stem(self, stem: Module, x: Value) -> Value:
        if self.stem_type == "patch":
            return stem.layer_norm("1", _patches(stem, "0", x, 4))
        x = stem.conv("0", x, 3, stride=2, bias=True)
        return stem.layer_norm("2", stem.conv("1", x, 3, stride=2, bias=True))

    def _block(self, block: Module, x: Value) -> Value:
        y = block.layer_norm("norm", block.conv("conv_dw", x, 7, groups=x.shape[1], bias=True))
        y = block.apply("mlp.act", ACTIVATIONS[self.act_layer], _pointwise(block, "mlp.fc1", y))
        y = _pointwise(block, "mlp.fc2", y)
        gamma = block["gamma"]
        require(
            gamma.shape == x.shape[1:2],
            f"the weight {block.prefix}gamma has shape {list(gamma.shape)}, not [{x.shape[1]}]",
        )
        return block.add(
            block.apply("gamma", Arithmetic("Mul", gamma.reshape(1, -1, 1, 1), trained=True), y), x
        )


def _patches(module: Module, name: str, x: Value, size: int) -> Value:
    return replace(module, padding="none").conv(name, x, size, stride=size, bias=True)


def _pointwise(module: Module, name: str, x: Value) -> Value:
    """A 1×1 convolution. The small variants store it as a convolution, and the large ones as a linear layer."""
    weight = module[f"{name}.weight"]
    if weight.ndim == 2:
        weight = weight[:, :, None, None]
    return module.apply(name, Conv(weight, module[f"{name}.bias"], Window((1, 1))), x)
