"""Launches bottleneck.cu."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convserve.engine.cuda import layout
from convserve.engine.cuda.kernels import packing, structs
from convserve.engine.cuda.kernels.convolution import Tile, convolution, rows
from convserve.engine.cuda.kernels.packing import SLAB, slabs
from convserve.engine.cuda.kernels.units import activation, addend, layer_output, shortcut_output
from convserve.engine.cuda.launch import Launch, Packed, Span, Spec, Work
from convserve.engine.cuda.ops import POINTWISE, ResNetUnit
from convserve.engine.cuda.source import Kernel
from convserve.engine.graph import Node
from convserve.engine.ops import Conv, Quantize
from convserve.engine.window import Window

TILES = ((256, 8), (128, 4), (128, 8), (64, 4))
"""A block's pixels and warps."""
STAGES = 3
MAX_MIDDLE_CHANNELS = 128
"""Wider layers are compute-bound, so fusing gains nothing, and they would not fit in registers."""
_IN_BUNDLES = {"bias": None, "scales": None}


def launches(span: Span, spec: Spec) -> Iterator[Launch]:
    match [node.op for node in span]:
        case [ResNetUnit(plain=True) as first, ResNetUnit() as wide] if _fusable(first, wide):
            yield from _launches(span, first, wide, None, spec)
        case [ResNetUnit(plain=True) as first, ResNetUnit() as wide, ResNetUnit(plain=True) as following] if (
            _fusable(first, wide) and following.conv.window == POINTWISE and following.integer == wide.integer
        ):
            yield from _launches(span, first, wide, following, spec)


def _fusable(first: ResNetUnit, wide: ResNetUnit) -> bool:
    shortcut = wide.shortcut
    return (
        first.conv.window.taps > 1
        and first.integer == wide.integer
        and len(first.conv.weight) <= MAX_MIDDLE_CHANNELS
        and (wide.conv.window, wide.conv.groups, wide.gated) == (POINTWISE, 1, False)
        and (
            not shortcut or (shortcut.window, shortcut.groups) == (Window((1, 1), shortcut.window.stride), 1)
        )
    )


def _launches(
    span: Span, first: ResNetUnit, wide: ResNetUnit, following: ResNetUnit | None, spec: Spec
) -> Iterator[Launch]:
    head: Node = span[0]
    z, y = span[1].inputs[-1], span[1].output
    middle_slabs, wide_slabs = slabs(head.output.shape[1]), slabs(y.shape[1])
    shortcut_slabs = slabs(z.shape[1]) if wide.shortcut else 0
    next_slabs = slabs(span[2].output.shape[1]) if following else 0
    bundle_slabs = middle_slabs + shortcut_slabs + next_slabs
    channel_bytes = 1 if wide.integer else 2
    tables = (4 if wide.shortcut else 2) if wide.integer else 1
    bundle_bytes = SLAB * (bundle_slabs * SLAB * channel_bytes + 4 * tables)
    roundings = (head.output.quantization, z.quantization) if wide.integer else (None, None)
    bundles = Packed.by(_pack, wide.conv, wide.shortcut, following and following.conv, *roundings)

    for pixels, warps in TILES:
        tile = Tile(pixels, SLAB * middle_slabs, SLAB, warps, 1, STAGES).on(spec.target, wide.integer)
        wide_stages = tile.stages if tile.stages * bundle_bytes <= 56 * 1024 else 2
        thread_rows, held_slabs = pixels // warps // 8, middle_slabs + shortcut_slabs
        # For each of its rows, a thread has `next`'s sums, one slab of `wide`'s, and a chunk of the residual.
        # An integer shortcut's results take up to a slab more, and its tables.
        registers = 56 + thread_rows * (8 * next_slabs + 12 + 12 * bool(wide.integer and wide.shortcut))
        held = 2 * channel_bytes * thread_rows * held_slabs
        stash_bytes = 4 * held * tile.threads if registers + held > structs.REGISTER_BUDGET else 0
        conv = convolution(first.conv, head.inputs[0], head.output, tile)
        if conv is None or registers > structs.REGISTER_BUDGET:
            continue
        kernel = Kernel.of(
            "bottleneck",
            TILE_M=pixels,
            WARPS=warps,
            STAGES=tile.stages,
            WIDE_STAGES=wide_stages,
            MIDDLE_SLABS=middle_slabs,
            SHORTCUT_SLABS=shortcut_slabs,
            NEXT_SLABS=next_slabs,
            STASHED=stash_bytes > 0,
            SHARED_BYTES=max(tile.shared_bytes(), wide_stages * bundle_bytes + stash_bytes),
            MiddleActivation=activation(first, head),
            WideActivation=activation(wide, span[1]),
            NextActivation=activation(following, span[2]) if following else structs.chain(()),
            Operand=layout.element(head.inputs[0]),
            Addend=addend(wide, span[1]),
            Wide=layout.element(y),
            Next=layout.element(span[-1].output),
        )
        params = {
            "convolution": conv,
            "rows": rows(y, spec),
            "shortcut": wide.shortcut and structs.sweep(z, wide.shortcut.window, y),
            "bundles": bundles,
            "middle": {**layer_output(first, head), "pixels": None},
            "wide": {**layer_output(wide, span[1]), **_IN_BUNDLES},
            "next": following and layer_output(following, span[2]),
            "projected": (projected := shortcut_output(wide, span[1])) and {**projected, **_IN_BUNDLES},
        }
        front = tile.work(conv["steps"])
        weights, results = wide_slabs * bundle_bytes, pixels * SLAB * (wide_slabs + next_slabs)
        work = Work(
            macs=front.macs + pixels * SLAB * wide_slabs * SLAB * bundle_slabs * channel_bytes / 2,
            instructions=front.instructions + weights * (warps + 3) / layout.CHUNK_BYTES + 5 * results,
            shared_traffic=front.shared_traffic + weights * (warps + 1) + wide_slabs * stash_bytes,
            l2_traffic=front.l2_traffic + weights + channel_bytes * results,
            round_trips=front.round_trips + wide_slabs,
            registers=max(registers + (0 if stash_bytes else held), front.registers),
        )
        blocks = layout.ceil_div(spec.batch_size * layout.pixels(y.shape), pixels)
        yield Launch(kernel, params, (blocks,), tile.threads, work)


def _pack(
    wide: Conv,
    shortcut: Conv | None,
    following: Conv | None,
    middle_rounding: Quantize | None,
    shortcut_input_rounding: Quantize | None,
) -> NDArray[np.uint8]:
    """The kernel's bundles. The roundings are those of the first two convolutions' inputs, or None in fp16."""

    def held(conv: Conv) -> packing.Words:
        return packing.fragments(packing.pointwise_matrix(conv, middle_rounding is not None), held=True)

    parts: list[NDArray[Any]] = [np.concatenate([held(c) for c in (wide, shortcut) if c]).swapaxes(0, 1)]
    for conv, rounding in (wide, middle_rounding), (shortcut, shortcut_input_rounding):
        if conv and rounding:
            parts += [packing.integer_bias(conv, rounding), packing.sum_scales(conv, rounding)]
    if not middle_rounding:
        parts.append(packing.bias(wide, shortcut))
    if following:
        parts.append(held(following))
    return packing.bundles(slabs(len(wide.weight)), parts)
