"""Counts the multiply-accumulates in the host's part of a file, to tell what share of a model a GPU runs."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from math import prod

import onnx
from onnx import helper

from convserve.engine.cpu.session import Session
from convserve.engine.errors import ModelError
from convserve.engine.ops import Shape
from convserve.models.formats.onnx.host_nodes import FileNodes, InputTypes, Part
from convserve.models.formats.onnx.varying_shapes import has_loop
from convserve.models.tensors import Tensors, TensorType

Count = Callable[[Shape, Shape, Shape], int]
"""From the shapes of a node's input, its weight and its output."""


def _convolution(x: Shape, weight: Shape, y: Shape) -> int:
    return prod(y) * prod(weight[1:])


def _product(x: Shape, weight: Shape, y: Shape) -> int:
    return prod(y) * x[-1]


def _recurrence(x: Shape, weight: Shape, y: Shape) -> int:
    """At each step, every gate multiplies the input and the hidden state."""
    return prod(x[:2]) * prod(weight[:2]) * (weight[2] + y[-1])


_COUNTS: dict[str, Count] = {
    **dict.fromkeys(["Conv", "ConvInteger", "DeformConv", "FusedConv", "QLinearConv"], _convolution),
    **dict.fromkeys(["MatMul", "MatMulInteger", "MatMulNBits", "QLinearMatMul"], _product),
    **dict.fromkeys(["GRU", "LSTM", "RNN"], _recurrence),
    "ConvTranspose": lambda x, weight, y: prod(x) * prod(weight[1:]),
    "Gemm": lambda x, weight, y: prod(x) * y[-1],
}


def count_macs(file: FileNodes, part: Part, example: Tensors, inferred: Mapping[str, TensorType]) -> int:
    """The MACs of one run on `example`, outside loops and branches. It runs only if some shape was not `inferred`."""
    layers = [(_COUNTS[node.op_type], _operands(node)) for node in part.nodes if node.op_type in _COUNTS]
    shapes = {name: array.shape for name, array in file.constants.items()}
    shapes |= {
        name: tuple(size or 0 for size in kind.shape) for name, kind in inferred.items() if kind.is_fixed
    }
    if unknown := sorted({name for _, names in layers for name in names} - shapes.keys()):
        with suppress(ModelError, TimeoutError):
            shapes |= _measured(file, part, example, unknown)
    total = 0
    for count, names in layers:
        with suppress(LookupError):  # a shape is still unknown, or has too few axes for the node to run
            total += count(*(shapes[name] for name in names))
    return total


def _operands(node: onnx.NodeProto) -> tuple[str, str, str]:
    weight = node.input[3 if node.op_type.startswith("QLinear") else 1]
    return node.input[0], weight, next(filter(None, node.output))


def _measured(file: FileNodes, part: Part, example: Tensors, tensors: list[str]) -> dict[str, Shape]:
    probes = [helper.make_node("Shape", [name], [f"{name}:shape"]) for name in tensors]
    needed = file.part(tensors, part.inputs)
    probing = Part([*needed.nodes, *probes], needed.inputs, [probe.output[0] for probe in probes])
    example = {name: example[name] for name in needed.inputs}
    inputs: InputTypes = {name: (x.dtype, None) for name, x in example.items()}
    session = Session(file.model(probing, inputs, {}), fuse=False, may_not_end=has_loop(needed.nodes))
    return {name: tuple(y.tolist()) for name, y in zip(tensors, session.run(None, example), strict=True)}
