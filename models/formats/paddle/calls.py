"""Collects a Paddle program's inputs, constants and operator calls, for the parsers of both formats."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from convserve.engine.errors import require
from convserve.models.formats.importer.program import Constant, Input, OpCall, Program

SIZES = "sizes"
"""Our own operator, which joins a list of one-number tensors into a vector."""


def declared_input(name: str, tensor: str, dtype: str, shape: Sequence[int]) -> Input:
    require(dtype.startswith("float"), f"input {name} is {dtype}, and only float inputs are supported")
    return Input(name, tensor, [int(size) if size > 0 else None for size in shape])


class Calls:
    def __init__(self, parameters: Mapping[str, Constant], parameter_names: Mapping[str, str]) -> None:
        self.calls: list[OpCall] = []
        self.constants = {tensor: parameters[name] for tensor, name in parameter_names.items()}
        self._parameter_names = parameter_names
        self._counts: Counter[str] = Counter()

    def add(
        self, kind: str, inputs: Sequence[str], outputs: Sequence[str], attributes: Mapping[str, Any]
    ) -> None:
        """Records an operator call. One with weights is named after them: `conv2d_3` for `conv2d_3.w_0`."""
        weights = [self._parameter_names[tensor] for tensor in inputs if tensor in self._parameter_names]
        name = weights[0].rsplit(".", 1)[0] if weights and ".b_" not in weights[0] else None
        self.calls.append(OpCall(name or f"{kind}_{self._counts[kind]}", kind, inputs, outputs, attributes))
        self._counts[kind] += 1

    def constant(self, value: object) -> str:
        name = f"constant:{len(self.constants)}"
        self.constants[name] = np.array(value)
        return name

    def sizes(self, tensors: Sequence[str]) -> str:
        name = f"{SIZES}:{len(self.calls)}"
        self.add(SIZES, tensors, [name], {})
        return name

    def program(self, inputs: Sequence[Input], outputs: Mapping[int, tuple[str, str]]) -> Program:
        """The finished program. `outputs` maps each fetch op's column to the output's name and its tensor."""
        ordered = dict(outputs[column] for column in sorted(outputs))
        return Program(inputs, self.constants, self.calls, ordered, stored_names=self._parameter_names)
