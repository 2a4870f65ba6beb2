"""Folds batch norms, and constant scales and shifts, into the convolutions before them.

An integer kernel computes a convolution and its bias. Anything between that and the activation would run in float.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Arithmetic, BatchNorm, Conv
from convserve.engine.rewriter import Rewriter

Channels = NDArray[np.float64]


def fold_into_convolutions(graph: Graph) -> Graph:
    """Each pass folds one node into each convolution, which keeps its name."""
    while len((folded := Rewriter(graph).apply(_fold)).nodes) < len(graph.nodes):
        graph = folded
    return graph


def _fold(node: Node, rewriter: Rewriter) -> Value | None:
    producer = rewriter.absorbable(node.inputs[0])
    if not (producer and isinstance(conv := producer.op, Conv) and (affine := _scale_and_shift(node))):
        return None
    scale, shift = affine
    weight = conv.weight * scale[:, None, None, None]
    bias = shift if conv.bias is None else conv.bias * scale + shift
    return rewriter.amend(
        producer, replace(conv, weight=weight.astype(np.float32), bias=bias.astype(np.float32))
    )


def _scale_and_shift(node: Node) -> tuple[Channels, Channels] | None:
    """What the node multiplies each channel by and then adds to it, if that is all that it does."""
    channels = node.inputs[0].shape[1]
    match op := node.op:
        case BatchNorm(use_global_stats=True):
            scale = op.scale / np.sqrt(op.variance.astype(np.float64) + op.epsilon)
            return scale, op.bias - op.mean * scale
        case Arithmetic("Add" | "Mul", np.ndarray(shape=(1, count, 1, 1)) as constant) if count <= channels:
            values = np.broadcast_to(constant.ravel().astype(np.float64), channels)
            return (values, np.zeros(channels)) if op.operator == "Mul" else (np.ones(channels), values)
    return None
