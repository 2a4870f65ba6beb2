"""Launches resnet_unit.cu."""

from collections.abc import Iterator
from dataclasses import replace

from convserve.engine.cuda.kernels import structs
from convserve.engine.cuda.kernels.convolution import PATCH_REACH, Tile, convolution, rows
from convserve.engine.cuda.kernels.packing import SLAB
from convserve.engine.cuda.kernels.units import (
    addend_registers,
    layer_output,
    products,
    shortcut_output,
    unit_config,
)
from convserve.engine.cuda.launch import Launch, Scratch, Span, Spec
from convserve.engine.cuda.layout import ceil_div, round_up
from convserve.engine.cuda.ops import ResNetUnit
from convserve.engine.cuda.source import Kernel
from convserve.engine.graph import Node
from convserve.engine.window import Window

TILES = (
    # For deep layers: each warp has 64×64 sums, and reads the least shared memory for each mma.
    Tile(256, 128, 32, 4, 2, stages=3),
    Tile(128, 128, 64, 2, 2, stages=3),
    Tile(128, 128, 32, 2, 2, stages=4),
    # For shallow layers, which are memory-bound, so that more warps help more than larger ones.
    Tile(128, 128, 32, 2, 4, stages=3),
    Tile(128, 64, 32, 2, 2, stages=4),
    Tile(64, 128, 32, 2, 2, stages=3),
    Tile(128, 32, 32, 4, 1, stages=3),
    # For small batches, with split-K.
    Tile(64, 64, 64, 2, 2, stages=3),
    Tile(64, 64, 32, 2, 2, stages=4),
    Tile(64, 32, 64, 4, 1, stages=4),
    Tile(32, 64, 64, 2, 2, stages=4),
)

TRIAL_TILES = (
    Tile(192, 128, 32, 4, 2, stages=4, method="patch"),
    Tile(128, 128, 32, 2, 2, stages=4, method="patch"),
    Tile(256, 64, 32, 4, 1, stages=4, method="patch"),
    Tile(256, 128, 32, 4, 2, stages=2, method="staged"),
    Tile(128, 128, 32, 2, 4, stages=2, method="staged"),
    Tile(128, 64, 32, 2, 2, stages=2, method="staged"),
    Tile(128, 32, 32, 4, 1, stages=2, method="staged"),
    Tile(64, 64, 32, 2, 2, stages=2, method="staged"),
)
"""Only a timing on the GPU selects one of these. Each adds a compilation for every activation to a cold start."""

SPLITS = (1, 2, 4, 8, 16)
"""Powers of two, so that the kernel divides its steps with a shift."""
MOST_HELD = 128
"""The most registers that a thread can spare for its sums and an integer shortcut's results."""


def launches(span: Span, spec: Spec) -> Iterator[Launch]:
    match span:
        case (Node(ResNetUnit() as unit) as node,):
            for tile in TILES + TRIAL_TILES:
                if _suits(tile, unit, node, spec):
                    yield from _launches(
                        unit, node, tile.on(spec.target, unit.integer), spec, tile in TRIAL_TILES
                    )


def _suits(tile: Tile, unit: ResNetUnit, node: Node, spec: Spec) -> bool:
    if tile.n > SLAB and tile.n >= 2 * round_up(node.output.shape[1], SLAB):
        return False
    sums = tile.sums_per_thread
    if unit.integer and unit.shortcut and sums + addend_registers(unit, node, sums) > MOST_HELD:
        return False
    if unit.integer and spec.target.sm < 80 and sums == MOST_HELD and tile.k > 32:
        return False  # Turing copies through registers, and a step this long would spill
    match tile.method:
        case "staged":
            return spec.target.sm < 80 and not unit.gated
        case "patch":
            same_size = unit.conv.window == Window((3, 3), padding=(1, 1, 1, 1))
            return same_size and node.output.shape[3] < PATCH_REACH and not (unit.gated or unit.shortcut)
    return True


def _launches(unit: ResNetUnit, node: Node, tile: Tile, spec: Spec, needs_timing: bool) -> Iterator[Launch]:
    y, gate, config = node.output, node.inputs[1] if unit.gated else None, unit_config(unit, node)
    convolutions = [convolution(conv, x, y, tile, gate) for conv, x in products(unit, node)]
    if None in convolutions:
        return
    steps = sum(conv["steps"] for conv in convolutions if conv)
    pixels = rows(y, spec)
    column_tiles = ceil_div(y.shape[1], tile.n)
    tiles = ceil_div(pixels["count"], tile.m) * column_tiles

    # Split only small tiles, since one block has to read every split's sums.
    can_split = tile.sums_per_thread <= 32 and tile.method != "patch" and not config["SHORTCUT_APART"]
    kernel = Kernel.of(
        "resnet_unit",
        TILE_M=tile.m,
        TILE_N=tile.n,
        TILE_K=tile.k,
        WARPS_M=tile.warps_m,
        WARPS_N=tile.warps_n,
        STAGES=tile.stages,
        SPLIT_K=can_split,
        GATED=unit.gated,
        PATCH=tile.method == "patch",
        STAGED=tile.method == "staged",
        SHARED_BYTES=tile.shared_bytes(unit.gated),
        **config,
    )
    params = {
        "convolutions": convolutions,
        "convolution_count": len(convolutions),
        "rows": pixels,
        "column_tiles": structs.divisor(column_tiles),
        "output": layer_output(unit, node),
        "shortcut": shortcut_output(unit, node),
        "partial_sums": None,
        "arrivals": None,
    }
    for splits in SPLITS:
        work = tile.work(steps / splits, unit.gated)
        if splits > 1:
            # Split-K helps only to fill idle multiprocessors, and only while each split has a few steps to pipeline.
            if not can_split or tiles * splits > 2 * spec.target.multiprocessors or steps < 3 * splits:
                return
            partial_bytes = 4 * tile.m * tile.n * splits
            params = params | {
                "partial_sums": Scratch(tiles * partial_bytes),
                "arrivals": structs.arrivals(tiles),
            }
            work = replace(
                work,
                l2_traffic=work.l2_traffic + partial_bytes,
                round_trips=work.round_trips + 2 + splits / 2,
            )
        yield Launch(kernel, params, (tiles, splits), tile.threads, work, needs_timing)
