"""Small quantised graphs whose scales are powers of two, so that float32 computes them without any rounding error."""

from functools import cache

import numpy as np

from convserve.engine import ops
from convserve.engine.cuda.kernels.resnet_unit import TILES, TRIAL_TILES
from tests.engine.cuda.networks import Network, window

PLACEMENTS = ("onnxruntime", "tensorrt")


class QuantizedNetwork(Network):
    """onnxruntime's quantiser rounds every layer's output. TensorRT's rounds the inputs, once for each reader, and
    with a zero point of 128."""

    def __init__(self, placement="onnxruntime", seed=0):
        super().__init__(seed)
        self.rounds_outputs = placement == "onnxruntime"

    def rounded(self, x, zero_point=128, scale=2.0**-5):
        return self(ops.Quantize(scale, zero_point), x)

    def input(self, *shape, zero_point=101):
        x = super().input(*shape)
        return self.rounded(x, zero_point) if self.rounds_outputs else x

    def read(self, x):
        return x if self.rounds_outputs else self.rounded(x)

    def written(self, y, act=None):
        y = self(act, y) if act else y
        if not self.rounds_outputs:
            return y
        return self.rounded(y, 0, 2.0**-6) if act in (ops.RELU, ops.RELU6) else self.rounded(y, 140)

    def conv(self, x, channels, size=1, groups=1, **geometry):
        shape = channels, x.shape[1] // groups, size, size
        integers = np.rint(self.normal(*shape, scale=50)).clip(-128, 127)
        exponent = np.rint(np.log2(50 * np.prod(shape[1:]) ** 0.5)) + self.random.integers(0, 2, channels)
        scales, bias = np.float32(2**-exponent), np.rint(self.normal(channels, scale=20)) / 64
        weight = integers * scales[:, None, None, None]
        return self(ops.Conv(weight, bias, window(size, **geometry), groups, scales), self.read(x))

    def unit(self, x, channels, size=1, act=ops.RELU, **options):
        return self.written(self.conv(x, channels, size, **options), act)

    def ending(self, y, z, stride=1):
        """A block's sum and ReLU. The shortcut projects `z` if it has another shape."""
        z = self.read(z) if z.shape == y.shape else self.unit(z, y.shape[1], stride=stride, act=None)
        return self.written(self.add(y, z), ops.RELU)

    def bottleneck_tail(self, x, z, channels, stride=1):
        return self.ending(
            self.unit(self.unit(x, x.shape[1], 3, stride=stride), channels, act=None), z, stride
        )

    def through_bytes(self, y):
        """A copy of `y` for a graph to return, which lets `y` itself be stored as bytes."""
        return self(ops.Pool("Max", window(1)), self.read(y))

    def resnet(self, size, stages, classes):
        x = self.unit(self.input(3, size, size), stages[0][0], 7, stride=2)
        x = self(ops.Pool("Max", window(3, 2)), x)
        for stage, (width, depth) in enumerate(stages):
            for block in range(depth):
                x = self.bottleneck_tail(self.unit(x, width), x, 4 * width, 2 if stage and not block else 1)
        return self.graph(self.head(x, classes))


@cache
def resnet50(placement):
    return QuantizedNetwork(placement).resnet(224, [(64, 3), (128, 4), (256, 6), (512, 3)], 1000)


def mma_tile_count(sm):
    """How many of resnet_unit's tiles an int8 layer can get. Turing adds the staged ones, and lacks one that spills."""
    tiles = TILES + TRIAL_TILES
    return len(tiles) - 1 if sm < 80 else sum(tile.method != "staged" for tile in tiles)
