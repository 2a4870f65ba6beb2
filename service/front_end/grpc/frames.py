"""As much of HTTP/2's framing (RFC 9113, sections 4 and 6) as the relay needs. grpcio validates the frames."""

import struct
from collections.abc import Iterator

DATA, HEADERS, RST_STREAM, CONTINUATION = 0x0, 0x1, 0x3, 0x9
END_STREAM, END_HEADERS = 0x1, 0x4
PREFACE_BYTES = 24
"""A client sends this many bytes before its first frame."""
GOAWAY = bytes.fromhex("000008 07 00 00000000 7fffffff 00000000")
"""Tells a client to open no more streams, and that all those it has opened will be answered."""
_HEADER = struct.Struct("!IBI")
"""The payload's length and the frame's type in one word, the flags, and the stream's id."""


class FrameParser:
    """Follows the frames in one direction of a connection. Its attributes describe the current frame."""

    def __init__(self, skip: int = 0) -> None:
        self.type, self.flags, self.stream_id = -1, 0, 0
        self.missing = skip
        """How many bytes of the payload are still to come."""
        self._partial_header = b""

    def feed(self, data: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Yields each frame's header and as much of its payload as has come. The rest follows with an empty header."""
        data, at = self._partial_header + data, 0
        while len(data) - at >= (1 if self.missing else _HEADER.size):
            header = b"" if self.missing else data[at : at + _HEADER.size]
            if header:
                word, self.flags, stream_id = _HEADER.unpack(header)
                self.missing, self.type, self.stream_id = word >> 8, word & 0xFF, stream_id & 0x7FFFFFFF
            payload = data[at + len(header) : at + len(header) + self.missing]
            at += len(header) + len(payload)
            self.missing -= len(payload)
            yield header, payload
        self._partial_header = data[at:]

    @property
    def at_boundary(self) -> bool:
        """Whether another frame may be inserted here: not before the first, within one, or within a header block."""
        in_header_block = self.type in (HEADERS, CONTINUATION) and not self.flags & END_HEADERS
        return self.type >= 0 and not self.missing and not in_header_block


def continuation(stream_id: int, name: str, value: str) -> bytes:
    """A frame that ends a header block with one more short field, which leaves HPACK's table as it is."""
    field = b"\0%c%s%c%s" % (len(name), name.encode(), len(value), value.encode())
    return _HEADER.pack(len(field) << 8 | CONTINUATION, END_HEADERS, stream_id) + field
