"""Appends nodes and constants to an ONNX model, under names that lead back to the graph node that they belong to."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper

from convserve.engine.cpu.onnx_model import OnnxModel
from convserve.engine.graph import Graph


class Writer:
    """Writes the ONNX nodes and constants for the graph node at `index`. Calling it appends one ONNX node.

    With `portable`, the model is a file for any runtime, so it has none of the workarounds for onnxruntime's speed.
    """

    def __init__(self, target: OnnxModel, graph: Graph, index: int, portable: bool) -> None:
        self.graph, self.node, self.portable = graph, graph.nodes[index], portable
        self._target, self._index, self._count = target, index, 0

    def __call__(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.several(1, op_type, *inputs, **attributes)[0]

    def several(self, count: int, op_type: str, *inputs: str, **attributes: Any) -> list[str]:
        """Appends an ONNX node that has `count` outputs, and returns their names."""
        names = [self._name() for _ in range(count)]
        self._target.proto.graph.node.append(helper.make_node(op_type, inputs, names, names[0], **attributes))
        return names

    def best(self, x: str, count: int) -> list[str]:
        """The largest values of each row, and their indices. A NaN, which cannot be sorted, counts as zero."""
        numbers = self("Where", self("IsNaN", x), self.floats(0), x)
        return self.several(2, "TopK", numbers, self.ints([count]))

    def inputs_of(self, tensor: str) -> list[str]:
        """The inputs of the ONNX node that has computed a tensor."""
        return next(
            list(node.input) for node in reversed(self._target.proto.graph.node) if tensor in node.output
        )

    def floats(self, values: ArrayLike) -> str:
        return self.constant(values, np.float32)

    def ints(self, values: ArrayLike) -> str:
        return self.constant(values, np.int64)

    def constant(self, values: ArrayLike, dtype: DTypeLike) -> str:
        name = self._name()
        self._target.constants[name] = np.asarray(values, dtype)
        return name

    def _name(self) -> str:
        self._count += 1
        return f"{self._index}/{self._count}"
