"""The converter for an Einsum of two operands, which becomes a matrix product."""

import re
from math import prod

from convserve.engine.errors import ModelError, require
from convserve.engine.graph import Value
from convserve.engine.ops import Shape
from convserve.models.formats.importer.builder import Builder
from convserve.models.formats.importer.program import Constant
from convserve.models.formats.onnx.weights import matmul

_UNSUPPORTED = "its equation is not a product of two matrices"


def einsum(b: Builder, *operands: Value | Constant, equation: str) -> Value:
    if not (match := re.fullmatch(r"([a-zA-Z]+),([a-zA-Z]+)->([a-zA-Z]+)", equation.replace(" ", ""))):
        raise ModelError(_UNSUPPORTED)
    left, right, result = match.groups()
    require(
        all(len(set(term)) == len(term) for term in match.groups()) and set(left) ^ set(right) <= set(result),
        _UNSUPPORTED,
    )
    sizes: dict[str, int] = {}
    for term, x in zip((left, right), operands, strict=True):
        sizes |= {letter: max(size, sizes.get(letter, 1)) for letter, size in zip(term, x.shape, strict=True)}
    # The first axis is usually the batch, which must stay outside the matrices.
    heads = [letter for letter in result if letter == result[0] or (letter in left and letter in right)]
    rows, columns = ([x for x in result if x in term and x not in heads] for term in (left, right))
    summed = [letter for letter in left if letter not in result]

    def matrices(x: Value | Constant, term: str, *sides: list[str]) -> Value | Constant:
        groups = [[letter] if letter in term else [] for letter in heads] + list(sides)
        order = [term.index(letter) for group in groups for letter in group]

        def merged(shape: Shape) -> list[int]:
            remaining = iter(shape)
            return [prod(next(remaining) for _ in group) for group in groups]

        if isinstance(x, Value):
            return b.reshape(b.transpose(x, order), merged)
        return x.transpose(order).reshape(merged(x.transpose(order).shape))

    y = matmul(b, matrices(operands[0], left, rows, summed), matrices(operands[1], right, summed, columns))
    y = b.reshape(y, lambda shape: [*shape[:-2], *(sizes[letter] for letter in rows + columns)])
    return b.transpose(y, [(heads + rows + columns).index(letter) for letter in result])
