"""Turns a program into a graph, or names together everything that stands in the way.

A converter is a function `(builder, *inputs, **attributes)`, and its signature says what is supported: an
input annotated `Constant` must be known at load, an attribute that it doesn't take is refused, and so is a
value outside a `Literal`. It returns its outputs, or a `Program` to run in its place.
"""

import inspect
import reprlib
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

import numpy as np

from convserve.engine.errors import ModelError
from convserve.engine.graph import Graph, Value
from convserve.engine.ops import Arithmetic, Shape, require
from convserve.models.importer.builder import Builder
from convserve.models.importer.operands import (
    BatchDependent,
    Flattened,
    Operand,
    Sizes,
    bounded,
)
from convserve.models.importer.patterns import restore_layers
from convserve.models.importer.program import Call, Constant, Program

Converter = Callable[..., Any]

MALFORMED = (ArithmeticError, AttributeError, LookupError, MemoryError, RecursionError, TypeError, ValueError)
"""What code that trusts a file's structure raises on a damaged one."""


@dataclass(frozen=True)
class Dialect:
    converters: Mapping[str, Converter]
    folder: Callable[[Call], Callable[..., Any] | None]
    """The function of arrays that computes a call whose inputs are all constants, if there is one."""
    shape_operators: Collection[str]
    """Those that make a constant from a computed tensor."""


@dataclass(frozen=True)
class _Lost:
    """An output of a refused call. The walk goes on past it, to find what else must be refused."""

    constant: bool


@dataclass(frozen=True)
class _Omitted:
    """An optional output that we don't compute. It matters only if something reads it."""

    complaint: str
    layer: str


def translate(
    program: Program, dialect: Dialect, shapes: Sequence[Shape], trained: Collection[Constant] = ()
) -> Graph:
    builder = Builder(program.batch_sizes(), trained)
    walk = _Walk(builder, dialect)
    for declared, shape in zip(program.inputs, shapes, strict=True):
        walk.scope[declared.tensor] = builder.tracer.input(declared.name, bounded(shape))
    with np.errstate(all="ignore"):
        results = walk.run(program)
    require(not walk.complaints, f"unsupported: {'; '.join(map(_located, walk.complaints.items()))}")
    outputs = {}
    for name, result in zip(program.outputs, results, strict=True):
        require(not isinstance(result, Flattened), f"output {name} {_KINDS[Flattened]}")
        if not isinstance(result, Value):
            raise ModelError(f"output {name} is not computed from the values of the inputs")
        outputs[name] = result
    graph = restore_layers(builder.tracer.graph(outputs))
    for node in graph.nodes:
        weights = () if isinstance(node.op, Arithmetic) else (*node.op.parameters, *node.op.statistics)
        require(
            all(np.isfinite(x).all() for x in weights), f"a weight of layer {node.name} holds NaN or infinity"
        )
    return graph


def _located(complaint: tuple[str, list[str]]) -> str:
    text, (first, *others) = complaint
    return f"{text} (at {first}{f' and {len(others)} more' if others else ''})"


class _Walk:
    def __init__(self, builder: Builder, dialect: Dialect) -> None:
        self._builder, self._dialect = builder, dialect
        self.scope: dict[str, Operand | _Lost | _Omitted] = {}
        self.complaints: defaultdict[str, list[str]] = defaultdict(list)

    def run(self, program: Program) -> list[Operand | _Lost]:
        self.scope.update(program.constants)
        for call in program.calls:
            results = self._call(call, [self._read(name) if name else None for name in call.inputs])
            for index, name in enumerate(call.outputs):
                omitted = _Omitted(f"output {index + 1} of {call.type}", call.name)
                self.scope[name] = results[index] if index < len(results) else omitted
        return [self._read(name) for name in program.outputs.values()]

    def _read(self, name: str) -> Operand | _Lost:
        require(name in self.scope, f"the file is damaged: tensor {name} is used before anything computes it")
        operand = self.scope[name]
        if isinstance(operand, _Omitted):
            self.complaints[operand.complaint].append(operand.layer)
            return _Lost(constant=False)
        return operand

    def _call(self, call: Call, operands: list[Any]) -> Sequence[Operand | _Lost]:
        constant = all(x.constant if isinstance(x, _Lost) else isinstance(x, Sizes | None) for x in operands)
        folder = self._dialect.folder(call) if constant else None
        converter = self._dialect.converters.get(call.type)
        if folder:
            complaints = []
        elif converter:
            complaints = _attribute_complaints(call, converter)
        else:
            complaints = [f"operator {call.type}"]
        if not complaints and not any(isinstance(x, _Lost) for x in operands):
            try:
                return self._builder.fold(folder, *operands) if folder else self._convert(call, operands)
            except ModelError as error:
                complaints = [f"{call.type}, because {str(error).removeprefix(f'layer {call.name}: ')}"]
            except MALFORMED as error:
                complaints = [f"a malformed {call.type}: {error}"]
        for complaint in complaints:
            self.complaints[complaint].append(call.name)
        return [_Lost(bool(folder) or call.type in self._dialect.shape_operators)] * len(call.outputs)

    def _convert(self, call: Call, operands: list[Any]) -> Sequence[Operand | _Lost]:
        converter = self._dialect.converters[call.type]
        signature = _signature(converter)
        for name, given in signature.bind(self._builder, *operands, **call.attributes).arguments.items():
            parameter = signature.parameters[name]
            for operand in given if parameter.kind is parameter.VAR_POSITIONAL else [given]:
                if not _suits(operand, parameter.annotation):
                    raise ModelError(f"its input {name} {_KINDS.get(type(operand), 'is a constant')}")
        self._builder.layer = call.name
        result = converter(self._builder, *operands, **call.attributes)
        if isinstance(result, Program):
            return self.run(result)
        return result if isinstance(result, list) else [result]


_KINDS = {
    Value: "is computed at run time, and must be a constant",
    BatchDependent: "depends on the batch size",
    Flattened: "has the batch axis mixed into it",
    type(None): "is missing",
}

_signature = cache(inspect.signature)


def attribute_types(converter: Converter) -> dict[str, Any]:
    parameters = _signature(converter).parameters.values()
    return {each.name: each.annotation for each in parameters if each.kind is each.KEYWORD_ONLY}


def _attribute_complaints(call: Call, converter: Converter) -> list[str]:
    accepted = attribute_types(converter)
    return [
        f"{call.type} with {name}={reprlib.repr(value)}"
        for name, value in call.attributes.items()
        if name not in accepted or not _suits(value, accepted[name])
    ]


def _suits(value: object, annotation: Any) -> bool:
    origin, options = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return isinstance(value, str | int | float) and value in options
    if origin in (Union, UnionType):
        return any(_suits(value, option) for option in options)
    if origin is Sequence:
        return isinstance(value, list) and all(_suits(item, options[0]) for item in value)
    return isinstance(value, int | float if annotation is float else annotation)
