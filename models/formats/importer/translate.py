"""Turns a program into a graph. What is unsupported is left to the host, or else listed in one error.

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
from math import prod
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

import numpy as np

from convserve.engine.cut import OPEN, Cause
from convserve.engine.errors import ModelError, TooLarge, require
from convserve.engine.graph import Graph, Value
from convserve.engine.ops import Arithmetic, Attention, Shape
from convserve.models.formats.importer.batch import MIXES_BATCH, Displaced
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
from convserve.models.formats.importer.program import READ_AS_FLOATS, Input, OpCall, Program

Converter = Callable[..., Any]
IntegerRule = Callable[..., Sequence[Operand]]
"""A function `(builder, convert, *inputs)`, for a call that has `Integers` among its inputs.

`convert(*inputs)` is the call's own converter, which takes floats.
"""

MALFORMED = (
    ArithmeticError,
    AttributeError,
    LookupError,
    MemoryError,
    RecursionError,
    StopIteration,
    TypeError,
    ValueError,
)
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
    integer_rules: Mapping[str, IntegerRule] = field(default_factory=dict)
    cut: "Callable[[Translation], Graph] | None" = None
    """If another runtime can run the format: makes a graph from a translation that does not reach every output."""


@dataclass(frozen=True)
class _Lost:
    """An output of a refused call, or what is computed from one. Translation continues with the other calls."""

    constant: bool
    cause: int
    """The index of the earliest complaint that it follows from."""


@dataclass(frozen=True)
class _Omitted:
    """An optional output that we don't compute. It matters only if something reads it."""

    complaint: str
    layer: str


@dataclass(frozen=True)
class Translation:
    """As much of a program as our graph can compute."""

    program: Program
    builder: Builder
    inputs: tuple[Value, ...]
    operands: Mapping[str, Operand]
    """The file's tensors that were translated."""
    measured: Mapping[str, Sizes]
    """Those of them that a shape operator has read from a computed tensor."""
    cause: Cause
    """Why it stops, if it does."""
    mixes_samples: bool
    """Whether some call was refused for working across the batch."""

    def graph(self, outputs: Mapping[str, Value]) -> Graph:
        graph = restore_layers(self.builder.tracer.graph(outputs))
        for node in graph.nodes:
            weights = () if isinstance(node.op, _MASKING) else (*node.op.parameters, *node.op.statistics)
            require(
                all(np.isfinite(x).all() for x in weights),
                f"a weight of layer {node.name} holds NaN or infinity",
            )
        return graph


def translate(program: Program, dialect: Dialect, shapes: Sequence[Shape]) -> Graph:
    builder = Builder(
        program.batch_sizes(), program.constants.values() if dialect.constants_are_trained else ()
    )
    walk = _Walk(builder, dialect)
    inputs = tuple(
        walk.input(declared, shape) for declared, shape in zip(program.inputs, shapes, strict=True)
    )
    with np.errstate(all="ignore"):
        results = dict(zip(program.outputs, walk.run(program), strict=True))
        outputs = {name: walk.output(name, result, program) for name, result in results.items()}
    lost = [result.cause for result in outputs.values() if isinstance(result, _Lost)]
    # Our graph cannot even be given such an input, so the host takes it even if nothing reads it.
    lost += [x.cause for each in program.inputs if isinstance(x := walk.scope[each.tensor], _Lost)]
    operands = {name: x for name, x in walk.scope.items() if not isinstance(x, _Lost | _Omitted)}
    cause = walk.complaints[min(lost)] if lost else Cause("", "")
    mixes_samples = any(MIXES_BATCH in complaint.reason for complaint in walk.complaints)
    translation = Translation(program, builder, inputs, operands, walk.measured, cause, mixes_samples)
    if lost:
        if dialect.cut is None:
            raise ModelError(f"unsupported: {_listed(walk.complaints)}")
        return dialect.cut(translation)
    values = {name: value for name, value in outputs.items() if isinstance(value, Value)}
    size = sum(prod(value.shape) for value in values.values())
    require(
        size <= MAX_STORED, f"its outputs have {size:,} values a sample, over the limit of {MAX_STORED:,}"
    )
    return translation.graph(values)


def _listed(complaints: Sequence[Cause]) -> str:
    layers = defaultdict(list)
    for layer, reason in complaints:
        layers[reason].append(layer)
    return "; ".join(
        f"{reason} (at {first}{f' and {len(others)} more' if others else ''})"
        for reason, (first, *others) in layers.items()
    )


class _Walk:
    def __init__(self, builder: Builder, dialect: Dialect) -> None:
        self._builder, self._dialect = builder, dialect
        self.scope: dict[str, Operand | _Lost | _Omitted] = {}
        self.measured: dict[str, Sizes] = {}
        self.complaints: list[Cause] = []

    def input(self, declared: Input, shape: Shape) -> Value:
        value = self.scope[declared.tensor] = self._builder.tracer.input(declared.name, bounded(shape))
        if declared.type not in READ_AS_FLOATS:
            self.scope[declared.tensor] = self._refuse(
                declared.name, f"input {declared.name} is {declared.type}"
            )
        elif OPEN in shape:
            self.scope[declared.tensor] = self._refuse(
                declared.name, f"input {declared.name} has sizes left open"
            )
        return value

    def output(self, name: str, result: Operand | _Lost, program: Program) -> Value | _Lost:
        kind = program.declared.outputs.get(name) if program.declared else None
        if isinstance(result, _Lost):
            return result
        if isinstance(result, Integers) or (kind and kind.dtype.kind != "f"):
            return self._refuse(name, f"output {name} holds integers")
        if not isinstance(result, Value):
            return self._refuse(name, f"output {name} is not computed from the values of the inputs")
        try:
            return self._builder.output(name, result)
        except ModelError as error:
            return self._refuse(name, str(error))

    def run(self, program: Program) -> list[Operand | _Lost]:
        self.scope.update(program.constants)
        for call in program.calls:
            results = self._call(call, [self._read(name) if name else None for name in call.inputs])
            for index, name in enumerate(call.outputs):
                omitted = _Omitted(f"output {index + 1} of {call.type}", call.name)
                self.scope[name] = result = results[index] if index < len(results) else omitted
                if call.type in self._dialect.shape_operators and isinstance(result, Sizes):
                    self.measured[name] = result
        return [self._read(name) for name in program.outputs.values()]

    def _refuse(self, layer: str, reason: str) -> _Lost:
        self.complaints.append(Cause(layer, reason))
        return _Lost(constant=False, cause=len(self.complaints) - 1)

    def _read(self, name: str) -> Operand | _Lost:
        require(name in self.scope, f"the file is damaged: tensor {name} is used before anything computes it")
        operand = self.scope[name]
        if isinstance(operand, _Omitted):
            return self._refuse(operand.layer, operand.complaint)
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
            except TooLarge as error:
                raise TooLarge(f"layer {call.name}: {error}") from None
            except ModelError as error:
                complaints = [f"{call.type}, because {str(error).removeprefix(f'layer {call.name}: ')}"]
            except MALFORMED as error:
                complaints = [f"a malformed {call.type}: {error}"]
        lost = [x for x in operands if isinstance(x, _Lost)] + [
            self._refuse(call.name, each) for each in complaints
        ]
        is_constant = bool(folder) or call.type in self._dialect.shape_operators
        return [_Lost(is_constant, min(x.cause for x in lost))] * len(call.outputs)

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
