"""Parses the header of a baseline JPEG, so that a GPU can decode its entropy-coded data.

Only clearly well-formed files are accepted. Any file that libjpeg would repair or refuse is left to libjpeg.
"""

import struct
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

MAX_SEGMENTS = 64
"""Limits the time spent parsing one file. A phone's photo has about 20 segments."""
MAX_TABLE_BYTES = 4096
"""Also limits parsing time, since a segment can redefine a table many times. A full set of tables takes 2,444."""
MAX_SIDE = 65_500
"""libjpeg's limit."""
MAX_MCU_BLOCKS = 10

_SOF0, _SOF1, _DHT, _SOS, _DQT, _DRI, _COM = 0xC0, 0xC1, 0xC4, 0xDA, 0xDB, 0xDD, 0xFE
_APP0, _APP14, _APP15 = 0xE0, 0xEE, 0xEF
_AC = 0x10
_SAMPLING = {across << 4 | down: (across, down) for across in (1, 2, 4) for down in (1, 2, 4)}
_SEGMENT, _FRAME = struct.Struct(">BBH"), struct.Struct(">BHHB")


class Component(NamedTuple):
    across: int
    down: int
    """How many of its 8×8 blocks an MCU (minimum coded unit) has, horizontally and vertically."""
    quantizers: bytes
    """Its quantisation table, in zigzag order."""
    dc: int
    ac: int
    """Indices into `Jpeg.huffman`."""


@dataclass(slots=True)
class Jpeg:
    height: int
    width: int
    components: list[Component]
    huffman: list[bytes]
    """At most four tables: the number of codes of each length from 1 to 16, then their symbols."""
    restart_interval: int
    """The MCUs between restart markers, or zero if there are none."""
    ycc: bool
    """Whether the components are Y, Cb and Cr. Otherwise they are grey, or red, green and blue."""
    scan: memoryview
    """The entropy-coded data, up to the end of the file."""
    metadata: list[memoryview]
    """The application segments other than JFIF's and Adobe's."""


def read_jpeg(data: bytes | memoryview) -> Jpeg | None:
    """The parsed header, or None unless the file has one Huffman-coded scan of one or three 8-bit components."""
    if data[:2] != b"\xff\xd8":
        return None
    try:
        return _read(memoryview(data))
    except (
        LookupError,
        ValueError,
        struct.error,
    ):  # a segment is cut short, or names a table that is missing
        return None


def _read(data: memoryview) -> Jpeg | None:
    quantizers: dict[int, bytes] = {}
    huffman: dict[int, bytes] = {}
    metadata, frame, restart_interval, jfif, adobe, end = [], b"", 0, False, None, 2
    table_bytes = 0
    for _ in range(MAX_SEGMENTS):
        prefix, marker, length = _SEGMENT.unpack_from(data, end)
        start, end = end + 4, end + 2 + length
        if marker in (_DHT, _DQT):
            table_bytes += length
        if prefix != 0xFF or not start <= end < len(data) or table_bytes > MAX_TABLE_BYTES:
            return None
        segment = data[start:end]
        if marker == _DHT:
            _read_huffman(bytes(segment), huffman)
        elif marker == _DQT:
            _read_quantizers(bytes(segment), quantizers)
        elif marker in (_SOF0, _SOF1) and not frame and segment:
            frame = bytes(segment)
        elif marker == _DRI:
            (restart_interval,) = struct.unpack(">H", segment)
        elif marker == _SOS:
            break
        elif marker == _APP0 and bytes(segment[:5]) == b"JFIF\0" and len(segment) >= 14:
            jfif = True
        elif marker == _APP14 and bytes(segment[:5]) == b"Adobe":
            adobe = segment[11]
        elif _APP0 <= marker <= _APP15:
            metadata.append(segment)
        elif marker != _COM:
            return None
    else:
        return None

    bits, height, width, count = _FRAME.unpack_from(frame)
    names, scan = frame[6::3], bytes(segment)
    if not (
        bits == 8
        and 0 < height <= MAX_SIDE
        and 0 < width <= MAX_SIDE
        and count in (1, 3)
        and len(frame) == 6 + 3 * count
        and len(set(names)) == count == scan[0]
        and scan[1:-3:2] == names
        and scan[1 + 2 * count :] == b"\0\x3f\0"  # one scan with all 64 coefficients
    ):
        return None
    used: dict[int, int] = {}  # each Huffman table's index in `Jpeg.huffman`, by its class and number
    components = []
    for (across, down), table, both in zip(_sampling(frame[7::3]), frame[8::3], scan[2:-3:2], strict=True):
        dc, ac = both >> 4, _AC | both & 15
        if dc not in used and max(huffman[dc][16:]) > 15:  # a DC symbol is a number of bits
            return None
        indices = used.setdefault(dc, len(used)), used.setdefault(ac, len(used))
        components.append(Component(across, down, quantizers[table], *indices))
    if len(used) > 4:
        return None
    ycc = count == 3 and (jfif or (names != b"RGB" if adobe is None else adobe != 0))
    tables = [huffman[name] for name in used]
    return Jpeg(height, width, components, tables, restart_interval, ycc, data[end:], metadata)


def _read_huffman(segment: bytes, tables: dict[int, bytes]) -> None:
    at = 0
    while at < len(segment):
        symbols = sum(segment[at + 1 : at + 17])
        end = at + 17 + symbols
        if segment[at] & ~_AC > 3 or symbols > 256 or end > len(segment):
            raise ValueError
        tables[segment[at]], at = segment[at + 1 : end], end


def _read_quantizers(segment: bytes, tables: dict[int, bytes]) -> None:
    for at in range(0, len(segment), 65):
        if segment[at] > 3 or at + 65 > len(segment):  # 16-bit tables are not baseline
            raise ValueError
        tables[segment[at]] = segment[at + 1 : at + 65]


def _sampling(declared: bytes) -> list[tuple[int, int]]:
    """Each component's sampling factors. A single component has one block per MCU, whatever it declares."""
    blocks = [_SAMPLING[both] for both in declared]
    if len(blocks) == 1:
        return [(1, 1)]
    if sum(map(prod, blocks)) > MAX_MCU_BLOCKS:
        raise ValueError
    return blocks
