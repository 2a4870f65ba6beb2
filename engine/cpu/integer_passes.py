"""Rewrites a quantised graph, without changing its answer, so that onnxruntime finds integer kernels for its layers.

onnxruntime runs a convolution on integers only if a `Quantize` comes directly before it and directly after it.
Files that were made for other runtimes, and those from quantisation-aware training, have other nodes in between.
"""

from dataclasses import replace

import numpy as np

from convserve.engine.cpu.onnx_quantized import ClippedQuantize, ConvToFloats
from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import (
    Activation,
    BatchNorm,
    Conv,
    DynamicQuantize,
    Linear,
    Op,
    Pool,
    Quantize,
    Slice,
    Transpose,
)
from convserve.engine.rewriter import Rewriter


def prepare_integer_layers(graph: Graph) -> Graph:
    graph = Rewriter(graph).apply(_accept_uint8_weights)
    if any(_is_quantized(node.op) for node in graph.nodes):
        for rule in (
            _fold_batch_norm,
            _round_before_pooling,
            _round_after_moving,
            _clip_integers,
            _choose_kernel,
        ):
            graph = Rewriter(graph).apply(rule)
    return graph


def _is_quantized(op: Op) -> bool:
    return isinstance(op, Conv | Linear) and op.weight_scales is not None


def _accept_uint8_weights(node: Node, rewriter: Rewriter) -> Value | None:
    """onnxruntime multiplies uint8 weights too, so from here on they count as quantised like int8 ones."""
    if not isinstance(op := node.op, Conv | Linear) or op.uint8_weight_scales is None:
        return None
    return rewriter.emit(replace(op, weight_scales=op.uint8_weight_scales), *node.inputs, layers=node.layers)


def _fold_batch_norm(node: Node, rewriter: Rewriter) -> Value | None:
    """A batch norm after a quantised convolution moves into its scales and bias. The integers stay as they are."""
    norm, source = node.op, rewriter.absorbable(node.inputs[0])
    if not (isinstance(norm, BatchNorm) and norm.use_global_stats and source):
        return None
    if not isinstance(conv := source.op, Conv) or conv.weight_scales is None:
        return None
    gain = norm.gain
    scales = conv.weight_scales * gain
    folded = replace(
        conv,
        weight=conv.weight * gain[:, None, None, None],
        bias=norm.bias + gain * (-norm.mean if conv.bias is None else conv.bias - norm.mean),
        weight_scales=np.where(scales == 0, conv.weight_scales, scales),  # zero weights suit any scale
    )
    return rewriter.emit(folded, *source.inputs, layers=node.layers)


def _round_before_pooling(node: Node, rewriter: Rewriter) -> Value | None:
    """Rounding keeps the order of values, so a quantised convolution can round before a max pool as well as after."""
    match node.op, rewriter.absorbable(node.inputs[0]):
        case Quantize(), Node(Pool("Max") as pool, (x,)):
            source = rewriter.absorbable(x)
            if source and isinstance(source.op, Activation):
                source = rewriter.absorbable(source.inputs[0])
            if source and _is_quantized(source.op):
                pooled = rewriter.emit(pool, rewriter.emit(node.op, x))
                return rewriter.emit(node.op, pooled, layers=node.layers)
    return None


def _round_after_moving(node: Node, rewriter: Rewriter) -> Value | None:
    """Repeats a `Quantize` right before a quantised layer, if pools or reshapes lie between the two."""
    x, graph = node.inputs[0], rewriter.original
    if (
        not (_is_quantized(node.op) and (rounding := graph.rounding_of(x)))
        or graph.producers[x].op is rounding
    ):
        return None
    return rewriter.emit(node.op, rewriter.emit(rounding, x), layers=node.layers)


def _clip_integers(node: Node, rewriter: Rewriter) -> Value | None:
    """A ReLU or a clip before a `Quantize` becomes a clip of the integers, as rounding keeps the order of values."""
    match node.op, rewriter.absorbable(node.inputs[0]):
        case Quantize(scale, zero_point), Node(Activation("ReLU" | "Clip" as function) as clip, (x,)):
            bounds = np.array((0, np.inf) if function == "ReLU" else (clip.alpha, clip.beta), np.float32)
            low, high = np.clip(np.rint(bounds / np.float32(scale)) + zero_point, 0, 255)
            return rewriter.emit(
                ClippedQuantize(scale, zero_point, int(low), int(high)), x, layers=node.layers
            )
    return None


def _choose_kernel(node: Node, rewriter: Rewriter) -> Value | None:
    """Deals with the quantised layers that onnxruntime would not fuse, and whose weights it would dequantise each run.

    A convolution whose output stays float becomes a matrix product if it is 1×1, and otherwise a ConvInteger. A layer
    gets float weights if its input is float, or if it has groups, for which ConvInteger is very slow.
    """
    op, graph, x = node.op, rewriter.original, node.inputs[0]
    if not isinstance(op, Conv | Linear) or op.weight_scales is None:
        return None
    source, reader = graph.producers.get(x), graph.sole_reader(node.output)
    if source and isinstance(rounding := source.op, Quantize | DynamicQuantize):
        is_static = isinstance(rounding, Quantize)
        if isinstance(op, Linear) or (is_static and reader and isinstance(reader.op, Quantize)):
            return None
        if op.groups == 1:
            if isinstance(rounding, Quantize) and op.window.size == (1, 1) and not any(op.window.padding):
                return _as_matrix_product(node, op, rounding, rewriter)
            conv = ConvToFloats(op.weight, op.bias, op.window, weight_scales=op.weight_scales)
            return rewriter.emit(conv, x, layers=node.layers)
    return rewriter.emit(replace(op, weight_scales=None), x, layers=node.layers)


def _as_matrix_product(node: Node, conv: Conv, rounding: Quantize, rewriter: Rewriter) -> Value:
    """The transposes cancel those of the integer convolutions around it, which also keep their channels last."""
    pixels = rewriter.emit(Transpose((0, 2, 3, 1)), *node.inputs)
    if conv.window.stride != (1, 1):
        steps = (1, *conv.window.stride, 1)
        kept = tuple(range(0, size, step) for size, step in zip(pixels.shape, steps, strict=True))
        pixels = rewriter.emit(Slice(kept), pixels)
    pixels = rewriter.emit(Quantize(rounding.scale, rounding.zero_point), pixels)
    y = rewriter.emit(Linear(conv.weight[:, :, 0, 0], conv.bias, conv.weight_scales), pixels)
    return rewriter.emit(Transpose((0, 3, 1, 2)), y, layers=node.layers)
