"""Fuses the box decoding after the last convolutions of an anchor-free YOLO, such as v8, 11 or 26, into one node.

Such a network ends in a concatenation of boxes and sigmoids of class logits. Exporters compute the boxes in many ways,
but all are linear in the distances from an anchor to its box's four sides. So the pass derives that linear function
symbolically. Any other graph is left as it is.
"""

import numpy as np
from numpy.typing import NDArray

from convserve.engine.cuda.layout import CHUNK, pixels
from convserve.engine.cuda.masks import beyond_fp16
from convserve.engine.cuda.ops import MAX_BINS, MAX_LEVELS, POINTWISE, YoloHead
from convserve.engine.graph import Node, Value
from convserve.engine.ops import (
    Activation,
    Arithmetic,
    Array,
    Concat,
    Conv,
    Quantize,
    Reshape,
    Slice,
    Softmax,
    Transpose,
)
from convserve.engine.rewriter import Rewriter, graph_pass
from convserve.engine.selections import Selection

Terms = NDArray[np.float64]
"""[channel, anchor, 5]: a value as the coefficients of each anchor's four distances, and a constant."""


class _Mismatch(Exception):
    """The graph is not such a head."""


@graph_pass
def fuse_yolo_heads(node: Node, rewriter: Rewriter) -> Value | None:
    match node:
        case Node(Concat(1), (Value(shape=(1, 4, _)) as boxes, scores, *others), y):
            readers = [reader.op for reader in rewriter.original.readers[y]]
        case _:
            return None
    if not all(isinstance(op, Reshape | Slice | Transpose | Selection) for op in readers):
        return None  # not every kernel can read the head's fp32
    matcher = _Matcher(rewriter)
    try:
        head, inputs = matcher.head(boxes, scores)
    except _Mismatch:
        return None
    layers = tuple(layer for each in matcher.nodes() for layer in each.layers)
    if not others:
        return rewriter.emit(head, *inputs, layers=layers + node.layers)
    return rewriter.emit(node.op, rewriter.emit(head, *inputs, layers=layers), *others, layers=node.layers)


class _Matcher:
    """Walks back from the boxes and the scores to the convolutions. Its methods raise _Mismatch."""

    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter = rewriter
        self._passed: set[Node] = set()
        self._terms: dict[Value, Terms] = {}
        self._distances: Value | None = None

    def nodes(self) -> list[Node]:
        """The nodes that the fused head replaces, in order."""
        return sorted(self._passed, key=lambda node: self._rewriter.position(node.output))

    def head(self, boxes: Value, scores: Value) -> tuple[YoloHead, list[Value]]:
        match self._producer(scores):
            case Node(Activation("Sigmoid"), (logits,)):
                classes = self._levels(logits, range(logits.shape[1]))
            case _:
                raise _Mismatch
        with np.errstate(all="ignore"):
            terms = self._linear(boxes).astype(np.float32)
        assert self._distances, "every linear function ends at them"
        bins, bin_values = self._distributions(self._distances)
        sides = self._levels(bins, range(bins.shape[1]))
        same_levels = [pixels(x.shape) for x in sides] == [pixels(x.shape) for x in classes]
        if not (same_levels and len(sides) <= MAX_LEVELS and np.isfinite(terms).all()):
            raise _Mismatch
        return YoloHead(terms, bin_values), sides + classes

    def _producer(self, value: Value) -> Node:
        if not (node := self._rewriter.producer(value)):
            raise _Mismatch
        self._passed.add(node)
        return node

    def _levels(self, value: Value, channels: range) -> list[Value]:
        """The per-level convolution outputs, quantised or not, that make up these channels of `value`."""
        match self._rewriter.producer(value):
            case Node(Quantize()) if len(channels) == value.shape[1] and len(value.shape) == 4:
                return [value]
            case Node(Conv(bias=bias)) if len(channels) == value.shape[1] and not beyond_fp16(bias):
                return [value]
        match self._producer(value):
            case Node(Reshape(), (x,)) if x.shape[:2] == value.shape[:2]:
                return self._levels(x, channels)
            case Node(Slice(), (x,)) as node:
                return self._levels(x, _kept_channels(node)[channels.start : channels.stop])
            case Node(Concat(2), parts):
                return [level for part in parts for level in self._levels(part, channels)]
            case Node(Concat(1), parts):
                start = channels.start
                for part in parts:
                    if 0 <= start <= part.shape[1] - len(channels):
                        return self._levels(part, range(start, start + len(channels)))
                    start -= part.shape[1]
        raise _Mismatch

    def _linear(self, value: Value) -> Terms:
        if value not in self._terms:
            self._terms[value] = np.broadcast_to(self._expand(value), (*value.shape[1:], 5))
        return self._terms[value]

    def _expand(self, value: Value) -> Terms:
        match self._producer(value):
            case Node(Slice(), (x,)) as node if x.shape[1] == 4:
                return self._linear(x)[_kept_channels(node)]
            case Node(Concat(1), parts):
                return np.concatenate([self._linear(part) for part in parts])
            case Node(Arithmetic("Add" | "Sub" as operator, None), (a, b)):
                return self._linear(a) + self._linear(b) * (1 if operator == "Add" else -1)
            case Node(Arithmetic(operator, np.ndarray() as constant, constant_first), (x,)):
                factor = constant[0, ..., None].astype(np.float64)
                terms, addend = self._linear(x), factor * (0, 0, 0, 0, 1)
                match operator, constant_first:
                    case "Add", _:
                        return terms + addend
                    case "Sub", _:
                        return addend - terms if constant_first else terms - addend
                    case "Mul", _:
                        return terms * factor
                    case "Div", False:
                        return terms / factor
            case _ if value.shape[1] == 4 and self._distances is None:
                self._distances = value
                return np.eye(4, 5)[:, None]
        raise _Mismatch

    def _distributions(self, distances: Value) -> tuple[Value, Array | None]:
        """If the distances come from DFL, its logits and each bin's distance. Otherwise `distances` and None."""
        match self._producer(distances):
            case Node(Reshape(), (means,)) if means.shape == (1, 1, *distances.shape[1:]):
                pass
            case _:
                return distances, None
        match self._producer(means):
            case Node(Conv(weight, None, window), (x,)) if window == POINTWISE:
                x, after = self._untransposed(x)
            case _:
                raise _Mismatch
        match self._producer(x):
            case Node(Softmax(1, log=False), (x,)):
                x, before = self._untransposed(x)
            case _:
                raise _Mismatch
        # From [sides, bins, anchors], the bins come first for the softmax and stay there.
        by_bin = before[1] == 2 and tuple(before[axis] for axis in after) == (0, 2, 1, 3)
        match self._producer(x):
            case Node(Reshape(), (bins,)) if by_bin and bins.shape == (
                1,
                4 * weight.size,
                distances.shape[2],
            ):
                if weight.size % CHUNK == 0 and weight.size <= MAX_BINS:
                    return bins, weight.ravel()
        raise _Mismatch

    def _untransposed(self, value: Value) -> tuple[Value, tuple[int, ...]]:
        match self._producer(value):
            case Node(Transpose(order), (x,)):
                return x, order
        return value, (0, 1, 2, 3)


def _kept_channels(node: Node) -> range:
    """The channels that a slice keeps. It must keep consecutive channels, and all their pixels."""
    match node.op:
        case Slice((_, kept, *others)) if kept.step == 1 and others == list(
            map(range, node.inputs[0].shape[2:])
        ):
            return kept
    raise _Mismatch
