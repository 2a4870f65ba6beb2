"""A small graph for each gradient rule, and for each way in which its op can be set up."""

import numpy as np

from convserve.engine import ops
from convserve.engine.gradients.backward import differentiate
from convserve.engine.gradients.ops import DIFFERENTIABLE
from tests.engine.cuda.networks import Network, window

ODD = {"size": (2, 4), "stride": (3, 2), "padding": (0, 4, 3, 1), "dilation": (2, 3)}
CONSTANTS = {"Clip": (-0.7, 0.9), "LeakyReLU": (0.1,), "Hardsigmoid": (0.4, 0.5)}


def _of(op):
    return lambda net, x: net(op, x)


def _activation(function):
    def build(net, x):
        wide = net(ops.Arithmetic("Mul", np.full((1, 1, 1, 1), 2, np.float32)), x)  # past ±3
        return net(ops.Activation(function, *CONSTANTS.get(function, ())), wide)

    return build


def _binary(operator, *shape):
    def build(net, x):
        positive = net.constant("Add", net(ops.Activation("Sigmoid"), net.input(*shape)), 1, 1, 1)
        return net(ops.Arithmetic(operator), x, positive)

    return build


def _depthwise(multiplier=1, size=3, **geometry):
    return lambda net, x: net.conv(x, x.shape[1] * multiplier, size, groups=x.shape[1], **geometry)


CASES = {
    **{function: _activation(function) for function in DIFFERENTIABLE},
    "ReLU6": lambda net, x: net(ops.RELU6, net(ops.Arithmetic("Mul", np.full((1, 1, 1, 1), 4, "f")), x)),
    "conv": lambda net, x: net.conv(x, 7, 3),
    "strided conv": lambda net, x: net.conv(x, 7, 3, stride=2),
    "conv that skips lines": lambda net, x: net.conv(x, 7, 1, stride=3),
    "conv padded past its filter": lambda net, x: net.conv(x, 7, 1, padding=2),
    "grouped conv": lambda net, x: net.conv(x, 6, groups=2, **ODD),
    "depthwise": _depthwise(),
    "strided depthwise": _depthwise(size=5, stride=2, padding=(1, 1, 2, 2)),
    "odd depthwise": _depthwise(3, **ODD),
    "linear": lambda net, x: net.linear(x, 5),
    "batch norm": lambda net, x: net.norm(x),
    "conv and batch norm": lambda net, x: net.unit(x, 7, 3, act=None),
    "layer norm": lambda net, x: net(ops.LayerNorm(net.uniform(10), net.normal(10), 1, 0.1), x),
    "layer norm, last axis": lambda net, x: net(ops.LayerNorm(net.uniform(8), None, 3), x),
    **{name: _binary(name, 10, 9, 8) for name in ("Add", "Sub", "Mul", "Div")},
    "Mul by channel": _binary("Mul", 10, 1, 1),
    "Sub by line": _binary("Sub", 1, 9, 1),
    "square": lambda net, x: net(ops.Arithmetic("Mul"), x, x),
    "constant minus": lambda net, x: net.constant("Sub", x, 10, 1, 1, first=True),
    "over a constant": lambda net, x: net.constant("Div", x, 1, 9, 8),
    "max pool": _of(ops.Pool("Max", window(3, 2))),
    "max pool, ceil mode": _of(ops.Pool("Max", window(2, 2, dilation=(1, 2), padding=0), ceil_mode=True)),
    "average pool, ceil mode": _of(ops.Pool("Avg", window(2, 2), ceil_mode=True)),
    "average pool with padding": _of(ops.Pool("Avg", window(3, 2), count_padding=True)),
    "global average": _of(ops.GLOBAL_AVERAGE),
    "mean of channels": _of(ops.Reduce("Avg", (1,))),
    "global maximum": _of(ops.Reduce("Max", (2, 3))),
    "softmax": _of(ops.Softmax(1)),
    "reshape": _of(ops.Reshape((1, 90, 8))),
    "transpose": _of(ops.Transpose((0, 2, 3, 1))),
    "concat": lambda net, x: net(ops.Concat(1), x, net.input(3, 9, 8), x),
    "slice": lambda net, x: net.channels(x, 2, 7),
    "pad": _of(ops.Pad(((0, 0), (0, 0), (1, 2), (0, 3)), value=5)),
    "squeeze-excite": lambda net, x: net.squeeze_excite(x),
}


def forward_and_backward(name):
    """The case's graph, and that of the gradients of its inputs and of any depthwise filter."""
    net = Network()
    graph = net.graph(CASES[name](net, net.input(10, 9, 8)))
    filters = {"filter": graph.nodes[0]} if "depthwise" in name else {}
    return graph, differentiate(graph, {x.name: x for x in graph.inputs} | filters)
