"""Long JSON arrays of numbers, read and written in steps.

A parser holds the GIL until it is done, and a number takes 16 times as much memory in Python as `0,` does in a body.
So such an array is cut out of the request, and is parsed only after its declared shape has been checked.
"""

import re
import secrets
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from convserve.engine.errors import InputError
from convserve.service.front_end.oip.tensors import DTYPES, typed_numbers

_LONG_BYTES, _STEP_BYTES, _STEP_VALUES = 2**14, 2**19, 2**16
_DATA = re.compile(rb'"data"\s*+:\s*+(\[[-+.0-9eE,\s\[\]]{%d,}+)(["}])' % _LONG_BYTES)
_SPACE = b" \t\r\n"
_NOT_STRUCTURE = b"-+.0123456789eE" + _SPACE
_NO_BRACKETS = bytes.maketrans(b"[]", b"  ")
_BRACKET_ASTRAY = re.compile(rb"\[(?<![\[,]\[)|\](?![\],])")


def loads(text: bytes) -> Any:
    """Parses JSON. White space after the first bracket is dropped, as it makes orjson allocate too little."""
    text = text.lstrip(_SPACE)
    return orjson.loads(text[:1] + text[1:].lstrip(_SPACE))


def cut_out(text: bytes) -> tuple[bytes, dict[str, bytes]]:
    """The JSON with `[token]` in place of each long `data` of numbers, and those arrays by their tokens."""
    arrays: dict[str, bytes] = {}

    def token(match: re.Match[bytes]) -> bytes:
        end = text.rfind(b"]", *match.span(1)) + 1
        rest = text[end : match.end()]
        if not end or b"".join(rest.split(maxsplit=2)) not in (b"}", b',"'):
            return match[0]
        arrays[name := secrets.token_hex(16)] = text[match.start(1) : end]
        return b'"data":["%s"]%s' % (name.encode(), rest)

    return _DATA.sub(token, text), arrays


def read_numbers(name: str, datatype: str, text: bytes, shape: Sequence[int]) -> NDArray[Any]:
    """The numbers of an array that was cut out, which must be flat or nested in this shape."""
    count, found = prod(shape), text.count(b",") + 1
    if found != count:
        raise InputError(
            f"input {name} has shape {list(shape)}, which takes {count} values, but its data has {found}"
        )
    nested = text.count(b"[") + text.count(b"]") > 2
    irregular = InputError(f"the data of input {name} is not a regular array of numbers in its shape")
    if nested and text.translate(None, _NOT_STRUCTURE) != _structure(shape):
        raise irregular
    values, filled, start = np.empty(count, DTYPES[datatype]), 0, 1
    while start < len(text):
        end = text.find(b",", start + _STEP_BYTES) % len(text)  # without another comma, the last bracket
        step = text[start:end]
        if nested and _BRACKET_ASTRAY.search(b",%s," % step.translate(None, _SPACE)):
            raise irregular
        try:
            numbers = loads(b"[%s]" % step.translate(_NO_BRACKETS))
        except orjson.JSONDecodeError as error:
            raise InputError(f"the data of input {name} is not valid JSON: {error.msg}") from None
        values[filled : filled + len(numbers)] = typed_numbers(name, datatype, numbers)
        filled, start = filled + len(numbers), end + 1
    if filled != count:
        raise irregular
    return values


def _structure(shape: Sequence[int]) -> bytes:
    """A nested array of this shape, without its numbers."""
    text = b""
    for size in reversed(shape):
        text = b"[%s%s]" % ((text + b",") * (size - 1), text)
    return text


def write(values: NDArray[Any] | list[bytes]) -> orjson.Fragment:
    """A flat array as JSON. Other threads run between its steps."""
    listed = [text.decode() for text in values] if isinstance(values, list) else values
    steps = [
        orjson.dumps(listed[start : start + _STEP_VALUES], option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]
        for start in range(0, len(listed), _STEP_VALUES)
    ]
    return orjson.Fragment(b"[%s]" % b",".join(steps))
