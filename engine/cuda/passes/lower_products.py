"""Lowers attention and matrix products to `Heads` operands, which are read in place wherever that is possible."""

from math import prod

from convserve.engine.cuda import layout
from convserve.engine.cuda.indexing import Axis, IndexMap
from convserve.engine.cuda.ops import HeadAttention, HeadProduct, Heads
from convserve.engine.cuda.passes.lower_moves import as_gather
from convserve.engine.graph import Node, Value
from convserve.engine.ops import Attention, MatMul, Op, Pad, Reshape, Slice, Transpose
from convserve.engine.rewriter import Rewriter, graph_pass


@graph_pass
def lower_products(node: Node, rewriter: Rewriter) -> Value | None:
    if not isinstance(node.op, Attention | MatMul):
        return None
    heads, (length, width) = node.output.shape[1:-2], node.output.shape[-2:]
    swap = Transpose((*range(len(heads) + 1), len(heads) + 2, len(heads) + 1))
    matrices = list(node.inputs)
    if isinstance(node.op, MatMul):
        matrices[1] = rewriter.emit(swap, matrices[1])
    inputs, operands = zip(
        *(_in_place(x, rewriter) or _copied(x, swap, rewriter) for x in matrices), strict=True
    )
    op: Op
    if isinstance(node.op, MatMul):
        op = HeadProduct(heads, operands)
    else:
        op = HeadAttention(heads, operands, node.op.scale, node.op.bias)
    y = rewriter.emit(op, *inputs, layers=node.layers)
    y = rewriter.emit(Reshape((1, *heads, layout.round_up(width, layout.CHUNK), length)), y)
    if width % layout.CHUNK:
        y = rewriter.emit(Slice(tuple(map(range, (1, *heads, width, length)))), y)
    return rewriter.emit(swap, y)


def _in_place(x: Value, rewriter: Rewriter) -> tuple[Value, Heads] | None:
    """Looks back through the moves that made `x` for the earliest value that already holds it as `Heads`.

    That is usually the output of the QKV projection.
    """
    count, (length, width) = prod(x.shape[:-2]), x.shape[-2:]
    origins: IndexMap | None = IndexMap.of([Axis(prod(x.shape), 1)])
    found = None
    while origins:
        if layout.pixels(x.shape) == length and (heads := _as_heads(origins, count, length, width)):
            found = x, heads
        if not ((move := rewriter.producer(x)) and isinstance(move.op, Reshape | Transpose | Slice)):
            break
        (x,) = move.inputs
        if (gather := as_gather(move.op, x.shape, move.output.shape)) and gather.maps:
            origins = origins.then(*gather.maps)
    return found


def _as_heads(origins: IndexMap, count: int, length: int, width: int) -> Heads | None:
    """The `Heads` layout that the index map `origins` reads, or None if it reads no chunk-aligned one."""
    first, stride = origins.offset // length, origins.axes[0].stride // length if count > 1 else 0
    expected = IndexMap.of(
        [Axis(count, stride * length), Axis(length, 1), Axis(width, length)], first * length
    )
    aligned = not any(channels % layout.CHUNK for channels in (first, stride, width))
    return Heads(first, stride, width) if aligned and origins == expected else None


def _copied(x: Value, swap: Transpose, rewriter: Rewriter) -> tuple[Value, Heads]:
    """Copies `x` into the `Heads` layout, with each head zero-padded to whole chunks."""
    *outer, length, width = x.shape
    y, padded = rewriter.emit(swap, x), layout.round_up(width, layout.CHUNK)
    if padded > width:
        y = rewriter.emit(Pad((*[(0, 0)] * len(outer), (0, padded - width), (0, 0))), y)
    return rewriter.emit(Reshape((1, prod(outer) * padded, length)), y), Heads(0, padded, width)
