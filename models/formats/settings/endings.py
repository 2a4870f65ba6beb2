"""Inspects the ops after a graph's last trained layers (its "ending"): do they give probabilities, or a unit vector?"""

from math import inf, isclose

import numpy as np

from convserve.engine.cut import HostOutput
from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Activation, Arithmetic, Concat, Quantize, Reshape, Slice, Softmax, Transpose
from convserve.models.checkpoint import Scores
from convserve.models.formats.settings.trial_runs import ROUNDING, ending_of, outputs_of_ending


def final_function(graph: Graph, output: Value) -> Scores | None:
    """The softmax or sigmoid in which an output ends, if there is one."""
    match (node := last_computation(graph, output)) and node.op:
        case Softmax(log=False) | HostOutput(last_operator="Softmax"):
            return "softmax"
        case Activation("Sigmoid") | HostOutput(last_operator="Sigmoid"):
            return "sigmoid"
    return None


class OutputRange:
    """The values that an output takes when the ops after the last trained layers are fed tiny to huge inputs.

    Logits grow without bound, and probabilities don't, however the softmax or sigmoid is written and whatever averages
    or resizes its results. Sums are taken along `class_axis`, or else over the whole sample.
    """

    def __init__(self, graph: Graph, output: Value, class_axis: int | None = None) -> None:
        self._ending = ending_of(graph, output)
        self._lowest, self._highest = inf, -inf
        self._lowest_sum, self._highest_sum = inf, -inf
        self._shift, first = 0.0, None
        axis = class_axis - 1 if class_axis else None  # samples have no batch axis
        for sample in outputs_of_ending(self._ending):
            if (sample < -ROUNDING).any():
                self._lowest = -inf
                break
            if not np.isfinite(sample).all():  # a hand-written softmax overflows on large inputs
                continue
            first = sample if first is None else first
            sums = sample.sum(axis, np.float64)
            self._lowest, self._highest = min(self._lowest, sample.min()), max(self._highest, sample.max())
            self._lowest_sum = min(self._lowest_sum, sums.min())
            self._highest_sum = max(self._highest_sum, sums.max())
            self._shift = max(self._shift, np.abs(sample - first).max())

    @property
    def is_probability(self) -> bool:
        """Whether the values are probabilities. Cosines and scaled logits may stay in [0, 1] too, but don't span it."""
        if not -ROUNDING <= self._lowest <= self._highest <= 1 + ROUNDING:
            return False
        if _is_squashed(self._ending) or self.adds_up_to_one:
            return True
        reaches_both_ends = self._highest - self._lowest > 1 - ROUNDING
        return reaches_both_ends and not is_normalized(self._ending, self._ending.outputs["output"])

    @property
    def is_percentage(self) -> bool:
        return self._lowest >= -ROUNDING and isclose(self._highest, 100, rel_tol=ROUNDING)

    @property
    def adds_up_to_one(self) -> bool:
        return isclose(self.constant_sum or 0, 1, rel_tol=ROUNDING)

    @property
    def constant_sum(self) -> float | None:
        """The sum that the values always have, if they are never negative and vary widely. Otherwise None."""
        total = float(self._highest_sum)
        is_constant = isclose(self._lowest_sum, total, rel_tol=2 * ROUNDING)
        return total if is_constant and self._lowest >= -ROUNDING and self._shift > total / 10 else None


def _is_squashed(ending: Graph) -> bool:
    """Whether every path to the output passes through a softmax, a sigmoid, or an op that those are built from."""
    raw = set(ending.inputs)
    for node in ending.nodes:
        match node.op:
            case Softmax() | Activation("Sigmoid" | "Hardsigmoid" | "Tanh" | "Exp"):
                pass
            case _ if raw.intersection(node.inputs):
                raw.add(node.output)
    return ending.outputs["output"] not in raw


def is_normalized(graph: Graph, output: Value) -> bool:
    """Whether an output is a value divided by a square root, as an embedding is by its length."""
    node = last_computation(graph, output)
    if node and isinstance(node.op, HostOutput):
        return node.op.last_operator == "LpNormalization"
    if not (node and isinstance(node.op, Arithmetic) and node.op.operator == "Div" and len(node.inputs) == 2):
        return False
    length = node.inputs[1]
    while node := last_computation(graph, length):
        match node.op:
            case Activation("Sqrt") | Arithmetic("Pow"):
                return True
            case Activation("Clip") | Arithmetic("Add" | "Max" | "Mul") | Concat():
                length = node.inputs[0]  # skip the epsilon, or a broadcast
            case _:
                break
    return False


def last_computation(graph: Graph, value: Value) -> Node | None:
    node = graph.producers.get(value)
    while node and isinstance(node.op, Quantize | Reshape | Slice | Transpose):
        node = graph.producers.get(node.inputs[0])
    return node
