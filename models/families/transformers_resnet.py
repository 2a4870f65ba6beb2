"""transformers' ResNet, whose layers are named and configured differently from timm's."""

from dataclasses import dataclass

from convserve.engine.graph import Value
from convserve.engine.ops import GLOBAL_AVERAGE, RELU, Activation
from convserve.models.families.layers import Module
from convserve.models.families.resnet import STEM_POOL


@dataclass(frozen=True)
class TransformersResNet:
    depths: tuple[int, ...]
    bottleneck: bool
    activation: Activation
    """After the stem and after each block. Inside a block it is always ReLU."""
    downsample_in_first_stage: bool
    downsample_in_bottleneck: bool
    """Whether a bottleneck's stride is in its first 1×1 convolution, as in the paper, or in its 3×3."""

    def build(self, net: Module, x: Value) -> Value:
        resnet = net / "resnet"
        x = _conv_layer(resnet / "embedder.embedder", x, 7, stride=2, activation=self.activation)
        x = resnet.apply("embedder.pooler", STEM_POOL, x)
        for stage, depth in enumerate(self.depths):
            for index in range(depth):
                stride = 2 if index == 0 and (stage > 0 or self.downsample_in_first_stage) else 1
                x = self._block(resnet / "encoder.stages" / stage / "layers" / index, x, stride)
        return net.classifier("classifier.1", net.flatten(resnet.apply("pooler", GLOBAL_AVERAGE, x)))

    def _block(self, block: Module, x: Value, stride: int) -> Value:
        if self.bottleneck:
            first, second = (stride, 1) if self.downsample_in_bottleneck else (1, stride)
            y = _conv_layer(block / "layer.0", x, 1, first, RELU)
            y = _conv_layer(block / "layer.1", y, 3, second, RELU)
            y = _conv_layer(block / "layer.2", y, 1)
        else:
            y = _conv_layer(block / "layer.1", _conv_layer(block / "layer.0", x, 3, stride, RELU), 3)
        if stride > 1 or x.shape[1] != y.shape[1]:
            x = _conv_layer(block / "shortcut", x, 1, stride)
        return block.apply("activation", self.activation, block.add(y, x))


def _conv_layer(
    layer: Module, x: Value, size: int, stride: int = 1, activation: Activation | None = None
) -> Value:
    x = layer.conv_bn("convolution", "normalization", x, size, stride)
    return layer.apply("activation", activation, x) if activation else x
