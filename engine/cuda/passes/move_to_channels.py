"""Transposes around a linear layer, norm, softmax, reduction or argmax, so its axis is where its kernel expects it."""

from dataclasses import replace
from math import prod

from convserve.engine.cuda.ops import POINTWISE, BestClasses, ResNetUnit
from convserve.engine.graph import Node, Value
from convserve.engine.ops import Conv, LayerNorm, Linear, Op, Reduce, Reshape, Softmax, Transpose
from convserve.engine.rewriter import Rewriter, graph_pass
from convserve.engine.selections import BestPerStep


@graph_pass
def move_to_channels(node: Node, rewriter: Rewriter) -> Value | None:
    x = node.inputs[0]
    rank = len(x.shape)

    def on_channels(op: Op, axis: int) -> Value:
        if axis == 1:
            return rewriter.emit(op, x, layers=node.layers)
        order = (0, axis, *(other for other in range(1, rank) if other != axis))
        y = rewriter.emit(op, rewriter.emit(Transpose(order), x), layers=node.layers)
        return rewriter.emit(Transpose(tuple(map(order.index, range(rank)))), y)

    match op := node.op:
        case Linear(weight, bias, scales):
            conv = Conv(weight[..., None, None], bias, POINTWISE, weight_scales=scales)
            return on_channels(ResNetUnit(conv), rank - 1)
        case LayerNorm() | Softmax():
            return on_channels(replace(op, axis=1), op.axis)
        case BestPerStep():
            y = rewriter.emit(Transpose((0, 2, 1)), x)
            return rewriter.emit(BestClasses(range(x.shape[2])), y, layers=node.layers)
        case Reduce(kind, axes) if (rank, axes) != (4, (2, 3)):
            kept = [axis for axis in range(rank) if axis not in axes]
            y = rewriter.emit(Transpose((*kept, *axes)), x)
            y = rewriter.emit(Reshape((1, prod(node.output.shape), prod(x.shape[a] for a in axes), 1)), y)
            y = rewriter.emit(Reduce(kind, (2, 3)), y, layers=node.layers)
            return rewriter.emit(Reshape(node.output.shape), y)
    return None
