"""Small graphs with seeded random weights, scaled so that every activation stays near 1."""

from functools import cache
from itertools import count

import numpy as np

from convserve.engine import ops
from convserve.engine.cuda.launch import Job
from convserve.engine.cuda.plan import make_plan
from convserve.engine.cuda.problems import find_problems
from convserve.engine.cuda.targets import named_target
from convserve.engine.pictures import Normalization
from convserve.engine.tracer import Tracer
from convserve.engine.window import Window

IMAGENET = Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def _pair(value):
    return value if isinstance(value, tuple) else (value, value)


def window(size, stride=1, padding=None, dilation=1):
    """Padded to keep the size, unless `padding` says otherwise."""
    size, dilation = _pair(size), _pair(dilation)
    if padding is None:
        padding = tuple((n - 1) * d // 2 for n, d in zip(size, dilation, strict=True)) * 2
    return Window(size, _pair(stride), padding if isinstance(padding, tuple) else (padding,) * 4, dilation)


class Network:
    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self._tracer, self._numbers = Tracer(), count()

    def __call__(self, op, *inputs):
        return self._tracer.apply(f"{op.type}{next(self._numbers)}", op, *inputs)

    def input(self, *shape):
        return self._tracer.input(f"input{next(self._numbers)}", (1, *shape))

    def graph(self, *outputs):
        return self._tracer.graph({f"output{index}": value for index, value in enumerate(outputs)})

    def normal(self, *shape, scale=1.0):
        return self.random.normal(0, scale, shape).astype(np.float32)

    def uniform(self, *shape, low=0.5, high=1.5):
        return self.random.uniform(low, high, shape).astype(np.float32)

    def conv(self, x, channels, size=1, groups=1, **geometry):
        shape = channels, x.shape[1] // groups, *_pair(size)
        weight = self.normal(*shape, scale=np.prod(shape[1:]) ** -0.5)
        return self(ops.Conv(weight, self.normal(channels, scale=0.3), window(size, **geometry), groups), x)

    def norm(self, x):
        c = x.shape[1]
        return self(ops.BatchNorm(self.uniform(c), *self.normal(2, c, scale=0.3), self.uniform(c), 0.1), x)

    def unit(self, x, channels, size=1, act=ops.RELU, **options):
        y = self.norm(self.conv(x, channels, size, **options))
        return self(act, y) if act else y

    def depthwise(self, x, size=3, multiplier=1, act=ops.RELU6, **geometry):
        return self.unit(x, x.shape[1] * multiplier, size, act, groups=x.shape[1], **geometry)

    def linear(self, x, features):
        weight = self.normal(features, x.shape[-1], scale=x.shape[-1] ** -0.5)
        return self(ops.Linear(weight, self.normal(features)), x)

    def add(self, a, b):
        return self(ops.Arithmetic("Add"), a, b)

    def constant(self, operator, x, *shape, first=False):
        return self(ops.Arithmetic(operator, self.uniform(1, *shape), first), x)

    def bottleneck_tail(self, x, z, channels, stride=1):
        """From the 3×3 onwards. The shortcut projects `z` if it has another shape."""
        y = self.unit(self.unit(x, x.shape[1], 3, stride=stride), channels, act=None)
        if z.shape != y.shape:
            z = self.unit(z, channels, stride=stride, act=None)
        return self(ops.RELU, self.add(y, z))

    def inverted_residual(self, x, hidden, channels, size=3, act=ops.RELU6, **geometry):
        y = self.depthwise(self.unit(x, hidden, act=act) if hidden else x, size, act=act, **geometry)
        y = self.unit(y, channels, act=None)
        return self.add(y, x) if y.shape == x.shape else y

    def squeeze_excite(self, x):
        squeezed = self(ops.RELU, self.conv(self(ops.GLOBAL_AVERAGE, x), 6))
        return self(
            ops.Arithmetic("Mul"), x, self(ops.Activation("Sigmoid"), self.conv(squeezed, x.shape[1]))
        )

    def head(self, x, classes):
        return self.linear(self(ops.Reshape(x.shape[:2]), self(ops.GLOBAL_AVERAGE, x)), classes)


def small_classifier(size=16):
    """One of each block that the planner can fuse."""
    net = Network()
    x = net(ops.Pool("Max", window(3, 2)), net.unit(net.input(3, size, size), 16, 3, stride=2))
    x = net.bottleneck_tail(net.unit(x, 16), x, 40)
    return net.graph(net.head(net.inverted_residual(x, 48, 40), 10))


@cache
def resnet50():
    net = Network()
    x = net(ops.Pool("Max", window(3, 2)), net.unit(net.input(3, 224, 224), 64, 7, stride=2))
    for stage, (width, depth) in enumerate([(64, 3), (128, 4), (256, 6), (512, 3)]):
        for block in range(depth):
            x = net.bottleneck_tail(net.unit(x, width), x, 4 * width, stride=2 if stage and not block else 1)
    return net.graph(net.head(x, 1000))


@cache
def mobilenet_v2():
    net = Network()
    x = net.inverted_residual(net.unit(net.input(3, 224, 224), 32, 3, ops.RELU6, stride=2), 0, 16)
    for width, depth, stride in [(24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]:
        for block in range(depth):
            x = net.inverted_residual(x, 6 * x.shape[1], width, stride=1 if block else stride)
    return net.graph(net.head(net.unit(x, 1280, act=ops.RELU6), 1000))


def planned(graph, batch_size, sm=90, normalization=IMAGENET):
    """The cost model's plan for a fused graph, and the problems that it chose among."""
    problems = find_problems(graph, Job(named_target(f"sm_{sm}"), batch_size, normalization))
    return make_plan(graph, problems, {}), problems
