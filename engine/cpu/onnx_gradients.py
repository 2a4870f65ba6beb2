"""Writes the gradient ops as ONNX nodes."""

from itertools import product
from math import pi, sqrt

import numpy as np
import onnx

from convserve.engine.cpu.onnx_writer import Writer
from convserve.engine.ops import Activation, Conv, LayerNorm


def activation_gradient(write: Writer, layer: Activation, dy: str, x: str) -> str:
    return write("Mul", dy, _slope(write, layer, x))


def _slope(write: Writer, layer: Activation, x: str) -> str:
    one = write.floats(1)

    def line(factor: float, value: str, offset: float = 0) -> str:
        return write("Add", write("Mul", value, write.floats(factor)), write.floats(offset))

    def between(low: float, value: str, high: float) -> str:
        inside = write("Greater", value, write.floats(low)), write("Less", value, write.floats(high))
        return write("Cast", write("And", *inside), to=onnx.TensorProto.FLOAT)

    def sigmoid_slope(sigmoid: str) -> str:
        return write("Mul", sigmoid, write("Sub", one, sigmoid))

    def tanh_slope(tanh: str) -> str:
        return write("Sub", one, write("Mul", tanh, tanh))

    def gated(gate: str, gate_slope: str) -> str:
        """The slope of x · gate."""
        return write("Add", gate, write("Mul", x, gate_slope))

    match layer.function:
        case "ReLU":
            return write("Relu", write("Sign", x))
        case "Clip":
            return between(layer.alpha, x, layer.beta)
        case "LeakyReLU":
            return write("Where", write("Greater", x, write.floats(0)), one, write.floats(layer.alpha))
        case "Sigmoid":
            return sigmoid_slope(write("Sigmoid", x))
        case "Tanh":
            return tanh_slope(write("Tanh", x))
        case "Hardsigmoid":
            return line(layer.alpha, between(0, line(layer.alpha, x, layer.beta), 1))
        case "Hardswish":
            return gated(write("HardSigmoid", x, alpha=1 / 6, beta=0.5), line(1 / 6, between(-3, x, 3)))
        case "SiLU":
            return gated(gate := write("Sigmoid", x), sigmoid_slope(gate))
        case "GELU":
            density = line(1 / sqrt(2 * pi), write("Exp", line(-0.5, write("Mul", x, x))))
            return gated(line(0.5, write("Erf", line(sqrt(0.5), x)), 0.5), density)
        case "GELUTanh":  # (1 + tanh(u)) / 2 = sigmoid(2u)
            linear, square = sqrt(8 / pi), write("Mul", x, x)
            gate = write("Sigmoid", write("Mul", x, line(0.044715 * linear, square, linear)))
            return gated(gate, write("Mul", sigmoid_slope(gate), line(3 * 0.044715 * linear, square, linear)))
        case "Mish":
            gate = write("Tanh", write("Softplus", x))
            return gated(gate, write("Mul", tanh_slope(gate), write("Sigmoid", x)))
    raise TypeError(f"{layer.type} has no slope")


def layer_norm_gradient(write: Writer, layer: LayerNorm, dy: str, x: str) -> str:
    def mean(value: str) -> str:
        return write("ReduceMean", value, write.ints([1]))

    centred = write("Sub", x, mean(x))
    spread = write("Sqrt", write("Add", mean(write("Mul", centred, centred)), write.floats(layer.epsilon)))
    normal = write("Div", centred, spread)
    dy = write("Mul", dy, write.floats(layer.scale.reshape(-1, *[1] * len(write.node.output.shape[2:]))))
    along_normal = write("Mul", normal, mean(write("Mul", dy, normal)))
    return write("Div", write("Sub", write("Sub", dy, mean(dy)), along_normal), spread)


def filter_gradient(write: Writer, layer: Conv, dy: str, x: str) -> str:
    window, (_, channels, *positions) = layer.window, write.node.inputs[0].shape
    x = write("Gather", x, write.ints(np.arange(channels) // (channels // layer.groups)), axis=1)
    x = write("Pad", x, write.ints([0, 0, *window.padding[:2], 0, 0, *window.padding[2:]]))
    sums = []
    for tap in product(*map(range, window.size)):
        bounds = [(r.start, r.stop, axis, r.step) for axis, r in enumerate(window.under(tap, positions), 2)]
        seen = write("Slice", x, *map(write.ints, zip(*bounds, strict=True)))
        sums.append(write("ReduceSum", write("Mul", dy, seen), write.ints([2, 3])))
    return write("Reshape", write("Concat", *sums, axis=2), write.ints([-1, channels, *window.size]))
