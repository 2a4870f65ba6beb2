"""Describes a JPEG to the `jpeg_*.cu` kernels, and launches them."""

import struct
from operator import itemgetter

from convserve.engine.cuda.kernels.resample import Extent, Pass
from convserve.engine.cuda.layout import ceil_div, round_up
from convserve.engine.cuda.source import Kernel, struct_type
from convserve.engine.jpeg import Jpeg
from convserve.engine.pictures import HEADER_BYTES, Crop, Header, Picture

THREADS = PIECE_BYTES = 128
SPAN_BYTES = THREADS * PIECE_BYTES
CODES_BYTES = 4 * 4384
"""The size of a JPEG's four look-up tables, which the kernels assert."""
ENDED = 1
"""The status of a photo that was decoded."""

HUFFMAN = Kernel.of("jpeg_huffman", THREADS=THREADS, PIECE_BYTES=PIECE_BYTES, CODES_BYTES=CODES_BYTES)
PREPARE, IDCT, COLOUR = (
    Kernel.of("jpeg_prepare", CODES_BYTES=CODES_BYTES),
    Kernel.of("jpeg_idct"),
    Kernel.of("jpeg_colour"),
)
KERNELS = PREPARE, HUFFMAN, IDCT, COLOUR

_JPEG, _PIECE, _SPAN = (struct_type(HUFFMAN.name, name) for name in ("Jpeg", "Piece", "Span"))
_NUMBERS = (_JPEG.names or ())[:-2]
_in_order = itemgetter(*_NUMBERS)
_DESCRIPTION = struct.Struct(f"{len(_NUMBERS)}i" + 3 * "5i64s" + 4 * "272s")
assert _DESCRIPTION.size == _JPEG.itemsize
_BLOCK_BYTES = 128
_UPSIDE_DOWN, _MIRRORED = (3, 4, 6, 7), (2, 3, 7, 8)
"""The orientations that reverse the stored lines, and the stored columns."""


def describe(jpeg: Jpeg, orientation: int, channels: str, crop: Crop) -> Picture:
    """The picture from which the kernels make `crop` of the upright photo, with channels RGB, BGR or L."""
    turned = orientation > 4
    upright = (jpeg.width, jpeg.height) if turned else (jpeg.height, jpeg.width)
    header = Header.of(*upright, len(channels), crop)

    components: list[int | bytes] = []
    blocks = log_across = log_down = 0
    for across, down, quantizers, dc, ac in jpeg.components:
        components += across >> 1, down >> 1, blocks, dc, ac, quantizers  # the logarithms of 1, 2 or 4
        log_across, log_down = max(log_across, across >> 1), max(log_down, down >> 1)
        blocks += across * down
    components += (0, 0, blocks, 0, 0, b"") * (3 - len(jpeg.components))

    reach = (header.first_line, header.lines), (header.first_column, header.columns)
    top, height = _window(*reach[turned], jpeg.height, orientation in _UPSIDE_DOWN, 8 << log_down)
    left, width = _window(*reach[not turned], jpeg.width, orientation in _MIRRORED, 8 << log_across)
    mcus_across = ceil_div(jpeg.width, 8 << log_across)
    mcus = mcus_across * ceil_div(jpeg.height, 8 << log_down)
    spans = ceil_div(len(jpeg.scan), SPAN_BYTES)
    blocks_at = round_up(header.lines * header.columns * header.channels, _BLOCK_BYTES)
    pieces_at = blocks_at + height * width * blocks * _BLOCK_BYTES
    spans_at = pieces_at + spans * THREADS * _PIECE.itemsize
    codes_at = round_up(spans_at + spans * _SPAN.itemsize, 16)
    scratch = codes_at + CODES_BYTES
    numbers = {
        "height": jpeg.height,
        "width": jpeg.width,
        "orientation": orientation,
        "grey": len(jpeg.components) == 1,
        "ycc": jpeg.ycc,
        "bgr": channels == "BGR",
        "log_across": log_across,
        "log_down": log_down,
        "mcu_blocks": blocks,
        "mcus_across": mcus_across,
        "mcus": mcus,
        "restart_interval": jpeg.restart_interval or mcus,
        "window_top": top,
        "window_height": height,
        "window_left": left,
        "window_width": width,
        "blocks_at": blocks_at,
        "pieces_at": pieces_at,
        "spans_at": spans_at,
        "codes_at": codes_at,
    }
    description = _DESCRIPTION.pack(*_in_order(numbers), *components, *(*jpeg.huffman, b"", b"")[:4])
    nbytes = HEADER_BYTES + len(description) + len(jpeg.scan)
    header = Header._make((nbytes, scratch + header.scratch, scratch, len(jpeg.scan), *header[4:]))
    return Picture.from_parts(header, header.pack() + description, jpeg.scan)


def _window(start: int, count: int, length: int, backwards: bool, mcu: int) -> tuple[int, int]:
    """Along one stored axis, the first MCU that the crop needs, and how many. Upsampling needs a 2-pixel margin."""
    if backwards:
        start = length - start - count
    first = max(start - 2, 0) // mcu
    return first, ceil_div(min(start + count + 2, length), mcu) - first


def passes(extent: Extent) -> list[Pass]:
    """The launches for a batch's JPEGs, which leave pixels for `resample`."""
    spans, pixels = ceil_div(extent.scan_bytes, SPAN_BYTES), extent.pixels
    return [
        Pass("JPEG: make the tables", PREPARE, 0, ceil_div(pixels, 16 * 256), 256),
        Pass("JPEG: find the codes", HUFFMAN, 0, spans, THREADS),
        Pass("JPEG: join the spans", HUFFMAN, 1, spans, THREADS),
        Pass("JPEG: read the coefficients", HUFFMAN, 2, spans, THREADS),
        Pass("JPEG: inverse DCT", IDCT, 0, ceil_div(3 * pixels, 64 * THREADS), THREADS),
        Pass("JPEG: upsample, convert and turn", COLOUR, 0, ceil_div(pixels, 256), 256),
    ]
