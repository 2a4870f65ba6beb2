"""The host's side of convolution.cuh: a tile's sizes and costs, and a convolution's steps, weights and output."""

from dataclasses import dataclass, replace
from typing import Literal

from convserve.engine.cuda import layout
from convserve.engine.cuda.kernels import packing, structs
from convserve.engine.cuda.launch import Fields, Packed, Region, Spec, Work
from convserve.engine.cuda.ops import ResNetUnit
from convserve.engine.cuda.targets import Target
from convserve.engine.graph import Node, Value
from convserve.engine.ops import Conv

PATCH_REACH = 64
"""The pixels that a patch holds before its tile, and after it. A 3×3 needs a line and one."""


@dataclass(frozen=True)
class Tile:
    """A block's pixels, output channels and input channels in a step, and how its warps divide the first two."""

    m: int
    n: int
    k: int
    warps_m: int
    warps_n: int
    stages: int
    method: Literal["mma", "staged", "patch"] = "mma"
    """ImplicitGemm, the same with its copies staged in registers, or PatchGemm."""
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


def layer_output(unit: ResNetUnit, node: Node) -> Fields:
    """The `Output` struct of a unit, whose kernel applies `activation(unit, node)`."""
    x, z, y = node.inputs[0], node.inputs[-1], node.output
    epilogue = structs.before_storing(unit.epilogue, y)
    output = structs.output(y, epilogue, unit.conv, unit.shortcut, residual=z if unit.residual else None)
    if not unit.integer:
        return output
    rounding = z.quantization if unit.residual else unit.shortcut_rounding
    return {
        **output,
        **_scales_and_bias(unit.conv, x),
        "residual_quantization": structs.quantization(rounding),
    }


def shortcut_output(unit: ResNetUnit, node: Node) -> Fields | None:
    """The `Output` struct of an integer unit's shortcut, whose results stay in registers."""
    if not (unit.integer and unit.shortcut):
        return None
    return {
        **structs.output(node.output, ()),
        **_scales_and_bias(unit.shortcut, node.inputs[-1]),
        "pixels": None,
        "quantization": structs.quantization(unit.shortcut_rounding),
    }


def _scales_and_bias(conv: Conv, x: Value) -> Fields:
    return {
        "scales": Packed.by(packing.sum_scales, conv, x.quantization),
        "bias": Packed.by(packing.integer_bias, conv, x.quantization),
    }


def activation(unit: ResNetUnit, node: Node) -> str:
    return structs.chain(structs.before_storing(unit.epilogue, node.output))


def addend(unit: ResNetUnit, node: Node) -> str:
    """The C++ type in which a unit's epilogue holds its residual, or an integer shortcut's results."""
    if unit.integer and unit.shortcut:
        return "unsigned char" if unit.shortcut_rounding else "float"
    if unit.residual:
        return layout.element(node.inputs[-1])
    return "Nothing" if unit.integer else "__half"


def unit_config(unit: ResNetUnit, node: Node) -> dict[str, int | str]:
    """The compile-time choices that depend on a unit, and not on its tile."""
    return {
        "SHORTCUT_APART": unit.integer and unit.shortcut is not None,
        "Activation": activation(unit, node),
        "Operand": layout.element(node.inputs[0]),
        "Addend": addend(unit, node),
        "Element": layout.element(node.output),
    }


def products(unit: ResNetUnit, node: Node) -> list[tuple[Conv, Value]]:
    """A unit's convolutions with their inputs, in the order in which its kernel computes them."""
    main, shortcut = (
        [(unit.conv, node.inputs[0])],
        [(unit.shortcut, node.inputs[-1])] if unit.shortcut else [],
    )
    return shortcut + main if unit.integer else main + shortcut


def addend_registers(unit: ResNetUnit, node: Node, sums_per_thread: int) -> int:
    """The registers that a thread needs to hold its share of a residual, or of an integer shortcut's results."""
    size = {"Nothing": 0, "unsigned char": 1, "__half": 2, "float": 4}[addend(unit, node)]
    return sums_per_thread * size // 4


def groups_to_merge(conv: Conv, x: Value, tile_n: int) -> int:
    """Narrow groups run as one wider group with block-diagonal weights: as few as fill whole tiles."""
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
