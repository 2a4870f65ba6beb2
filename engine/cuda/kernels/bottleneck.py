"""Launches bottleneck.cu."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convserve.engine.cuda import layout
from convserve.engine.cuda.kernels import packing, structs
from convserve.engine.cuda.kernels.convolution import Tile, convolution, rows
from convserve.engine.cuda.kernels.packing import SLAB, SLAB_CHUNKS, SLAB_WEIGHTS, slabs
from convserve.engine.cuda.launch import Launch, Packed, Span, Spec, Work
from convserve.engine.cuda.ops import POINTWISE, ResNetUnit
from convserve.engine.cuda.source import Kernel
from convserve.engine.graph import Node
from convserve.engine.ops import Conv
from convserve.engine.window import Window

TILES = ((256, 8), (128, 4), (128, 8), (64, 4))
"""A block's pixels and warps."""
STAGES = 3
MAX_MIDDLE_CHANNELS = 128
"""Wider layers are bound by their arithmetic, and the registers could not hold them."""


def launches(span: Span, spec: Spec) -> Iterator[Launch]:
    match [node.op for node in span]:
        case [ResNetUnit(plain=True) as first, ResNetUnit() as wide] if _fusable(first, wide):
            yield from _launches(span, first, wide, None, spec)
        case [ResNetUnit(plain=True) as first, ResNetUnit() as wide, ResNetUnit(plain=True) as following] if (
            _fusable(first, wide) and following.conv.window == POINTWISE
        ):
            yield from _launches(span, first, wide, following, spec)


def _fusable(first: ResNetUnit, wide: ResNetUnit) -> bool:
    shortcut = wide.shortcut
    return (
        first.conv.window.taps > 1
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
    bundle_bytes = layout.CHUNK_BYTES * (bundle_slabs * 2 * SLAB_WEIGHTS + 2 * SLAB_CHUNKS)

    for pixels, warps in TILES:
        tile = Tile(pixels, SLAB * middle_slabs, SLAB, warps, 1, STAGES).on(spec.target)
        wide_stages = tile.stages if tile.stages * bundle_bytes <= 56 * 1024 else 2
        thread_rows, held_slabs = pixels // warps // 8, middle_slabs + shortcut_slabs
        # For each of its rows, a thread has `next`'s sums, one slab of `wide`'s, and a chunk of the residual.
        registers, held = 56 + thread_rows * (8 * next_slabs + 12), 4 * thread_rows * held_slabs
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
            MiddleActivation=structs.chain(first.epilogue),
            WideActivation=structs.chain(wide.epilogue),
            NextActivation=structs.chain(following.epilogue if following else ()),
        )
        params = {
            "convolution": conv,
            "rows": rows(y, spec),
            "shortcut": wide.shortcut and structs.sweep(z, wide.shortcut.window, y),
            "bundles": Packed.by(_pack, wide.conv, wide.shortcut, following and following.conv),
            "middle": {**structs.output(head.output, first.epilogue, first.conv), "pixels": None},
            "wide": structs.output(y, wide.epilogue, residual=z if wide.residual else None),
            "next": following and structs.output(span[2].output, following.epilogue, following.conv),
        }
        front = tile.work(conv["steps"])
        weights, results = wide_slabs * bundle_bytes, pixels * SLAB * (wide_slabs + next_slabs)
        work = Work(
            macs=front.macs + pixels * SLAB * wide_slabs * SLAB * bundle_slabs,
            instructions=front.instructions + weights * (warps + 3) / layout.CHUNK_BYTES + 5 * results,
            shared_traffic=front.shared_traffic + weights * (warps + 1) + wide_slabs * stash_bytes,
            l2_traffic=front.l2_traffic + weights + 2 * results,
            round_trips=front.round_trips + wide_slabs,
            registers=max(registers + (0 if stash_bytes else held), front.registers),
        )
        blocks = layout.ceil_div(spec.batch_size * layout.pixels(y.shape), pixels)
        yield Launch(kernel, params, (blocks,), tile.threads, work)


def _pack(wide: Conv, shortcut: Conv | None, following: Conv | None) -> NDArray[np.uint8]:
    widening = [packing.fragments(packing.pointwise_matrix(c), held=True) for c in (wide, shortcut) if c]
    parts: list[NDArray[Any]] = [np.concatenate(widening).swapaxes(0, 1), packing.bias(wide, shortcut)]
    if following:
        parts.append(packing.fragments(packing.pointwise_matrix(following), held=True))
    return packing.bundles(slabs(len(wide.weight)), parts)
