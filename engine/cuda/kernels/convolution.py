"""The host's side of convolution.cuh: a tile's sizes and costs, and a convolution's steps and weights."""

from dataclasses import dataclass, replace
from typing import Literal

from convserve.engine.cuda import layout
from convserve.engine.cuda.kernels import packing, structs
from convserve.engine.cuda.launch import Fields, Packed, Region, Spec, Work
from convserve.engine.cuda.targets import Target
from convserve.engine.graph import Value
from convserve.engine.ops import Conv

PATCH_REACH = 64
"""The halo of patch_gemm.cuh: the pixels before and after a tile. A 3×3 needs the image's width plus one."""


@dataclass(frozen=True)
class Tile:
    """A block's GEMM tile: m pixels, n output channels and k input channels a step, on warps_m × warps_n warps."""

    m: int
    n: int
    k: int
    warps_m: int
    warps_n: int
    stages: int
    method: Literal["mma", "staged", "patch"] = "mma"
    """`mma` is ImplicitGemm, `staged` is the same with its copies staged in registers, and `patch` is PatchGemm."""
    integer: bool = False

    @property
    def step_bytes(self) -> int:
        """The size of one pixel's inputs in a step."""
        return self.k if self.integer else 2 * self.k

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n

    @property
    def sums_per_thread(self) -> int:
        return self.m * self.n // self.threads

    def on(self, target: Target, integer: bool = False) -> "Tile":
        """This fp16 tile adapted to a GPU and to a type.

        Turing's copies are synchronous, so it gains nothing from over two stages. An int8 step has as many bytes as
        an fp16 one, and so twice the channels.
        """
        stages = self.stages if target.sm >= 80 else 2
        return replace(self, stages=stages, k=2 * self.k if integer else self.k, integer=integer)

    def shared_bytes(self, gated: bool = False) -> int:
        if self.method == "patch":
            patch_rows = self.m + 2 * PATCH_REACH
            return self.step_bytes * (self.stages * self.n + 2 * patch_rows) + 8 * layout.CHUNK_BYTES
        return self.step_bytes * self.stages * (self.m * (1 + gated) + self.n)

    def work(self, steps: float, gated: bool = False) -> Work:
        inputs = self.m * (1 + gated)
        copied = self.step_bytes * (
            ((self.m + PATCH_REACH) / 9 if self.method == "patch" else inputs) + self.n
        )
        read = self.step_bytes * (inputs * self.warps_n + self.n * self.warps_m)
        return Work(
            macs=steps * self.m * self.n * self.step_bytes / 2,
            instructions=steps * (6 * copied + read) / layout.CHUNK_BYTES + 5 * self.m * self.n,
            shared_traffic=steps * (copied + read),
            l2_traffic=steps * copied + (1 if self.integer else 2) * self.m * self.n,
            round_trips=2 + steps / (self.stages - 1),
            registers=min(self.sums_per_thread * 5 // 4 + 48, 255),
        )


def rows(output: Value, spec: Spec) -> Fields:
    pixels = layout.pixels(output.shape)
    return {
        "count": spec.batch_size * pixels,
        "per_image": structs.divisor(pixels),
        "per_line": structs.divisor(layout.as_image(output.shape)[3]),
    }


def convolution(conv: Conv, x: Value, output: Value, tile: Tile, gate: Value | None = None) -> Fields | None:
    """The kernel's `Convolution` struct for mma, or None if the tile's steps do not divide a tap's channels."""
    multiple = 4 * layout.alignment(x)  # the channels of the shortest step, to which the weights are padded
    if layout.round_up(group_inputs(conv, x, tile.n), multiple) % tile.k:
        return None
    weights = Packed.by(_pack, conv, groups_to_merge(conv, x, tile.n), multiple, tile.integer)
    return {
        **geometry(conv, x, output, tile.n, tile.k),
        "gate": gate and Region.whole(gate),
        "weights": weights,
    }


def geometry(conv: Conv, x: Value, output: Value, tile_n: int, tile_k: int) -> Fields:
    """A `Convolution` struct but for its gate and weights."""
    inputs = group_inputs(conv, x, tile_n)
    outputs = groups_to_merge(conv, x, tile_n) * len(conv.weight) // conv.groups
    per_copy = layout.alignment(x)  # the channels in 16 bytes
    steps_per_tap = layout.ceil_div(inputs, tile_k)
    return {
        "input": {
            **structs.sweep(x, conv.window, output),
            "pitch": layout.aligned_pitch(x) * layout.CHUNK // per_copy,
            "spacing": layout.spacing(x) * layout.CHUNK // per_copy,
        },
        "slabs": packing.slabs(len(conv.weight)),
        "steps": conv.window.taps * steps_per_tap,
        "steps_per_tap": structs.divisor(steps_per_tap),
        "filter_width": structs.divisor(conv.window.size[1]),
        "slabs_per_group": structs.divisor(packing.slabs(outputs)),
        "group_pitch": inputs // per_copy,
        "zero_points": x.quantization and x.quantization.zero_point * 0x01010101,
    }


def groups_to_merge(conv: Conv, x: Value, tile_n: int) -> int:
    """How many groups to run as one, with block-diagonal weights: the fewest that fill whole tiles."""
    inputs, outputs = conv.weight.shape[1], len(conv.weight) // conv.groups
    for count in range(1, conv.groups):
        if (
            conv.groups % count == 0
            and count * outputs % tile_n == 0
            and count * inputs % layout.alignment(x) == 0
        ):
            return count
    return conv.groups


def group_inputs(conv: Conv, x: Value, tile_n: int) -> int:
    """The input channels that a tile reads."""
    return groups_to_merge(conv, x, tile_n) * int(conv.weight.shape[1])


def _pack(conv: Conv, merged: int, multiple: int, integer: bool) -> packing.Words:
    return packing.fragments(packing.block_diagonal(conv, merged, multiple, integer))
