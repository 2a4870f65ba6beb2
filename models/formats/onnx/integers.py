"""Applies float converters to quantised integers, for the operators that files use between two quantised layers.

Each only moves, picks or bounds elements, so it does the same to the real numbers that the integers stand for.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper

from convserve.engine.errors import require
from convserve.engine.graph import Value
from convserve.models.formats.importer.builder import Builder
from convserve.models.formats.importer.operands import Integers, Operand
from convserve.models.formats.importer.program import Constant
from convserve.models.formats.importer.translate import IntegerRule

Convert = Callable[..., Sequence[Any]]
"""The call's float converter, with its attributes filled in."""

_MOVES = """
    DepthToSpace Expand Flatten Gather GlobalMaxPool Identity MaxPool ReduceMax ReduceMin Reshape Resize Shape Size
    Slice Split Squeeze Tile Transpose Unsqueeze
""".split()  # noqa: SIM905


def _move(b: Builder, convert: Convert, x: Integers, *others: Operand | None) -> list[Operand]:
    return [
        replace(x, real=y, just_rounded=x.just_rounded and y is x.real) if isinstance(y, Value) else y
        for y in convert(x.real, *others)
    ]


def _pad(
    b: Builder, convert: Convert, x: Integers, pads: Constant, value: Constant | None = None, *axes: Constant
) -> list[Operand]:
    return _move(b, convert, x, pads, x.to_real(np.zeros(()) if value is None else value), *axes)


def _clip(b: Builder, convert: Convert, x: Integers, *bounds: Constant | None) -> list[Operand]:
    return _move(b, convert, x, *(None if bound is None else x.to_real(bound) for bound in bounds))


def _concat(b: Builder, convert: Convert, *parts: Integers | Constant) -> list[Operand]:
    like = next(x for x in parts if isinstance(x, Integers))
    require(
        all(x.rounding == like.rounding for x in parts if isinstance(x, Integers)),
        "it joins integers of different scales",
    )
    (y,) = convert(*(x.real if isinstance(x, Integers) else like.to_real(x) for x in parts))
    return [replace(like, real=y, just_rounded=False)]


def _cast(b: Builder, convert: Convert, x: Integers) -> Sequence[Operand]:
    """torch's exporter casts integers to their own type. A cast to float gives the integers themselves."""
    if helper.tensor_dtype_to_np_dtype(b.call.attributes["to"]) == (np.int8 if x.signed else np.uint8):
        return [x]
    return convert(b.scale(x.real, 1 / x.rounding.scale, x.zero_point))


INTEGER_RULES: dict[str, IntegerRule] = {
    **dict.fromkeys(_MOVES, _move),
    "Cast": _cast,
    "Clip": _clip,
    "Concat": _concat,
    "Pad": _pad,
}
