"""What the last layers of a graph reveal about an output: that it is a probability, or a vector of unit length."""

from collections.abc import Iterable
from math import isclose

import numpy as np

from convserve.engine.graph import Graph, Node, Value
from convserve.engine.ops import Activation, Arithmetic, Array, Concat, Reshape, Slice, Softmax, Transpose
from convserve.models.checkpoint import Scores
from convserve.models.formats.settings.trial_runs import ROUNDING, outputs_of_ending


def final_function(graph: Graph, output: Value) -> Scores | None:
    """The softmax or sigmoid in which an output ends, if there is one."""
    match (node := _last_computation(graph, output)) and node.op:
        case Softmax(log=False):
            return "softmax"
        case Activation("Sigmoid"):
            return "sigmoid"
    return None


class OutputRange:
    """The values that an output takes when the network's end is driven hard. Logits then leave any bounds.

    So it doesn't matter how a softmax or sigmoid is spelled, or what averages, groups or resizes its results.
    """

    def __init__(self, graph: Graph, output: Value) -> None:
        # The first run starts after the last layer with weights. The second has it, as it may only regroup classes.
        runs = (_never_negative(outputs_of_ending(graph, output, layers)) for layers in (0, 1))
        self._runs = [np.stack(samples) for samples in runs if len(samples) > 1]

    @property
    def is_probability(self) -> bool:
        """Logits whose weights are tiny may stay in [0, 1] too, but they neither cross it nor add up to 1."""
        crosses = (run.max() <= 1 + ROUNDING and np.ptp(run, axis=0).max() > 0.5 for run in self._runs)
        return any(crosses) or self.adds_up_to_one()

    def adds_up_to_one(self, axis: int | None = None) -> bool:
        return isclose(self.constant_sum(axis) or 0, 1, rel_tol=ROUNDING)

    def constant_sum(self, axis: int | None = None) -> float | None:
        """What the values always add up to along an axis or over a sample, if they shift widely within that sum."""
        for run in self._runs:
            sums = run.sum(axis or tuple(range(1, run.ndim)))
            total = float(sums.mean())
            if np.ptp(run, axis=0).max() > total / 10 and np.allclose(sums, total, ROUNDING, 0):
                return total
        return None


def _never_negative(samples: Iterable[Array]) -> list[Array]:
    """The samples, or none as soon as one is negative. A softmax that is spelled out overflows on some: those go."""
    finite = []
    for sample in samples:
        if (sample < -ROUNDING).any():
            return []
        if np.isfinite(sample).all():
            finite.append(sample)
    return finite


def is_normalized(graph: Graph, output: Value) -> bool:
    """Whether an output is a value divided by a square root, as an embedding is by its length."""
    node = _last_computation(graph, output)
    if not (node and isinstance(node.op, Arithmetic) and node.op.operator == "Div" and len(node.inputs) == 2):
        return False
    length = node.inputs[1]
    while node := _last_computation(graph, length):
        match node.op:
            case Activation("Sqrt") | Arithmetic("Pow"):
                return True
            case Activation("Clip") | Arithmetic("Add" | "Max" | "Mul") | Concat():
                length = node.inputs[0]  # past whatever keeps it from zero, or broadcasts it
            case _:
                break
    return False


def _last_computation(graph: Graph, value: Value) -> Node | None:
    node = graph.producers.get(value)
    while node and isinstance(node.op, Reshape | Slice | Transpose):
        node = graph.producers.get(node.inputs[0])
    return node
