"""Every op in plain float64 numpy, written from its definition."""

import math
from itertools import product

import numpy as np

from convserve.engine import ops, selections
from convserve.engine.gradients.ops import ActivationGradient, FilterGradient, LayerNormGradient

_erf = np.vectorize(math.erf)

FUNCTIONS = {
    "ReLU": lambda x, a, b: np.maximum(x, 0),
    "Clip": lambda x, a, b: np.clip(x, a, b),
    "LeakyReLU": lambda x, a, b: np.where(x < 0, a * x, x),
    "ELU": lambda x, a, b: np.where(x < 0, a * np.expm1(x), x),
    "Sigmoid": lambda x, a, b: 1 / (1 + np.exp(-x)),
    "Hardsigmoid": lambda x, a, b: np.clip(a * x + b, 0, 1),
    "Hardswish": lambda x, a, b: x * np.clip(x + 3, 0, 6) / 6,
    "SiLU": lambda x, a, b: x / (1 + np.exp(-x)),
    "GELU": lambda x, a, b: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "GELUTanh": lambda x, a, b: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "Tanh": lambda x, a, b: np.tanh(x),
    "Softplus": lambda x, a, b: np.logaddexp(x, 0),
    "Mish": lambda x, a, b: x * np.tanh(np.logaddexp(x, 0)),
    "Sin": lambda x, a, b: np.sin(x),
    "Cos": lambda x, a, b: np.cos(x),
    "Erf": lambda x, a, b: _erf(x),
    "Exp": lambda x, a, b: np.exp(x),
    "Log": lambda x, a, b: np.log(x),
    "Sqrt": lambda x, a, b: np.sqrt(x),
    "Abs": lambda x, a, b: np.abs(x),
}

OPERATORS = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Max": np.maximum,
    "Min": np.minimum,
    "Pow": np.power,
    "PReLU": lambda x, slope: np.where(x < 0, slope * x, x),
}


def evaluate(graph, inputs):
    values = {value: np.asarray(inputs[value.name], np.float64) for value in graph.inputs}
    for node in graph.nodes:
        values[node.output] = _apply(node.op, node.output.shape, *(values[value] for value in node.inputs))
    return {name: values[value] for name, value in graph.results.items()}


def _apply(op, shape, x, *others):
    def along(axis, vector):
        return 0 if vector is None else vector.reshape(-1, *[1] * (len(shape) - axis - 1))

    match op:
        case ops.Conv():
            taps = _taps(x, op.window, shape, 0).reshape(op.window.taps, len(x), op.groups, -1, *shape[2:])
            weight = op.weight.reshape(op.groups, -1, op.weight.shape[1], op.window.taps).astype(np.float64)
            y = np.einsum("tngcyx,goct->ngoyx", taps, weight, optimize=True)
            return y.reshape(-1, *shape[1:]) + along(1, op.bias)
        case ops.ConvTranspose():
            return _scatter(op, x, shape) + along(1, op.bias)
        case ActivationGradient(layer):
            return x * _slope(layer, others[0])
        case LayerNormGradient(layer):
            return _layer_norm_gradient(layer, x, others[0])
        case FilterGradient(layer):
            seen = _taps(others[0].repeat(x.shape[1] // layer.groups, 1), layer.window, x.shape, 0)
            return np.einsum("tncyx,ncyx->nct", seen, x).reshape(-1, *shape[1:])
        case ops.Linear():
            return x @ op.weight.T + along(len(shape) - 1, op.bias)
        case ops.Constant(array):
            return np.repeat(array.astype(np.float64), len(x), 0)
        case ops.MatMul():
            return x @ others[0]
        case ops.Attention(scale, bias):
            scores = scale * x @ others[0].swapaxes(-1, -2) + (0 if bias is None else bias)
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            return weights / weights.sum(-1, keepdims=True) @ others[1]
        case selections.TopK() | selections.Candidates():
            rank = _top_k if isinstance(op, selections.TopK) else _candidates
            sound = [np.isfinite(x).reshape(len(x), -1).all(1) for x in others or [x]]
            samples = zip(np.all(sound, 0), zip(x, *others, strict=True), strict=True)
            return np.array(
                [rank(op, *inputs) if ok else np.full(shape[1:], np.nan) for ok, inputs in samples]
            )
        case selections.BestPerStep():
            best = np.where(np.isfinite(x).all(2), x.max(2), np.nan)
            return np.concatenate([best, np.where(np.isnan(x), -np.inf, x).argmax(2)], 1)
        case selections.ArgMax():
            return np.where(np.isfinite(x).all(1), x.argmax(1), selections.INVALID_PIXEL).reshape(len(x), -1)
        case selections.Levels(scores):
            p = FUNCTIONS["Sigmoid"](x, 0, 0) if scores == "sigmoid" else x
            exceeded = (p[..., None] > np.arange(selections.LEVELS) / selections.LEVELS).sum(-1)
            return np.where(np.isfinite(x), exceeded, selections.INVALID_PIXEL).reshape(len(x), -1)
        case ops.Moments():
            others = 0, *range(2, x.ndim)
            return np.stack([np.stack([x.mean(others), x.var(others)], 1)] * len(x))
        case ops.BatchNorm(use_global_stats=False):
            mean, variance = _apply(ops.Moments(), shape, x)[0].T
            return _apply(ops.BatchNorm(op.scale, op.bias, mean, variance, op.epsilon), shape, x)
        case ops.BatchNorm():
            normal = (x - along(1, op.mean)) / np.sqrt(along(1, op.variance) + op.epsilon)
            return normal * along(1, op.scale) + along(1, op.bias)
        case ops.LayerNorm(axis=axis):
            normal = (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + op.epsilon)
            return normal * along(axis, op.scale) + along(axis, op.bias)
        case ops.Quantize(scale, zero_point):
            return (np.clip(np.rint(x / scale) + zero_point, 0, 255) - zero_point) * scale
        case ops.Activation(function, alpha, beta):
            return FUNCTIONS[function](x, alpha, beta)
        case ops.Arithmetic(operator, constant, constant_first):
            operands = (
                (x, *others) if constant is None else (constant, x) if constant_first else (x, constant)
            )
            return OPERATORS[operator](*operands)
        case ops.Pool("Max", window):
            return _taps(x, window, shape, -np.inf).max(0)
        case ops.Pool("Avg", window):
            counted = _taps(np.ones_like(x), window, shape, op.count_padding, overhang=0)
            return _taps(x, window, shape, 0).sum(0) / counted.sum(0)
        case ops.Reduce(kind, axes):
            return (np.max if kind == "Max" else np.mean)(x, axes, keepdims=True)
        case ops.Softmax(axis, log):
            logs = x - np.logaddexp.reduce(x, axis, keepdims=True)
            return logs if log else np.exp(logs)
        case ops.Resize():
            return _resize(op, _resize(op, x, 0), 1)
        case ops.Reshape():
            return x.reshape(-1, *shape[1:])
        case ops.Transpose(order):
            return x.transpose(order)
        case ops.Concat(axis):
            return np.concatenate([x, *others], axis)
        case ops.Slice(ranges):
            return x[np.ix_(range(len(x)), *ranges[1:])]
        case ops.Pad(widths, mode, value):
            return np.pad(x, widths, mode, **({"constant_values": value} if mode == "constant" else {}))
    raise NotImplementedError(op)


def _slope(layer, x, step=1e-7):
    """The flatter of the two one-sided differences."""
    x = x.clip(-1e3, 1e3)  # the step would vanish beside infinity
    low, at, high = (FUNCTIONS[layer.function](x + d, layer.alpha, layer.beta) for d in (-step, 0, step))
    return np.where(np.abs(at - low) < np.abs(high - at), at - low, high - at) / step


def _layer_norm_gradient(layer, dy, x):
    """Through each pixel's whole Jacobian."""
    x, dy, count = np.moveaxis(x, 1, -1), np.moveaxis(dy, 1, -1), x.shape[1]
    centred, variance = x - x.mean(-1, keepdims=True), x.var(-1)[..., None, None] + layer.epsilon
    outer = centred[..., None] * centred[..., None, :]
    jacobian = (np.eye(count) - (1 + outer / variance) / count) / np.sqrt(variance)
    return np.moveaxis(np.einsum("...o,...oi->...i", dy * layer.scale, jacobian), -1, 1)


def _top_k(op, logits):
    scores = {
        "softmax": np.exp(logits - np.logaddexp.reduce(logits)),
        "sigmoid": FUNCTIONS["Sigmoid"](logits, 0, 0),
        "none": logits,
    }[op.scores]
    return [(scores[i], i) for i in sorted(range(len(logits)), key=lambda i: -logits[i])[: op.count]]


def _candidates(op, boxes, scores, objectness=None):
    rows = [
        (*boxes[:, anchor], column[c] * (1 if objectness is None else objectness[0, anchor]), c, anchor)
        for anchor, column in enumerate(scores.T)
        for c in (range(len(column)) if op.every_class else [column.argmax()])
    ]
    return sorted(rows, key=lambda row: -row[4])[: op.count]


def _taps(x, window, shape, fill, overhang=None):
    """[tap, image, channel, y, x]: what each tap sees at each position."""
    top, left, bottom, right = window.padding
    x = np.pad(x, [(0, 0), (0, 0), (top, bottom), (left, right)], constant_values=fill)
    extra = [(0, 0), (0, 0), (0, window.stride[0]), (0, window.stride[1])]
    x = np.pad(x, extra, constant_values=fill if overhang is None else overhang)
    return np.stack([x[_under(window, tap, shape[2:])] for tap in product(*map(range, window.size))])


def _under(window, tap, counts):
    starts = np.multiply(tap, window.dilation)
    return ..., *(
        slice(a, a + (n - 1) * s + 1, s) for a, n, s in zip(starts, counts, window.stride, strict=True)
    )


def _scatter(op, x, shape):
    top, left, bottom, right = op.window.padding
    y = np.zeros((len(x), shape[1], top + shape[2] + bottom, left + shape[3] + right))
    grouped = x.reshape(len(x), op.groups, -1, *x.shape[2:])
    for tap in product(*map(range, op.window.size)):
        weight = op.weight[(..., *tap)].reshape(op.groups, -1, op.weight.shape[1])
        spread = np.einsum("ngcyx,gco->ngoyx", grouped, weight)
        y[_under(op.window, tap, x.shape[2:])] += spread.reshape(len(x), -1, *x.shape[2:])
    return y[..., top : top + shape[2], left : left + shape[3]]


def _resize(op, x, axis):
    size, resized = x.shape[2 + axis], op.size[axis]
    scale = op.scales[axis] if op.scales else resized / size
    lines = []
    for i in range(resized):
        at = {
            "half_pixel": (i + 0.5) / scale - 0.5,
            "pytorch_half_pixel": (i + 0.5) / scale - 0.5 if resized > 1 else 0,
            "align_corners": i * (size - 1) / max(resized - 1, 1),
            "asymmetric": i / scale,
        }[op.coordinates]
        low, share = divmod(at, 1)
        if op.mode == "nearest":
            share = {
                "floor": False,
                "ceil": share > 0,
                "round_prefer_floor": share > 0.5,
                "round_prefer_ceil": share >= 0.5,
            }[op.rounding]
        a, b = (x.take(int(low) + step, 2 + axis, mode="clip") for step in (0, 1))
        lines.append(a * (1 - share) + b * share)
    return np.stack(lines, 2 + axis)
