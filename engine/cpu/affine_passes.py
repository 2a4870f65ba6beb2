"""Folds per-channel scales and shifts into the convolutions beside them.

onnxruntime runs convolutions in a layout with blocked channels, and converts a tensor to the plain layout and back to
multiply it by a constant. Networks such as PP-LCNetV3 do that twice for every convolution.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Arithmetic, Array, BatchNorm, Conv
from convserve.engine.rewriter import Rewriter


class _Affine(NamedTuple):
    scale: Array
    shift: Array


def fold_affines(graph: Graph) -> Graph:
    if graph.rounds_activations:  # where the least change in a sum could flip a rounding
        return graph
    for rule in (_merge_affines, _fold_into_next_convolution):
        graph = Rewriter(graph).apply(rule)
    return graph


def _affine(node: Node | None) -> _Affine | None:
    """What a node does to each channel of an image, if it only scales and shifts it by finite constants."""
    if node is None or len(node.output.shape) != 4 or node.output.shape != node.inputs[0].shape:
        return None
    ones = np.ones(node.output.shape[1], np.float32)
    match node.op:
        case BatchNorm(use_global_stats=True) as norm:
            return _Affine(norm.gain, norm.bias - norm.mean * norm.gain)
        case Arithmetic("Mul" | "Add" as operator, np.ndarray() as constant) if (
            constant.shape[2:] == (1, 1) and np.isfinite(constant).all()
        ):
            values = ones * constant.ravel()
            return _Affine(values, 0 * ones) if operator == "Mul" else _Affine(ones, values)
    return None


def _merge_affines(node: Node, rewriter: Rewriter) -> Value | None:
    """Two in a row become one batch norm, which onnxruntime folds into the convolution before it, or runs blocked."""
    if not (
        (second := _affine(node))
        and (before := rewriter.absorbable(node.inputs[0]))
        and (first := _affine(before))
    ):
        return None
    scale, shift = first.scale * second.scale, first.shift * second.scale + second.shift
    norm = BatchNorm(scale, shift, np.zeros_like(scale), np.ones_like(scale), epsilon=0)
    return rewriter.emit(norm, *before.inputs, layers=node.layers)


def _fold_into_next_convolution(node: Node, rewriter: Rewriter) -> Value | None:
    """Only into a convolution without padding, since the padding's zeros must not be shifted."""
    conv, before = node.op, rewriter.absorbable(node.inputs[0])
    if not (isinstance(conv, Conv) and conv.groups == 1 and not any(conv.window.padding)):
        return None
    if conv.weight_scales is not None or not (before and (affine := _affine(before))):
        return None
    bias = conv.weight.sum((2, 3)) @ affine.shift + (0 if conv.bias is None else conv.bias)
    folded = replace(conv, weight=conv.weight * affine.scale[:, None, None], bias=bias)
    return rewriter.emit(folded, *before.inputs, layers=node.layers)
