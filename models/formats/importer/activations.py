"""Recognises an activation function that an exporter spelled out as arithmetic.

Exporters order and bracket such arithmetic in many ways. So a run of elementwise ops is evaluated at a thousand
points and compared with the known functions, instead of being matched by its structure.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import RELU6, Activation, Arithmetic

Curve = NDArray[np.float64]

_LONGEST_SPELLING = 12
_TAIL = np.geomspace(1e-3, 1e38, 200)
_POINTS = np.concatenate([-_TAIL, np.linspace(-8, 8, 601), _TAIL])
_TOLERANCE = 2e-6  # constants in files are float32, and some were typed with seven digits

_erf = np.vectorize(math.erf, otypes=[float])
_FUNCTIONS: dict[str, Callable[[Curve, float, float], Curve]] = {
    "ReLU": lambda x, alpha, beta: np.maximum(x, 0),
    "Clip": lambda x, alpha, beta: np.clip(x, alpha, beta),
    "Hardsigmoid": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "Sigmoid": lambda x, alpha, beta: np.exp(-np.logaddexp(0, -x)),
    "Softplus": lambda x, alpha, beta: np.logaddexp(0, x),
    "Tanh": lambda x, alpha, beta: np.tanh(x),
    "Erf": lambda x, alpha, beta: _erf(x),
}
_OPERATORS: dict[str, Callable[..., Curve]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Max": np.maximum,
    "Min": np.minimum,
}


def _curves(x: Curve) -> dict[Activation, Curve]:
    return {
        RELU6: np.clip(x, 0, 6),
        Activation("Hardsigmoid", 1 / 6, 0.5): np.clip(x / 6 + 0.5, 0, 1),
        Activation("Hardsigmoid", 0.2, 0.5): np.clip(x / 5 + 0.5, 0, 1),
        Activation("Hardswish"): x * np.clip(x / 6 + 0.5, 0, 1),
        Activation("SiLU"): x * np.exp(-np.logaddexp(0, -x)),
        Activation("GELU"): x / 2 * (1 + _erf(x / math.sqrt(2))),
        Activation("GELUTanh"): x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
        Activation("Mish"): x * np.tanh(np.logaddexp(0, x)),
    }


_KNOWN = _curves(_POINTS)
_TABLE = np.stack(list(_KNOWN.values()))
_MARGIN = _TOLERANCE * np.maximum(np.abs(_TABLE), 1)


def spelled_activation(graph: Graph, last: Node) -> tuple[Activation, Value] | None:
    """The activation that the nodes ending at `last` compute, and its input. The longest match wins."""
    if not _is_scalar_function(last):
        return None
    for argument, nodes in reversed(list(_runs(graph, last))):
        with np.errstate(all="ignore"):
            matches = (np.abs(_evaluate(argument, nodes) - _TABLE) <= _MARGIN).all(axis=1)
        if len(nodes) > 1 and matches.any():
            return list(_KNOWN)[matches.argmax()], argument
    return None


def _runs(graph: Graph, last: Node) -> Iterator[tuple[Value, list[Node]]]:
    """Yields longer and longer runs of nodes, listed last first, that compute `last` from a single value."""
    nodes: list[Node] = []
    needed = {last.output}
    for node in graph.nodes[graph.nodes.index(last) :: -1]:
        if node.output not in needed:
            continue
        if not _is_scalar_function(node) or len(nodes) == _LONGEST_SPELLING:
            return
        nodes = [*nodes, node]
        needed = needed - {node.output} | set(node.inputs)
        if len(needed) == 1:
            yield next(iter(needed)), nodes


def _is_scalar_function(node: Node) -> bool:
    op = node.op
    if isinstance(op, Arithmetic):
        return op.operator in _OPERATORS and (op.constant is None or op.constant.size == 1)
    return isinstance(op, Activation) and op.function in _FUNCTIONS


def _evaluate(argument: Value, nodes: list[Node]) -> Curve:
    curves = {argument: _POINTS}
    for node in reversed(nodes):
        op, operands = node.op, [curves[value] for value in node.inputs]
        if isinstance(op, Activation):
            curves[node.output] = _FUNCTIONS[op.function](operands[0], op.alpha, op.beta)
        elif isinstance(op, Arithmetic):
            if op.constant is not None:
                operands.insert(0 if op.constant_first else 1, op.constant.ravel().astype(np.float64))
            curves[node.output] = _OPERATORS[op.operator](*operands)
    return curves[nodes[0].output]
