"""Launches matmul.cu and attention.cu, and their fp32 versions."""

from collections.abc import Iterator
from math import e, log2, prod

import numpy as np

from convserve.engine.cuda import layout
from convserve.engine.cuda.kernels import structs
from convserve.engine.cuda.launch import Fields, Launch, Packed, Region, Span, Spec, Work
from convserve.engine.cuda.layout import CHUNK, CHUNK_BYTES, ceil_div, round_up
from convserve.engine.cuda.ops import HeadAttention, HeadProduct
from convserve.engine.cuda.source import Kernel
from convserve.engine.graph import Node
from convserve.engine.ops import Array

THREADS = 128
MOST_KEYS = 64
"""The most keys in one step of the attention kernel."""
FP32_STEP_INSTRUCTIONS = 100
"""The cost model's instruction count for loading eight chunks and multiplying each by another."""


def launches(span: Span, spec: Spec) -> Iterator[Launch]:
    match span:
        case (Node(HeadProduct() as op) as node,):
            yield from (_matmul(op, node, rows, spec) for rows in (2, 4))
        case (Node(HeadAttention(_, (_, keys, values)) as op) as node,):
            # With wide heads, registers and Turing's shared memory allow only the smallest tile.
            narrow = round_up(keys.chunks, 2) + round_up(values.chunks, 2) <= 16
            for rows, step in [(2, MOST_KEYS), (4, 32)] if narrow else [(2, 32)]:
                yield _attention(op, node, rows, step, spec)


def fp32_launches(span: Span, spec: Spec) -> Iterator[Launch]:
    match span:
        case (Node(HeadProduct() as op) as node,):
            yield _matmul_fp32(op, node, spec)
        case (Node(HeadAttention() as op) as node,):
            yield _attention_fp32(op, node, spec)


def _operands(op: HeadProduct | HeadAttention, node: Node) -> Iterator[Fields]:
    for value, heads in zip(node.inputs, op.operands, strict=True):
        length = layout.pixels(value.shape)
        yield {
            "chunks": Region(value, length * prod(op.heads) * heads.chunks * layout.chunk_bytes(value)),
            "length": length,
            "spacing": layout.spacing(value),
            "first": heads.first // CHUNK,
            "stride": heads.stride // CHUNK,
            "width": heads.chunks,
        }


def _matmul(op: HeadProduct, node: Node, rows: int, spec: Spec) -> Launch:
    (a, b), stages = _operands(op, node), 3
    pixels, column_tiles, steps = 32 * rows, ceil_div(b["length"], 64), ceil_div(a["width"], 4)
    stage_bytes = (pixels + 64) * 4 * CHUNK_BYTES
    work = Work(
        macs=steps * pixels * 64 * 32,
        instructions=THREADS * (60 * steps + 40 * rows),
        shared_traffic=steps * (stage_bytes + (pixels + 4 * 64) * 4 * CHUNK_BYTES),
        l2_traffic=steps * stage_bytes + pixels * 8 * CHUNK_BYTES,
        round_trips=2 + steps / stages,
        registers=48 + 16 * rows,
    )
    kernel = Kernel.of("matmul", ROWS=rows, STAGES=stages, SHARED_BYTES=stages * stage_bytes)
    grid = ceil_div(a["length"], pixels) * column_tiles, prod(op.heads), spec.batch_size
    return Launch(kernel, _matmul_params(op, node, column_tiles), grid, THREADS, work=work)


def _matmul_fp32(op: HeadProduct, node: Node, spec: Spec) -> Launch:
    a, b = _operands(op, node)
    column_tiles = ceil_div(b["length"], CHUNK)
    work = Work(instructions=THREADS * a["width"] * FP32_STEP_INSTRUCTIONS, round_trips=2 + a["width"])
    grid = ceil_div(a["length"], THREADS) * column_tiles, prod(op.heads), spec.batch_size
    return Launch(Kernel.of("matmul_fp32"), _matmul_params(op, node, column_tiles), grid, THREADS, work=work)


def _matmul_params(op: HeadProduct, node: Node, column_tiles: int) -> Fields:
    a, b = _operands(op, node)
    return {
        "a": a,
        "b": b,
        "output": Region.whole(node.output),
        "out_spacing": layout.spacing(node.output),
        "out_width": ceil_div(b["length"], CHUNK),
        "column_tiles": structs.divisor(column_tiles),
    }


def _attention(op: HeadAttention, node: Node, rows: int, step: int, spec: Spec) -> Launch:
    queries, keys, values = _operands(op, node)
    value_tiles = ceil_div(values["width"], 16)
    key_chunks, value_chunks = round_up(keys["width"], 2), round_up(ceil_div(values["width"], value_tiles), 2)
    tile, stage_chunks = 32 * rows, step * (key_chunks + value_chunks)
    kernel = Kernel.of(
        "attention",
        ROWS=rows,
        KEYS=step,
        KEY_CHUNKS=key_chunks,
        VALUE_CHUNKS=value_chunks,
        BIASED=op.bias is not None,
        SHARED_BYTES=CHUNK_BYTES * max(tile * key_chunks + 2 * stage_chunks, tile * value_chunks),
    )
    steps = ceil_div(keys["length"], step)
    work = Work(
        macs=steps * tile * stage_chunks * CHUNK,
        instructions=steps * (tile * (8 * step + CHUNK * value_chunks) + 12 * stage_chunks),
        shared_traffic=steps * (5 * stage_chunks + tile * key_chunks) * CHUNK_BYTES,
        l2_traffic=(steps * stage_chunks + tile * (key_chunks + value_chunks)) * CHUNK_BYTES,
        round_trips=2 + steps / 2,
        registers=56 + rows * (step // 4 + 2 * value_chunks + 4),
    )
    grid = ceil_div(queries["length"], tile), prod(op.heads) * value_tiles, spec.batch_size
    return Launch(kernel, _attention_params(op, node, value_tiles), grid, THREADS, work=work)


def _attention_fp32(op: HeadAttention, node: Node, spec: Spec) -> Launch:
    queries, keys, values = _operands(op, node)
    value_tiles = ceil_div(values["width"], 8)
    value_chunks = ceil_div(values["width"], value_tiles)
    kernel = Kernel.of("attention_fp32", VALUE_CHUNKS=value_chunks, BIASED=op.bias is not None)
    steps = ceil_div(keys["length"], CHUNK) * (keys["width"] + value_chunks)
    work = Work(
        instructions=THREADS * steps * FP32_STEP_INSTRUCTIONS,
        round_trips=2 + steps,
        registers=80 + CHUNK * value_chunks,
    )
    grid = ceil_div(queries["length"], THREADS), prod(op.heads) * value_tiles, spec.batch_size
    return Launch(kernel, _attention_params(op, node, value_tiles), grid, THREADS, work=work)


def _attention_params(op: HeadAttention, node: Node, value_tiles: int) -> Fields:
    queries, keys, values = _operands(op, node)
    bias_heads, bias_queries, bias_pitch = _bias_shape(op, keys["length"])
    return {
        "queries": queries,
        "keys": keys,
        "values": values,
        "output": Region.whole(node.output),
        "bias": None if op.bias is None else Packed.by(_pack_bias, op, keys["length"]),
        "out_spacing": layout.spacing(node.output),
        "bias_head_stride": bias_queries * bias_pitch // CHUNK * (bias_heads > 1),
        "bias_query_stride": bias_pitch // CHUNK * (bias_queries > 1),
        "scale": op.scale * log2(e),
        "value_tiles": structs.divisor(value_tiles),
    }


def _bias_shape(op: HeadAttention, keys: int) -> tuple[int, int, int]:
    """The packed bias's heads, queries and padded keys. An axis that the bias does not vary along has size 1."""
    *heads, queries, _ = (1, 1) if op.bias is None else op.bias.shape
    return prod(op.heads) if prod(heads) > 1 else 1, queries, round_up(keys, MOST_KEYS)


def _pack_bias(op: HeadAttention, keys: int) -> Array:
    assert op.bias is not None
    heads, queries, pitch = _bias_shape(op, keys)
    # Exporters mask with the lowest float. Keep it finite, so that a fully masked row gives a mean and not NaN.
    limit = np.finfo(np.float32).max
    bias = np.where(np.isinf(op.bias), op.bias, np.clip(op.bias.astype(np.float64) * log2(e), -limit, limit))
    bias = np.broadcast_to(bias, (1, *op.heads, queries, keys)) if heads > 1 else bias
    packed = np.zeros((heads, queries, pitch), np.float32)
    packed[..., :keys] = bias.reshape(heads, queries, -1)
    return packed
