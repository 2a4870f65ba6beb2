"""Writes the selections as ONNX nodes. ONNX's TopK and ArgMax break ties by the lower index, as ours do."""

from typing import Literal

import numpy as np
import onnx

from convserve.engine import selections
from convserve.engine.cpu.onnx_writer import Writer
from convserve.engine.ops import Softmax

_BLOCK = 256


def export_selection(write: Writer, x: str, *others: str) -> str:
    match op := write.node.op:
        case selections.TopK():
            return _top_k(write, op, x)
        case selections.Candidates():
            return _candidates(write, op, x, *others)
        case selections.BestPerStep():
            return _best_per_step(write, x)
        case selections.Mask():
            return _mask(write, op, x)
    raise TypeError(f"{op.type} has no ONNX form")


def _nan_if_not_finite(write: Writer, x: str, axis: Literal[-2, -1], size: int) -> str:
    """NaN where `x` has a NaN or an infinity along the axis, and zero elsewhere. It is a product with zeros."""
    if axis == -1:
        return write("MatMul", x, write.floats(np.zeros((size, 1))))
    return write("MatMul", write.floats(np.zeros((1, size))), x)


def _column(write: Writer, x: str) -> str:
    return write("Unsqueeze", write("Cast", x, to=onnx.TensorProto.FLOAT), write.ints([2]))


def _top_k(write: Writer, op: selections.TopK, x: str) -> str:
    scores, indices = write.best(x, op.count)
    if op.scores == "softmax":
        scores = write("GatherElements", write("Softmax", x, axis=1), indices, axis=1)
    elif op.scores == "sigmoid":  # onnxruntime's own Sigmoid rounds small scores to multiples of 6e-8
        scores = write("Reciprocal", write("Add", write("Exp", write("Neg", scores)), write.floats(1)))
    rows = write("Concat", _column(write, scores), _column(write, indices), axis=2)
    return write("Add", rows, _column(write, _nan_if_not_finite(write, x, -1, write.node.inputs[0].shape[1])))


def _candidates(write: Writer, op: selections.Candidates, boxes: str, scores: str, *objectness: str) -> str:
    def at(x: str, anchors: str) -> str:
        """[batch, count, channels], from [batch, channels, anchors]."""
        rows = write("Transpose", x, perm=(0, 2, 1))
        return write("GatherND", rows, write("Unsqueeze", anchors, write.ints([2])), batch_dims=1)

    _, class_count, anchor_count = write.node.inputs[1].shape
    best = write(
        "Add", write("ReduceMax", scores, write.ints([1])), _nan_if_not_finite(write, scores, -2, class_count)
    )
    best = write("Mul", best, *objectness) if objectness else best
    ranked, anchors = write.best(write("Flatten", best), op.count)
    if op.every_class:  # the best (anchor, class) pairs are among the best anchors; sort those to break ties
        negated, _ = write.best(write("Neg", write("Cast", anchors, to=onnx.TensorProto.FLOAT)), op.count)
        anchors = write("Cast", write("Neg", negated), to=onnx.TensorProto.INT64)
        ranked, pairs = write.best(write("Flatten", at(scores, anchors)), op.count)
        count = write.ints(class_count)
        anchors = write("GatherElements", anchors, write("Div", pairs, count), axis=1)
        classes = write("Mod", pairs, count)
    else:
        classes = write("ArgMax", at(scores, anchors), axis=2, keepdims=0)
    columns = (_column(write, x) for x in (ranked, classes, anchors))
    rows = write("Concat", at(boxes, anchors), *columns, axis=2)
    return write("Add", rows, _nan_if_not_finite(write, best, -1, anchor_count))


def _best_per_step(write: Writer, x: str) -> str:
    """Finds the best block of classes first, because onnxruntime's ReduceMax is ten times as fast as its ArgMax."""
    (scores,) = write.node.inputs
    count = scores.shape[2]
    padded = write("Pad", x, write.ints([0] * 5 + [-count % _BLOCK]), write.floats(-np.inf))
    blocks = write("Reshape", padded, write.ints([0, 0, -1, _BLOCK]))
    block = write("ArgMax", write("ReduceMax", blocks, write.ints([3]), keepdims=0), axis=2)
    within = write("GatherND", blocks, block, batch_dims=2)
    place = write("ArgMax", within, axis=2)
    best = write("GatherElements", within, place, axis=2)
    producer = write.graph.producers.get(scores)
    if not (producer and producer.op == Softmax(2)):  # which makes all of a step's scores NaN, or none
        best = write("Add", best, _nan_if_not_finite(write, x, -1, count))
    classes = write("Add", write("Mul", block, write.ints(_BLOCK)), place)
    return write("Flatten", write("Concat", best, write("Cast", classes, to=onnx.TensorProto.FLOAT), axis=1))


def _mask(write: Writer, op: selections.Mask, x: str) -> str:
    channels = write.node.inputs[0].shape[1]
    x = write("Reshape", x, write.ints([0, channels, -1]))
    if isinstance(op, selections.Levels):
        y = write("Sigmoid", x) if op.scores == "sigmoid" else x
        y = write("Clip", y, write.floats(0), write.floats(1))
        y = write("Ceil", write("Mul", y, write.floats(selections.LEVELS)))
    else:
        y = write("Cast", write("ArgMax", x, axis=1), to=onnx.TensorProto.FLOAT)
    y = write(
        "Where",
        write("IsNaN", _nan_if_not_finite(write, x, -2, channels)),
        write.floats(selections.INVALID_PIXEL),
        y,
    )
    return write("Cast", write("Flatten", y), to=onnx.TensorProto.UINT8)
