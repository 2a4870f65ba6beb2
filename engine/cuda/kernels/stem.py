"""Launches stem.cu."""

from collections.abc import Iterator

from convserve.engine.cuda.kernels import packing, structs
from convserve.engine.cuda.kernels.packing import SLAB, SLAB_WEIGHTS
from convserve.engine.cuda.launch import Launch, Packed, Span, Spec, Work
from convserve.engine.cuda.layout import CHUNK_BYTES, ceil_div, element
from convserve.engine.cuda.ops import POINTWISE, Ingest, ResNetUnit
from convserve.engine.cuda.source import Kernel
from convserve.engine.ops import Conv, Pool
from convserve.engine.window import Window

TILES = ((8, 2), (4, 2))
"""A block's warps, and each one's lines."""
TILE_WIDTH = 16
PIXEL_CHANNELS = 4
MAX_OUT_CHANNELS = 128
POOLS = [((size, size), (2, 2), (1, 1)) for size in (2, 3)]
"""The sizes, strides and dilations of the max-pools that can be fused."""


def launches(span: Span, spec: Spec) -> Iterator[Launch]:
    match [node.op for node in span]:
        case [Ingest() as ingest, ResNetUnit(plain=True) as unit] if _is_stem(unit.conv):
            yield from _launches(span, ingest, unit, POINTWISE, spec)
        case [Ingest() as ingest, ResNetUnit(plain=True) as unit, Pool("Max", pool)] if (
            _is_stem(unit.conv) and (pool.size, pool.stride, pool.dilation) in POOLS
        ):
            yield from _launches(span, ingest, unit, pool, spec)


def _is_stem(conv: Conv) -> bool:
    out_channels, in_channels = conv.weight.shape[:2]
    return (
        in_channels <= PIXEL_CHANNELS
        and out_channels <= MAX_OUT_CHANNELS
        and conv.window.stride in ((2, 2), (4, 4))
        and conv.window.dilation == (1, 1)
    )


def _launches(span: Span, ingest: Ingest, unit: ResNetUnit, pool: Window, spec: Spec) -> Iterator[Launch]:
    x, convolved, y = span[0].inputs[0], span[1].output, span[-1].output
    window, slabs = unit.conv.window, packing.slabs(y.shape[1])
    filter_height, steps = window.size[0], ceil_div(window.size[1] * PIXEL_CHANNELS, 16)
    params = {
        "input": structs.network_input(x, ingest.rounding, spec),
        "height": x.shape[2],
        "width": x.shape[3],
        "pad_top": window.padding[0],
        "pad_left": window.padding[1],
        "weights": Packed.by(_pack, unit.conv),
        "convolved_height": convolved.shape[2],
        "convolved_width": convolved.shape[3],
        "pool_pad_top": pool.padding[0],
        "pool_pad_left": pool.padding[1],
        "out_height": y.shape[2],
        "out_width": y.shape[3],
        "output": structs.output(y, unit.epilogue, unit.conv),
    }
    stride, depth = window.stride[0], filter_height * steps * 16
    weights = filter_height * steps * slabs * SLAB_WEIGHTS * CHUNK_BYTES
    for warps, lines in TILES:
        height = warps * lines
        pooled_height, pooled_width = Window(pool.size, pool.stride).positions(height, TILE_WIDTH)
        patch_pitch = stride // 2 * (TILE_WIDTH - 1) + 2 * steps
        patch = (stride * (height - 1) + filter_height) * patch_pitch * CHUNK_BYTES
        tile = 2 * SLAB * slabs * (height * TILE_WIDTH + 1)
        kernel = Kernel.of(
            "stem",
            BYTES=spec.normalization is not None,
            ROUNDED=ingest.rounding is not None,
            WARPS=warps,
            LINES=lines,
            SLABS=slabs,
            FILTER_HEIGHT=filter_height,
            STEPS=steps,
            STRIDE=stride,
            POOL=pool.size[0],
            POOL_STRIDE=pool.stride[0],
            SHARED_BYTES=max(weights + patch, tile),
            Activation=structs.chain(unit.epilogue),
            Element=element(y),
        )
        work = Work(
            macs=height * TILE_WIDTH * depth * SLAB * slabs,
            instructions=3 * patch + 3 * tile,
            shared_traffic=(warps + 1) * weights + 2 * height * TILE_WIDTH * depth + 3 * tile,
            l2_traffic=weights + patch + 2 * SLAB * slabs * pooled_height * pooled_width,
            registers=48 + 16 * lines * slabs,
        )
        grid = ceil_div(y.shape[3], pooled_width), ceil_div(y.shape[2], pooled_height), spec.batch_size
        yield Launch(kernel, params, grid, 32 * warps, work)


def _pack(conv: Conv) -> packing.Words:
    taps = packing.padded(conv.weight.transpose(0, 2, 3, 1), 1, 1, 16 // PIXEL_CHANNELS, PIXEL_CHANNELS)
    return packing.fragments(taps.reshape(len(taps), -1))
