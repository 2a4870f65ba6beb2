"""Launches resnet_unit_tma.cu."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from convserve.engine.cuda.kernels import packing, structs
from convserve.engine.cuda.kernels.convolution import geometry, group_inputs, groups_to_merge, rows
from convserve.engine.cuda.kernels.packing import SLAB
from convserve.engine.cuda.kernels.units import (
    addend_registers,
    layer_output,
    products,
    shortcut_output,
    unit_config,
)
from convserve.engine.cuda.launch import Fields, Launch, Packed, Span, Spec, TensorMap, Work
from convserve.engine.cuda.layout import alignment, ceil_div, round_up
from convserve.engine.cuda.ops import ResNetUnit
from convserve.engine.cuda.source import Kernel
from convserve.engine.graph import Node, Value
from convserve.engine.ops import Conv


@dataclass(frozen=True)
class Tile:
    """A tile of m pixels and n output channels. `warpgroups` share one tile, and `teams` of them ping-pong."""

    m: int
    n: int
    warpgroups: int = 1
    teams: int = 1

    @property
    def sums_per_thread(self) -> int:
        return self.m * self.n // (128 * self.warpgroups)

    @property
    def spare_registers(self) -> int:
        """The most that a consumer's thread can use for an integer unit's sums, residual and scales."""
        return {1: 80, 2: 176, 3: 96}[self.warpgroups * self.teams]

    @property
    def blocks_per_multiprocessor(self) -> int:
        """A block with one consumer leaves resources for a second block, or for one of the next launch."""
        return 2 if self.warpgroups * self.teams == 1 else 1


TILES = (
    # For deep layers: the largest tiles read the least from L2. The odd sizes fill a last wave.
    Tile(128, 256, warpgroups=2),
    Tile(256, 128, warpgroups=2),
    Tile(128, 192, warpgroups=2),
    Tile(192, 128, warpgroups=3),
    Tile(128, 128, warpgroups=2),
    # For shallow layers, whose epilogue takes as long as their products.
    Tile(128, 128, teams=2),
    Tile(64, 256, teams=2),
    Tile(256, 64, teams=2),
    Tile(128, 64, teams=2),
    Tile(64, 128, teams=2),
    # For small batches.
    Tile(64, 128),
    Tile(64, 64),
    Tile(64, 32),
)
NARROW_TILES = (Tile(128, 96, teams=2), Tile(256, 32, teams=2))
"""Each is offered only to layers whose output channels fill exactly one such tile."""

MOST_STAGES = 16
RESERVED_BYTES = 2048
"""The shared memory that a block needs besides its stages: its barriers, and the kilobyte that CUDA takes."""
WGMMA_GAIN = 1.6
"""How many times mma.sync's peak rate wgmma has on an H100 (arXiv 2501.12084)."""
LARGEST_STRIDE, LARGEST_REACH = 8, 127
"""A tensor map cannot describe a window with a larger stride, or a larger span or padding."""


def launches(span: Span, spec: Spec) -> Iterator[Launch]:
    match span:
        case (Node(ResNetUnit(gated=False) as unit) as node,) if spec.target.sm == 90:
            convs = products(unit, node)
            if all(_can_map(conv, x) for conv, x in convs):
                outputs = round_up(node.output.shape[1], SLAB)
                tiles = [tile for tile in TILES if tile.n < outputs + min(outputs, 2 * SLAB)]
                tiles += [tile for tile in NARROW_TILES if tile.n == outputs]
                for tile in tiles:
                    sums = tile.sums_per_thread
                    held = addend_registers(unit, node, sums) + tile.n // 8
                    if not unit.integer or sums + held <= tile.spare_registers:
                        yield _launch(unit, node, convs, tile, spec)


def _can_map(conv: Conv, x: Value) -> bool:
    window = conv.window
    if x.quantization and x.quantization.zero_point and any(window.padding):
        return False  # the copy engine can pad only with zero bytes
    return max(window.stride) <= LARGEST_STRIDE and max(*window.span, *window.padding) <= LARGEST_REACH


def _step_bytes(input_bytes: int) -> int:
    """The size of one pixel's inputs in a step: 128 bytes, unless much of the steps would then be padding."""
    return 32 if input_bytes <= 32 else 64 if round_up(input_bytes, 64) in (64, 192) else 128


def _launch(
    unit: ResNetUnit, node: Node, convs: Sequence[tuple[Conv, Value]], tile: Tile, spec: Spec
) -> Launch:
    y, channel_bytes = node.output, 1 if unit.integer else 2
    step_bytes = _step_bytes(channel_bytes * max(group_inputs(conv, x, tile.n) for conv, x in convs))
    k, stage_bytes = step_bytes // channel_bytes, step_bytes * (tile.m + tile.n)
    available = spec.target.shared_bytes // tile.blocks_per_multiprocessor - RESERVED_BYTES
    stages = min(available // stage_bytes, MOST_STAGES)
    kernel = Kernel.of(
        "resnet_unit_tma",
        TILE_M=tile.m,
        TILE_N=tile.n,
        TILE_K=k,
        WARPGROUPS=tile.warpgroups,
        TEAMS=tile.teams,
        STAGES=stages,
        SHARED_BYTES=stages * stage_bytes + 16 * (stages + 1),
        **unit_config(unit, node),
    )
    convolutions = [_convolution(conv, x, y, tile.n, k) for conv, x in convs]
    steps = sum(conv["steps"] for conv in convolutions)
    pixels, column_tiles = rows(y, spec), ceil_div(y.shape[1], tile.n)
    tiles = ceil_div(pixels["count"], tile.m) * column_tiles
    params = {
        "inputs": [
            TensorMap(x, fields["input"]["pixels"].image_bytes, spec.batch_size, conv.window, tile.m, k)
            for (conv, x), fields in zip(convs, convolutions, strict=True)
        ],
        "convolutions": convolutions,
        "convolution_count": len(convs),
        "steps": steps,
        "rows": pixels,
        "tiles": tiles,
        "column_tiles": structs.divisor(column_tiles),
        "output": layer_output(unit, node),
        "shortcut": shortcut_output(unit, node),
    }
    blocks = min(tiles, spec.target.multiprocessors * tile.blocks_per_multiprocessor)
    each = ceil_div(tiles, blocks)
    work = Work(
        macs=each * steps * tile.m * tile.n * step_bytes / 2 / WGMMA_GAIN,
        instructions=each * 4 * tile.m * tile.n,
        l2_traffic=each * steps * stage_bytes / 2,  # timed: the copy engine gets about twice the usual rate
        round_trips=1,
    )
    return Launch(
        kernel, params, (blocks,), 128 * (1 + tile.warpgroups * tile.teams), work, needs_timing=True
    )


def _convolution(conv: Conv, x: Value, output: Value, tile_n: int, tile_k: int) -> Fields:
    weights = Packed.by(
        _pack,
        conv,
        groups_to_merge(conv, x, tile_n),
        tile_k,
        tile_k // alignment(x),
        x.quantization is not None,
    )
    return {**geometry(conv, x, output, tile_n, tile_k), "gate": None, "weights": weights}


def _pack(conv: Conv, merged: int, tile_k: int, pitch: int, integer: bool) -> packing.Words:
    return packing.swizzled_rows(packing.block_diagonal(conv, merged, tile_k, integer), pitch)
