"""Launches moments.cu and batch_norm.cu, which together normalise by a batch's own statistics."""

from collections.abc import Iterator

from convserve.engine.cuda import layout
from convserve.engine.cuda.kernels import packing, structs
from convserve.engine.cuda.launch import Fields, Launch, Packed, Region, Scratch, Span, Spec, Work
from convserve.engine.cuda.ops import Affine, BatchUnit, StoredMoments, StoredNorm
from convserve.engine.cuda.source import Kernel
from convserve.engine.graph import Node, Value
from convserve.engine.ops import Array, BatchNorm

LANES, SLICES = 4, 32
ROWS_PER_THREAD = 16
"""A thread has at least about this many rows, so that reading outweighs merging."""
MAX_ROW_GROUPS = 256
"""One block merges the groups in turn. The limit is the same on every GPU, so that all sum in the same order."""


def launches(span: Span, spec: Spec) -> Iterator[Launch]:
    match span:
        case (Node(StoredMoments(restore), (x,), y),):
            yield _moments(restore, x, y, spec)
        case (Node(BatchUnit() as unit, inputs, y),):
            count = structs.chunk_count(y, spec)
            params = {
                "x": _term(unit.norm, *inputs[:2]),
                "z": _term(unit.shortcut, *inputs[2:]) if inputs[2:] else None,
                "output": Region.whole(y),
                "epilogue": structs.constants(unit.epilogue),
                "count": count,
                "channels": layout.channels(y.shape),
                "pitch": structs.divisor(layout.pitch(y.shape)),
            }
            kernel = Kernel.of("batch_norm", Activation=structs.chain(unit.epilogue))
            yield structs.flat_launch(kernel, params, count, reads=len(inputs))


def _moments(restore: Affine, x: Value, y: Value, spec: Spec) -> Launch:
    rows, pitch = spec.batch_size * layout.pixels(x.shape), layout.pitch(x.shape)
    grid = min(layout.ceil_div(rows, SLICES * ROWS_PER_THREAD), MAX_ROW_GROUPS), layout.ceil_div(pitch, LANES)
    params = {
        "input": Region.whole(x),
        "restore": Packed.by(_pack_restore, restore),
        "output": Region.whole(y),
        "partials": Scratch(grid[0] * 3 * 4 * pitch * layout.CHUNK),
        "arrivals": structs.arrivals(grid[1]),
        "rows": rows,
        "images": spec.batch_size,
        "channels": layout.channels(x.shape),
        "pitch": pitch,
    }
    chunks = LANES * rows / grid[0]
    work = Work(
        instructions=50 * chunks + 100 * LANES * SLICES,
        l2_traffic=chunks * layout.CHUNK_BYTES,
        round_trips=3 + (chunks / LANES / SLICES + grid[0]) / 4,
    )
    return Launch(Kernel.of("moments", LANES=LANES, SLICES=SLICES), params, grid, LANES * SLICES, work=work)


def _term(norm: StoredNorm | None, x: Value, moments: Value | None = None) -> Fields:
    return {
        "data": Region.whole(x),
        "moments": moments and Region.whole(moments),
        "restore": norm and Packed.by(_pack_restore, norm.restore),
        "affine": norm and Packed.by(_pack_affine, norm.layer),
        "epsilon": norm and norm.layer.epsilon,
    }


def _pack_restore(restore: Affine) -> Array:
    return packing.scales_and_shifts(restore.scale, restore.shift)


def _pack_affine(layer: BatchNorm) -> Array:
    return packing.scales_and_shifts(layer.scale, layer.bias)
