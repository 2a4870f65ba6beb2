"""Recognises attention in the matrix products, scales, masks and softmax that an exporter spelled it out as."""

import numpy as np

from convserve.engine.graph import Node, Value
from convserve.engine.ops import (
    MAX_KEY_WIDTH,
    Arithmetic,
    Array,
    Attention,
    MatMul,
    Reshape,
    Softmax,
    Transpose,
)
from convserve.engine.rewriter import Rewriter


def restore_attention(node: Node, rewriter: Rewriter) -> Value | None:
    """Matches softmax(scores) · values, or YOLO11's transposed form, valuesᵀ · softmax(scores)ᵀ."""
    if not isinstance(node.op, MatMul):
        return None
    swap = _swap(node.output)
    match rewriter.absorbable(node.inputs[1]):
        case Node(op, (weights,)) if op == swap and _is_softmax(rewriter.absorbable(weights)):
            flipped, values = True, node.inputs[0]
        case _:
            flipped, (weights, values) = False, node.inputs
    if not (softmax := rewriter.absorbable(weights)) or not _is_softmax(softmax):
        return None
    product, scale, bias, trained = _scores(softmax.inputs[0], rewriter)
    if not product or product.inputs[0].shape[-1] > MAX_KEY_WIDTH:
        return None

    if len(product.output.shape) == len(weights.shape) and product.output.shape != weights.shape:
        return None

    def operand(x: Value, role: str, swapped: bool) -> tuple[Value, float]:
        """`x` as [1, heads..., tokens, width] without any constant factor, and that factor."""
        name, order, factor = f"{node.name}/{role}", swap.order if swapped else tuple(sorted(swap.order)), 1.0
        if len(x.shape) != len(order):
            x = rewriter.emit(Reshape((*weights.shape[:-2], *x.shape[-2:])), x, layers=(f"{name}_heads",))
        while step := rewriter.producer(x):
            if isinstance(step.op, Transpose):
                order = tuple(step.op.order[axis] for axis in order)
            elif role != "values" and (own := _factor(step)) is not None:
                factor *= own
            else:
                break
            x = step.inputs[0]
        return x if order == tuple(sorted(order)) else rewriter.emit(
            Transpose(order), x, layers=(name,)
        ), factor

    queries, query_scale = operand(product.inputs[0], "queries", swapped=False)
    keys, key_scale = operand(product.inputs[1], "keys", swapped=True)
    values, _ = operand(values, "values", swapped=flipped)
    op = Attention(scale * query_scale * key_scale, bias, trained)
    y = rewriter.emit(
        op, queries, keys, values, layers=(f"{node.name}/attention",) if flipped else node.layers
    )
    return rewriter.emit(swap, y, layers=node.layers) if flipped else y


def _swap(x: Value) -> Transpose:
    *heads, rows, columns = range(len(x.shape))
    return Transpose((*heads, columns, rows))


def _is_softmax(node: Node | None) -> bool:
    return node is not None and node.op == Softmax(len(node.output.shape) - 1)


def _factor(node: Node) -> float | None:
    """The number that a node multiplies its input by, if that is all it does."""
    match node.op:
        case Arithmetic("Mul" | "Div" as operator, np.ndarray(size=1) as constant, False):
            number = float(constant.item())
            if number and np.isfinite(number):
                return number if operator == "Mul" else 1 / number
    return None


def _scores(x: Value, rewriter: Rewriter) -> tuple[Node | None, float, Array | None, bool]:
    """Matches `x` as scale · product + bias.

    Returns the product's node or None, the scale, the bias, and whether the bias is a trained parameter.
    """
    match node := rewriter.absorbable(x):
        case Node(MatMul()):
            return node, 1.0, None, False
        case Node(Reshape(), (before,)) if before.shape[-2:] == x.shape[-2:] and len(before.shape) > 2:
            product, scale, bias, trained = _scores(before, rewriter)
            if bias is not None:
                bias = np.broadcast_to(bias, (*before.shape[:-2], *bias.shape[-2:]))
                bias = bias.reshape(*x.shape[:-2], *bias.shape[-2:])
            return product, scale, bias, trained
        case Node(Arithmetic("Add", np.ndarray() as term), (before,)) if before.shape == x.shape:
            product, scale, bias, trained = _scores(before, rewriter)
            if not term.any():  # the mask of an image without padding
                return product, scale, bias, trained
            # A mask has at most two distinct values. A bias with more is a trained one.
            return product, scale, term if bias is None else bias + term, trained or np.unique(term).size > 2
        case Node(_, (before,)) if (factor := _factor(node)) is not None:
            product, scale, bias, trained = _scores(before, rewriter)
            return product, scale * factor, None if bias is None else bias * np.float32(factor), trained
    return None, 1.0, None, False
