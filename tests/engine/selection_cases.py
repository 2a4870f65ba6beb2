"""One suite of selections for both backends. Scores are coarse, so that ties abound, and one sample overflowed."""

import numpy as np
import pytest

from convserve.engine.selections import MAX_COUNT, ArgMax, BestPerStep, Candidates, Levels, Mask, TopK
from tests.engine.cuda.networks import Network
from tests.engine.cuda.reference import evaluate

CASES = [
    (TopK(1), [(1,)]),
    (TopK(10), [(10,)]),
    (TopK(5, "sigmoid"), [(1000,)]),
    (TopK(33, "none"), [(2500,)]),
    (Candidates(21), [(4, 21), (1, 21)]),
    (Candidates(100), [(4, 1100), (11, 1100)]),
    (Candidates(64), [(4, 300), (40, 300), (1, 300)]),
    (Candidates(30, every_class=True), [(4, 200), (9, 200)]),
    (Candidates(MAX_COUNT), [(4, 2100), (2, 2100)]),
    (BestPerStep(), [(1, 2)]),
    (BestPerStep(), [(41, 97)]),
    (BestPerStep(), [(6, 2101)]),
    (ArgMax(), [(2, 1, 1)]),
    (ArgMax(), [(21, 19, 17)]),
    (Levels(), [(1, 19, 17)]),
    (Levels("sigmoid"), [(1, 16, 16)]),
]
every_case = pytest.mark.parametrize(
    ("op", "shapes"), CASES, ids=[f"{op}{shapes[-1]}" for op, shapes in CASES]
)


def case(op, shapes):
    """A graph, its inputs and its output."""
    net = Network()
    graph = net.graph(net(op, *(net.input(*shape) for shape in shapes)))
    inputs = {x.name: np.round(16 * net.normal(3, *x.shape[1:])) / 16 for x in graph.inputs}
    scores = inputs[graph.inputs[-1].name]
    scores[1].flat[-1] = np.nan if len(shapes) > 1 or scores.size % 2 else -np.inf
    return graph, inputs, evaluate(graph, inputs)["output0"]


def assert_selected(op, actual, expected):
    assert np.isfinite(expected[[0, 2]]).all()
    assert (actual.dtype == np.uint8) == isinstance(op, Mask)
    np.testing.assert_allclose(actual, expected, rtol=2e-6)
