"""Turns a program into a graph, or raises one error that lists everything unsupported in it.

A converter is a function `(builder, *inputs, **attributes)` whose signature declares what it supports. An input
annotated `Constant` must be known at load. An attribute that it doesn't take is refused, and so is a value outside a
`Literal`. It returns its outputs, or a `Program` to run in its place.
"""

import inspect
import reprlib
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import zip_longest
from math import prod
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

import numpy as np

from convserve.engine.errors import ModelError, require
from convserve.engine.graph import Graph, Value
from convserve.engine.ops import Arithmetic, Attention, Shape
from convserve.models.formats.importer.batch import Displaced
from convserve.models.formats.importer.builder import Builder
from convserve.models.formats.importer.operands import (
    MAX_STORED,
    BatchDependent,
    Integers,
    Operand,
    Sizes,
    bounded,
)
from convserve.models.formats.importer.patterns import restore_layers
from convserve.models.formats.importer.program import Constant, OpCall, Program

Converter = Callable[..., Any]
IntegerRule = Callable[..., Sequence[Operand]]
"""A function `(builder, convert, *inputs)`, for a call that has `Integers` among its inputs.

`convert(*inputs)` is the call's own converter, which takes floats.
"""

MALFORMED = (ArithmeticError, AttributeError, LookupError, MemoryError, RecursionError, TypeError, ValueError)
"""The exceptions that a damaged file causes in code that assumes a valid one."""
_MASKING = (Arithmetic, Attention)  # ops whose constants may be masks, and so infinite


@dataclass(frozen=True)
class Dialect:
    """How to translate one format's operators."""

    converters: Mapping[str, Converter]
    folder: Callable[[OpCall], Callable[..., Any] | None]
    """Returns a function that evaluates a call on constant arrays, or None if the operator cannot be folded."""
    shape_operators: Collection[str]
    """The operators that give a constant for a computed tensor, such as its shape."""
    constants_are_trained: bool = False
    """Whether the format stores weights apart from literals, so that a summary can count even a scalar."""
    result_shapes: Callable[[OpCall, Sequence[Value | Constant | None]], Sequence[Shape | None]] | None = None
    """Infers a refused call's output shapes where it can, so that the calls after it can still be checked."""
    integer_rules: Mapping[str, IntegerRule] = field(default_factory=dict)


@dataclass(frozen=True)
class _Lost:
    """An output of a refused call. Translation continues past it, to report the other unsupported calls too."""

    constant: bool


@dataclass(frozen=True)
class _Omitted:
    """An optional output that we don't compute. It matters only if something reads it."""

    complaint: str
    layer: str


def translate(program: Program, dialect: Dialect, shapes: Sequence[Shape]) -> Graph:
    builder = Builder(
        program.batch_sizes(), program.constants.values() if dialect.constants_are_trained else ()
    )
    walk = _Walk(builder, dialect)
    for declared, shape in zip(program.inputs, shapes, strict=True):
        walk.scope[declared.tensor] = builder.tracer.input(declared.name, bounded(shape))
        if declared.type not in ("float", "uint8"):
            complaint = (
                f"input {declared.name} is {declared.type}, and only float inputs and images of uint8 load"
            )
            walk.complaints[complaint].append(declared.name)
    with np.errstate(all="ignore"):
        results = walk.run(program)
    require(not walk.complaints, f"unsupported: {'; '.join(map(_located, walk.complaints.items()))}")
    outputs = {}
    for name, result in zip(program.outputs, results, strict=True):
        require(
            not isinstance(result, Integers),
            f"output {name} holds quantised integers: export the model with float outputs",
        )
        if not isinstance(result, Value):
            raise ModelError(f"output {name} is not computed from the values of the inputs")
        outputs[name] = builder.output(name, result)
    size = sum(prod(value.shape) for value in outputs.values())
    require(
        size <= MAX_STORED, f"its outputs have {size:,} values a sample, over the limit of {MAX_STORED:,}"
    )
    graph = restore_layers(builder.tracer.graph(outputs))
    for node in graph.nodes:
        weights = () if isinstance(node.op, _MASKING) else (*node.op.parameters, *node.op.statistics)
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

    def _call(self, call: OpCall, operands: list[Any]) -> Sequence[Operand | _Lost]:
        constant = all(x.constant if isinstance(x, _Lost) else isinstance(x, Sizes | None) for x in operands)
        folder = self._dialect.folder(call) if constant else None
        converter = self._dialect.converters.get(call.type)
        on_integers = call.type in self._dialect.integer_rules and Integers in map(type, operands)
        convert = self._convert_integers if on_integers else self._convert
        if folder or on_integers:
            complaints = []
        elif converter:
            complaints = _attribute_complaints(call, converter)
        else:
            complaints = [f"operator {call.type}"]
        if not complaints and not any(isinstance(x, _Lost) for x in operands):
            try:
                return self._builder.fold(folder, *operands) if folder else convert(call, *operands)
            except ModelError as error:
                complaints = [f"{call.type}, because {str(error).removeprefix(f'layer {call.name}: ')}"]
            except MALFORMED as error:
                complaints = [f"a malformed {call.type}: {error}"]
        for complaint in complaints:
            self.complaints[complaint].append(call.name)
        lost = _Lost(bool(folder) or call.type in self._dialect.shape_operators)
        shapes = () if lost.constant or constant else self._result_shapes(call, operands)
        # Placeholders for the outputs let later calls be checked in full, not only by operator and attributes.
        return [
            self._builder.tracer.input(call.name, shape) if shape and shape[0] == 1 else lost
            for _, shape in zip_longest(call.outputs, shapes)
        ]

    def _result_shapes(self, call: OpCall, operands: list[Any]) -> Sequence[Shape | None]:
        """The output shapes of a refused call. They are known only at batch 1, where ours equal the file's."""
        known = self._builder.batch_sizes[0] == 1 and not any(
            isinstance(x, _Lost | Integers) for x in operands
        )
        if not (known and self._dialect.result_shapes):
            return ()
        return self._dialect.result_shapes(
            call, [x.arrays[0] if isinstance(x, BatchDependent) else x for x in operands]
        )

    def _convert_integers(self, call: OpCall, *operands: Any) -> Sequence[Operand]:
        def convert(*reals: Any) -> Sequence[Operand | _Lost]:
            complaints = _attribute_complaints(call, self._dialect.converters[call.type])
            require(not complaints, f"on integers there is no {' or '.join(complaints)}")
            return self._convert(call, *reals)

        self._builder.layer, self._builder.call = call.name, call
        return self._dialect.integer_rules[call.type](self._builder, convert, *operands)

    def _convert(self, call: OpCall, *operands: Any) -> Sequence[Operand | _Lost]:
        converter = self._dialect.converters[call.type]
        signature = _signature(converter)
        for name, given in signature.bind(self._builder, *operands, **call.attributes).arguments.items():
            parameter = signature.parameters[name]
            for operand in given if parameter.kind is parameter.VAR_POSITIONAL else [given]:
                if not _suits(operand, parameter.annotation):
                    raise ModelError(f"its input {name} {_KINDS.get(type(operand), 'is a constant')}")
        self._builder.layer, self._builder.call = call.name, call
        result = converter(self._builder, *operands, **call.attributes)
        if isinstance(result, Program):
            return self.run(result)
        return result if isinstance(result, list) else [result]


_KINDS = {
    Value: "is computed at run time, and must be a constant",
    BatchDependent: "depends on the batch size",
    Displaced: "is computed at run time, and must be a constant",
    Integers: "holds quantised integers, which it cannot compute with",
    type(None): "is missing",
}

_signature = cache(inspect.signature)


def attribute_types(converter: Converter) -> dict[str, Any]:
    parameters = _signature(converter).parameters.values()
    return {each.name: each.annotation for each in parameters if each.kind is each.KEYWORD_ONLY}


def _attribute_complaints(call: OpCall, converter: Converter) -> list[str]:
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
