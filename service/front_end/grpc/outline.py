"""Measures an infer request before protobuf parses it.

The parser holds the GIL until it is done, and turns an empty submessage of 2 bytes into 80. So only a request's tensor
data may be large. This module walks the wire format, and skips that data.
"""

from collections.abc import Iterator

from convserve.service.front_end.grpc.protocol import NotAMessage
from convserve.service.shared.errors import Refusal

_MAX_FIELDS, _MAX_BYTES = 4096, 2**16
_MODEL_NAME, _INPUTS, _CONTENTS, _RAW_CONTENTS = 1, 5, 5, 7  # see inference.proto
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}


def check(body: bytes) -> None:
    """Raises if the request has too many fields, or too many bytes besides its tensor data."""
    other_bytes = len(body)
    for count, content_bytes in enumerate(_content_bytes(memoryview(body))):
        if count == _MAX_FIELDS:
            raise Refusal(413, f"the request has over {_MAX_FIELDS:,} fields: use raw_input_contents")
        other_bytes -= content_bytes
    if other_bytes > _MAX_BYTES:
        raise Refusal(413, f"the request has over {_MAX_BYTES:,} bytes besides its tensor data")


def leading_model_name(head: bytes) -> str:
    """The model's name if that is the request's first field, which is where protobuf's serializers put it."""
    number, value = next(_fields(memoryview(head)), (0, b""))
    return str(value, "utf-8", "replace") if number == _MODEL_NAME else ""


def _content_bytes(request: memoryview) -> Iterator[int]:
    """The bytes of tensor data in each field of the request, of its inputs and of their contents."""
    for number, value in _fields(request):
        yield len(value) if number == _RAW_CONTENTS else 0
        for inner, contents in _fields(value) if number == _INPUTS else ():
            yield 0
            if inner == _CONTENTS:
                yield from (len(elements) for _, elements in _fields(contents))


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Each field's number and, if it is length-delimited, its bytes."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        number, kind, length = tag >> 3, tag & 7, 0
        if kind == _DELIMITED:
            length, at = _varint(message, at)
        elif kind == _VARINT:
            _, at = _varint(message, at)
        elif kind in _FIXED_BYTES:
            at += _FIXED_BYTES[kind]
        else:
            raise NotAMessage
        yield number, message[at : at + length]
        at += length


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    """The value of the varint at that offset, and the offset after it."""
    value = 0
    for index, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise NotAMessage
