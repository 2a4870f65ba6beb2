"""Launches depthwise.cu."""

from collections.abc import Iterator

from convserve.engine.cuda import layout
from convserve.engine.cuda.kernels import packing, structs
from convserve.engine.cuda.launch import Launch, Packed, Region, Scratch, Span, Spec, Work
from convserve.engine.cuda.layout import CHUNK, CHUNK_BYTES, ceil_div
from convserve.engine.cuda.ops import Depthwise
from convserve.engine.cuda.source import Kernel
from convserve.engine.graph import Node, Value
from convserve.engine.ops import Reduce

STRIP_HEIGHTS = (2, 4, 7)
THREADS = 128


def launches(span: Span, spec: Spec) -> Iterator[Launch]:
    match span:
        case (Node(Depthwise() as op) as node,):
            yield from _launches(op, node, None, spec)
        case (Node(Depthwise() as op) as node, Node(Reduce("Avg"), output=means)):
            yield from _launches(op, node, means, spec)


def _chunks_per_block(pitch: int) -> int:
    """The chunks that a block covers: whole 32-byte sectors, and as many as leave the fewest threads idle."""
    return pitch if pitch <= 32 else min(range(32, 7, -2), key=lambda chunks: -pitch % chunks)


def _launches(op: Depthwise, node: Node, means: Value | None, spec: Spec) -> Iterator[Launch]:
    window, y = op.conv.window, node.output
    (_, _, height, width), pitch = y.shape, layout.pitch(y.shape)
    chunks = _chunks_per_block(pitch)
    for lines in STRIP_HEIGHTS:
        kernel = Kernel.of(
            "depthwise",
            FILTER_HEIGHT=window.size[0],
            FILTER_WIDTH=window.size[1],
            STRIDE_Y=window.stride[0],
            DILATION_Y=window.dilation[0],
            MULTIPLIER=op.multiplier,
            LINES=lines,
            MEANS=means is not None,
            Activation=structs.chain(op.epilogue),
        )
        strips = ceil_div(height, lines) * width
        blocks = ceil_div(strips, THREADS // chunks)
        strips_per_block = ceil_div(strips, blocks)
        grid = blocks, ceil_div(pitch, chunks), spec.batch_size
        params = {
            "input": structs.sweep(node.inputs[0], window, y),
            "weights": Packed.by(packing.filter_taps, op.conv, CHUNK),
            "output": structs.output(y, op.epilogue, op.conv),
            "out_height": height,
            "out_width": structs.divisor(width),
            "chunks": structs.divisor(chunks),
            "strips_per_block": strips_per_block,
            "means": means and Region.whole(means),
            "partial_sums": means and Scratch(4 * spec.batch_size * blocks * pitch * CHUNK),
            "arrivals": means and structs.arrivals(grid[1] * grid[2]),
        }
        threads = chunks * strips_per_block
        input_lines = (lines - 1) * window.stride[0] + window.span[0]
        loads = window.size[1] * (input_lines + window.size[0])
        work = Work(
            instructions=threads * (14 * loads + CHUNK * lines * (window.taps + 3) + 60),
            shared_traffic=threads * loads * CHUNK_BYTES,  # L1 shares its bandwidth with shared memory
            l2_traffic=threads * (input_lines * window.stride[1] + lines) * CHUNK_BYTES,
            round_trips=1 + window.size[1] / 2 + (3 if means else 0),
            registers=min(8 + CHUNK * (lines + window.size[0]) + 4 * input_lines, 255),
        )
        yield Launch(kernel, params, grid, threads, work=work)
