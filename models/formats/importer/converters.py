"""Converters for the operators that have the same inputs and attributes in every format."""

from convserve.engine import ops
from convserve.engine.graph import Value
from convserve.engine.ops import Activation, Op
from convserve.models.formats.importer.builder import Builder
from convserve.models.formats.importer.translate import Converter


def applying(op: Op) -> Converter:
    """The converter for an operator that has one input and no attributes."""

    def convert(b: Builder, x: Value) -> Value:
        return b.apply(op, x)

    return convert


def identity(b: Builder, x: Value) -> Value:
    return x


def elu(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return b.apply(Activation("ELU", alpha), x)


def softmax(log: bool, b: Builder, x: Value, *, axis: int = -1) -> Value:
    return b.apply(ops.Softmax(b.axis(x, axis), log), x)
