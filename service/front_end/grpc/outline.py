"""Measures an infer request before protobuf parses it.

The parser holds the GIL until it is done, and makes 80 bytes of an empty message's two. So a request may be large only
in its tensors' contents, which are stepped over here.
"""

from collections.abc import Iterator

from convserve.service.front_end.grpc.protocol import NotAMessage
from convserve.service.shared.errors import RequestTooLarge

_MOST_FIELDS, _MOST_BYTES = 4096, 2**16
_INPUTS, _CONTENTS, _RAW_CONTENTS = 5, 5, 7  # see inference.proto
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}


def check(body: bytes) -> None:
    """Raises unless all but the contents is small."""
    other_bytes = len(body)
    for count, content_bytes in enumerate(_content_bytes(memoryview(body))):
        if count == _MOST_FIELDS:
            raise RequestTooLarge(f"the request has over {_MOST_FIELDS:,} fields: use raw_input_contents")
        other_bytes -= content_bytes
    if other_bytes > _MOST_BYTES:
        raise RequestTooLarge(f"the request has over {_MOST_BYTES:,} bytes that are no tensor's contents")


def _content_bytes(request: memoryview) -> Iterator[int]:
    """For each field of the request, of its inputs and of their contents: how much of a tensor it is."""
    for number, value in _fields(request):
        yield len(value) if number == _RAW_CONTENTS else 0
        for inner, contents in _fields(value) if number == _INPUTS else ():
            yield 0
            if inner == _CONTENTS:
                yield from (len(elements) for _, elements in _fields(contents))


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Each field's number, and its bytes if it has a length."""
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
    """Its value and its end."""
    value = 0
    for index, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise NotAMessage
