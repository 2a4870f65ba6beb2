"""Launches resnet_unit_fp32.cu."""

from collections.abc import Iterator
from math import gcd

from convserve.engine.cuda import layout
from convserve.engine.cuda.kernels import packing, structs
from convserve.engine.cuda.kernels.convolution import rows
from convserve.engine.cuda.kernels.packing import SLAB, SLAB_CHUNKS
from convserve.engine.cuda.launch import Fields, Launch, Packed, Region, Span, Spec, Work
from convserve.engine.cuda.layout import CHUNK, ceil_div
from convserve.engine.cuda.ops import Depthwise, ResNetUnit
from convserve.engine.cuda.source import Kernel
from convserve.engine.graph import Node, Value
from convserve.engine.ops import Array, Conv

THREADS = 128
ROWS = (1, 4, 8)
"""The choices of pixels per thread. More reuse each weight better, and fewer give more blocks."""


def launches(span: Span, spec: Spec) -> Iterator[Launch]:
    match span:
        case (Node(ResNetUnit() as unit) as node,):
            yield from _launches(unit, node, spec)
        case (Node(Depthwise(conv, epilogue)) as node,):
            yield from _launches(ResNetUnit(conv, epilogue=epilogue), node, spec)


def _launches(unit: ResNetUnit, node: Node, spec: Spec) -> Iterator[Launch]:
    x, z, y = node.inputs[0], node.inputs[-1], node.output
    depthwise = isinstance(node.op, Depthwise) and node.op.multiplier == 1
    filters = [_filter(unit.conv, x, y, node.inputs[1] if unit.gated else None, depthwise)]
    if unit.shortcut:
        filters.append(_filter(unit.shortcut, z, y))
    pixels, column_tiles = rows(y, spec), packing.slabs(layout.channels(y.shape))
    params = {
        "filters": filters,
        "filter_count": len(filters),
        "rows": pixels,
        "column_tiles": structs.divisor(column_tiles),
        "output": structs.output(
            y, unit.epilogue, unit.conv, unit.shortcut, residual=z if unit.residual else None
        ),
    }
    steps, chunk_bytes = sum(each["taps"] * each["group_pitch"] for each in filters), layout.chunk_bytes(y)
    loads = 1 if depthwise else CHUNK  # of weights, in a step
    for count in ROWS[:-1] if unit.gated else ROWS:  # the gates need registers too
        tile = THREADS // SLAB_CHUNKS * count
        work = Work(
            instructions=THREADS * (steps * (count * (loads * CHUNK + 4) + 3 * loads) + 60 * count),
            shared_traffic=THREADS * steps * (count + loads) * chunk_bytes / SLAB_CHUNKS,
            l2_traffic=(steps * (tile + SLAB) + tile * SLAB_CHUNKS) * chunk_bytes,
            round_trips=2 + steps,
            registers=56 + 24 * count,
        )
        kernel = Kernel.of(
            "resnet_unit_fp32",
            ROWS=count,
            GATED=unit.gated,
            DEPTHWISE=depthwise,
            Activation=structs.chain(unit.epilogue),
        )
        yield Launch(kernel, params, (ceil_div(pixels["count"], tile) * column_tiles,), THREADS, work)


def _filter(
    conv: Conv, x: Value, output: Value, gate: Value | None = None, depthwise: bool = False
) -> Fields:
    """The kernel's `Filter` struct. Narrow groups are merged, with block-diagonal weights, to fill whole chunks."""
    inputs, outputs = conv.weight.shape[1], len(conv.weight) // conv.groups
    merged = min(CHUNK // gcd(CHUNK, inputs, outputs), conv.groups)
    return {
        "input": structs.sweep(x, conv.window, output),
        "gate": gate and Region.whole(gate),
        "weights": Packed.by(_pack, conv, 1, 1) if depthwise else Packed.by(_pack, conv, merged, CHUNK),
        "taps": conv.window.taps,
        "group_pitch": ceil_div(merged * inputs, CHUNK),
        "width": structs.divisor(conv.window.size[1]),
        "chunks_per_group": structs.divisor(ceil_div(merged * outputs, CHUNK)),
    }


def _pack(conv: Conv, merged: int, multiple: int) -> Array:
    return packing.padded(packing.block_diagonal(conv, merged, multiple).T, 1, CHUNK)
