"""Every gradient rule, on the CPU backend, against finite differences of the float64 reference."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from convserve.engine import ops
from convserve.engine.cpu.backend import CpuBackend
from convserve.engine.errors import InputError
from convserve.engine.gradients.backward import differentiate, find_target
from convserve.engine.gradients.scaling import run_scaled
from tests.engine.cuda.networks import Network, window
from tests.engine.cuda.reference import evaluate
from tests.engine.gradient_cases import CASES, forward_and_backward

STEP = 1e-6
QUICK = "Hardswish", "layer norm", "max pool", "squeeze-excite"


def on_cpu(graph, inputs):
    with closing(CpuBackend(graph, None, 2)) as cpu:
        return cpu.run(inputs)


def nudged(array):
    """The array with each element raised in turn, and with each lowered."""
    steps = STEP * np.eye(array.size).reshape(-1, *array.shape)
    return array + steps, array - steps


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.matrix) for name in CASES]
)
def test_each_rule_matches_finite_differences(name):
    graph, backward = forward_and_backward(name)
    random = np.random.default_rng(2)
    inputs = {x.name: random.normal(size=x.shape).astype(np.float32) for x in backward.inputs}
    actual = on_cpu(backward, inputs)

    def loss(graph, **changed):
        products = evaluate(graph, inputs | changed)["output0"] * inputs["output0:seed"]
        return products.reshape(len(products), -1).sum(1)

    def with_filter(weight):
        (node,) = graph.nodes
        return replace(graph, nodes=(replace(node, op=replace(node.op, weight=weight)),))

    for target, gradient in actual.items():
        if target == "filter":
            sides = ([loss(with_filter(w))[0] for w in side] for side in nudged(graph.nodes[0].op.weight))
        else:
            others = {key: x.repeat(gradient.size, 0) for key, x in inputs.items() if "seed" not in key}
            sides = (loss(graph, **others | {target: side}) for side in nudged(inputs[target][0]))
        expected = np.subtract(*sides) / (2 * STEP)
        np.testing.assert_allclose(gradient.ravel(), expected, 1e-4, 1e-5, equal_nan=False, err_msg=target)


def test_of_equal_maxima_a_pool_chooses_the_first_and_a_reduction_shares():
    def gradient(op):
        net = Network()
        graph = net.graph(net(op, x := net.input(1, 2, 2)))
        inputs = {x.name: np.array([[[[1, 3], [3, 3]]]]), "output0:seed": np.full((1, 1, 1, 1), 6)}
        return on_cpu(differentiate(graph, {"x": x}), inputs)["x"].ravel().tolist()

    assert gradient(ops.Pool("Max", window(2))) == [0, 6, 0, 0]
    assert gradient(ops.Reduce("Max", (2, 3))) == [0, 2, 2, 2]


def test_an_op_without_a_rule_is_refused_by_name_unless_it_comes_before_the_target():
    net = Network()
    resized = net(ops.Resize((4, 4), "linear"), x := net.input(2, 2, 2))
    graph = net.graph(net.conv(resized, 3))
    with pytest.raises(InputError, match=r"cannot pass through the layer Resize1 \(Resize\)"):
        differentiate(graph, {"x": x})
    assert differentiate(graph, {"resized": resized}).outputs["resized"].shape == resized.shape


def test_a_target_must_exist_have_a_gradient_and_affect_an_output():
    net = Network()
    graph = net.graph(net.conv(net.input(2, 2, 2), 3), unused := net.input(1))
    with pytest.raises(InputError, match=r"no layer 'Conv2D' \(did you mean Conv2D1\?\)"):
        find_target(graph, "Conv2D")
    with pytest.raises(InputError, match="only depthwise filters"):
        find_target(graph, "Conv2D1.weight")
    with pytest.raises(InputError, match="x does not affect y"):
        differentiate(graph.ending_at({"y": graph.outputs["output0"]}), {"x": unused})


def test_each_sample_gets_a_scale_at_which_fp16_holds_its_gradient():
    def in_fp16(inputs):
        with np.errstate(over="ignore"):
            dx = (inputs["seed"].astype(np.float16) * inputs["gain"]).astype(np.float16)
        return {"dx": dx.astype(np.float32), "y": inputs["gain"]}

    seed, gain = np.array([[1e-20, 1e20, 1, 1, 0, 1], [1, 1, 1e-7, 1e6, 1, 1e12]], np.float32)[..., None]
    outputs = run_scaled(in_fp16, {"seed": seed, "gain": gain}, ["seed"], ["dx"])
    np.testing.assert_allclose(outputs["dx"][:5], (seed * gain)[:5], 1e-3)
    assert not np.isfinite(outputs["dx"][5])
    assert np.array_equal(outputs["y"], gain)
