"""Quantised graphs on a GPU: what is stored as bytes, what falls back to float, and whole networks against the CPU."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from convserve.engine import ops
from convserve.engine.cpu.backend import CpuBackend
from convserve.engine.cuda.launch import Spec
from convserve.engine.cuda.ops import Cast, View
from convserve.engine.cuda.passes import fuse
from convserve.engine.cuda.planning.problems import find_problems
from convserve.engine.cuda.planning.report import report
from convserve.engine.cuda.tuning import profiler as profiler_module
from convserve.engine.devices import Options, open_backend
from tests.engine.cuda.harness import Planted, Runner, assert_close, open_gpu, random_inputs
from tests.engine.cuda.networks import Network, planned, window
from tests.engine.cuda.quantized_networks import PLACEMENTS, QuantizedNetwork, resnet50
from tests.engine.cuda.reference import evaluate

placements = pytest.mark.parametrize("placement", PLACEMENTS)


def run(gpu, graph, inputs, precision="fp16"):
    """The results of the likeliest launch for each node."""
    with open_gpu(gpu) as card:
        runner = Runner(card, graph, Spec(card.target, len(next(iter(inputs.values())))), inputs, precision)
        return runner.run(runner.problems[0], runner.problems[0].established[0])


def assert_exact(gpu, graph, precision="fp16"):
    inputs = random_inputs(graph, 2)
    expected = evaluate(graph, inputs)
    for name, actual in run(gpu, graph, inputs, precision).items():
        assert expected[name].std() > 0
        assert_close(actual, expected[name], name, tolerance=0)


def convolution_types(graph, precision="fp16"):
    return [node.compute_type for node in fuse(graph, precision).nodes if node.macs]


def count(graph, kind):
    return sum(isinstance(node.op, kind) for node in fuse(graph).nodes)


@placements
@pytest.mark.parametrize("sm", [75, 86, 90])
def test_resnet50_moves_at_most_21_mb_of_activations_an_image(placement, sm):
    plan = report(planned(fuse(resnet50(placement)), 64, sm)[0])
    assert plan.activation_bytes_per_image <= 21e6
    assert {launch.compute_type for launch in plan.launches[1:-2]} == {"int8"}
    assert {launch.kernel for launch in plan.launches} == {"stem", "resnet_unit", "bottleneck", "global_pool"}


def test_layers_that_differ_only_in_their_scales_share_their_timings_but_not_with_fp16():
    def signature(scale, zero_point=0, net=None):
        net = net or QuantizedNetwork()
        x = net(ops.Quantize(scale, zero_point), Network.input(net, 32, 8, 8))
        graph = net.graph(net(ops.Quantize(3 * scale, 0), net.conv(x, 32, 3)))
        return planned(fuse(graph), 1, normalization=None)[1][-1].signature

    assert signature(0.01) == signature(0.02)
    assert len({signature(0.01), signature(0.01, zero_point=5), signature(0.01, net=Network())}) == 3


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_rounding_alone_takes_ties_to_even_and_saturates(gpu, precision):
    net = QuantizedNetwork()
    x = Network.input(net, 16, 8, 8)
    graph = net.graph(net.rounded(x, 101, 0.5), net.through_bytes(net.rounded(x, 7, 0.5)))
    values = np.r_[np.arange(-510, 510) / 4, -6e4, 6e4, -np.inf, np.inf]
    inputs = {"input0": values.reshape(1, 16, 8, 8).astype(np.float32)}
    expected = evaluate(graph, inputs)
    for name, actual in run(gpu, graph, inputs, precision).items():
        np.testing.assert_array_equal(actual, expected[name])


@placements
def test_a_depthwise_layer_and_its_neighbours_stay_in_fp16_with_their_roundings(gpu, placement):
    net = QuantizedNetwork(placement)
    x = net.input(24, 6, 7)
    y = net.unit(net.depthwise(net.unit(x, 48, act=ops.RELU6)), 24, act=None)
    graph = net.graph(net.read(net.written(net.add(y, net.read(x)))))
    assert convolution_types(graph) == ["fp16"] * 3
    assert "inverted_residual" in {x.kernel.name for x in planned(fuse(graph), 64, 86, None)[0].launches}
    assert_exact(gpu, graph)


def test_in_fp32_no_layer_is_int8_and_every_rounding_stays(gpu):
    net = QuantizedNetwork()
    graph = net.graph(net.bottleneck_tail(net.input(16, 5, 5), net.input(24, 5, 5), 40))
    assert set(convolution_types(graph, "fp32")) == {"fp32"}
    assert_exact(gpu, graph, "fp32")


def test_a_value_that_is_also_needed_as_a_float_is_copied_to_bytes_once(gpu):
    net = QuantizedNetwork()
    x = net.unit(net.input(16, 5, 5), 24)
    graph = net.graph(x, net.unit(x, 16), net.unit(x, 16, 3), net.depthwise(x))
    assert (count(graph, Cast), convolution_types(graph)) == (1, ["int8", "int8", "int8", "fp16"])
    assert_exact(gpu, graph)


@pytest.mark.parametrize(("first", "views"), [(32, 3), (24, 0), (20, 0)])
def test_bytes_are_joined_and_cut_in_place_at_multiples_of_16_channels(gpu, first, views):
    net = QuantizedNetwork("tensorrt")
    x = net.input(16, 5, 6)
    joined = net.rounded(net(ops.Concat(1), net.unit(x, first), net.unit(x, 24)))
    parts = net.channels(joined, first, first + 24), net.channels(joined, first - 16, first)
    graph = net.graph(*(net.read(net.unit(y, 16, 3)) for y in (joined, *parts)))
    assert (count(graph, View), count(graph, Cast)) == (views, 0)
    assert set(convolution_types(graph)) == {"int8"}
    assert_exact(gpu, graph)


def test_a_concatenation_rounds_parts_that_have_other_scales_again(gpu):
    net = QuantizedNetwork()
    a, b = net.unit(x := net.input(16, 5, 6), 16), net.unit(x, 32, act=None)
    joined = net.rounded(net(ops.Concat(1), a, b, x), 76, 2.0**-4)
    assert_exact(gpu, net.graph(net.unit(joined, 16), net.unit(a, 16)))


@pytest.mark.parametrize(
    "op",
    [
        ops.Pool("Avg", window(2, 2, 0)),
        ops.Pool("Max", window(3, 2)),
        ops.GLOBAL_AVERAGE,
        ops.Resize((8, 8), "nearest"),
        ops.Transpose((0, 1, 3, 2)),
        ops.Pad(((0, 0), (0, 0), (1, 2), (0, 1)), "constant", 0.0),
        ops.Pad(((0, 0), (0, 0), (1, 2), (0, 1)), "constant", 0.7),
    ],
    ids=lambda op: op.type,
)
def test_pools_and_moves_between_integer_layers_read_and_write_bytes(gpu, op):
    net = QuantizedNetwork()
    graph = net.graph(net.unit(net.rounded(net(op, net.unit(net.input(16, 4, 4), 24, act=None)), 101), 16))
    assert {node.output.dtype for node in fuse(graph).nodes[:-1]} == {"uint8"}
    assert len(fuse(graph).nodes) == 4
    assert_exact(gpu, graph)


def test_a_batch_norm_after_an_integer_layer_folds_into_its_scales_whatever_their_sign(gpu):
    net = QuantizedNetwork()
    scale = np.resize(np.float32([2, -1, 0, 0.5]), 16)
    norm = ops.BatchNorm(scale, np.full(16, 0.25, np.float32), 0 * scale, np.full(16, 0.5, np.float32), 0.5)
    graph = net.graph(net.rounded(net(norm, net.conv(net.input(16, 5, 5), 16, 3))))
    assert convolution_types(graph) == ["int8"]
    assert_exact(gpu, graph)


def test_a_linear_layer_over_tokens_multiplies_integers(gpu):
    net = QuantizedNetwork()
    scales = np.full(24, 2.0**-9, np.float32)
    weight = net.random.integers(-128, 128, (24, 40)).astype(np.float32) * scales[:, None]
    graph = net.graph(net.rounded(net(ops.Linear(weight, None, scales), net.input(5, 40))))
    assert convolution_types(graph) == ["int8"]
    assert_exact(gpu, graph)


def small_resnet(placement):
    return QuantizedNetwork(placement).resnet(24, [(16, 2), (32, 1)], 10)


@pytest.mark.usefixtures("cache")
@pytest.mark.parametrize("placement", [PLACEMENTS[0], pytest.param(PLACEMENTS[1], marks=pytest.mark.matrix)])
def test_a_quantised_resnet_passes_the_check_and_gives_the_cpus_answers(device, placement):
    graph = small_resnet(placement)
    inputs = random_inputs(graph, 4)
    with closing(open_backend(graph, None, Options(f"cuda:{device}", 4, False, batch_sizes=(4,)))) as gpu:
        actual = gpu.run(inputs)["output0"]
        assert {launch.compute_type for launch in gpu.plan(4).launches} == {"fp16", "int8"}
    with closing(CpuBackend(graph, None, 4)) as cpu:
        assert_close(actual, cpu.run(inputs)["output0"])


@pytest.mark.matrix
def test_the_tuner_accepts_every_right_candidate_and_finds_a_wrong_zero_point(gpu):
    """The scales are no powers of two here, so candidates that sum floats in another order may round differently."""
    net = QuantizedNetwork()
    x = net.rounded(net.conv(Network.input(net, 64, 4, 4), 16, 3), 90, 0.0213)
    y = net.rounded(net.conv(x, 16, 3), 0, 0.0117)
    graph = fuse(net.graph(net.through_bytes(net.ending(net.unit(y, 32, act=None), x))))
    with open_gpu(gpu) as card, card.active():
        problems = find_problems(graph, Spec(card.target, 2))
        profiler = profiler_module.LaunchProfiler(card, problems)
        verdicts = [profiler.measure(problem, launch) for problem in problems for launch in problem.estimates]
        assert {type(verdict) for verdict in verdicts} == {float}
        problem = next(p for p in problems if p.span[0].compute_type == "int8")
        launch = problem.established[0]
        padded_with_zeros = Planted.into(launch.kernel, "*to = padding;", "*to = {};")
        assert profiler.measure(problem, replace(launch, kernel=padded_with_zeros)) == "wrong"


@pytest.mark.usefixtures("cache")
def test_an_overflow_between_integer_layers_spoils_only_its_sample_and_auto_repairs_it(gpu):
    net = QuantizedNetwork()
    x = net.unit(net.input(16, 4, 4, zero_point=0), 16)
    spread = net.normal(16, 16, 1, 1)
    large = net(ops.Conv(2**14 * spread, None, window(1)), x)
    small = net(ops.Conv(2**-14 * spread, None, window(1)), net(ops.RELU, large))
    graph = net.graph(net.conv(net.rounded(small, scale=0.5), 16))
    inputs = {"input0": random_inputs(graph, 3)["input0"] * np.float32([0, 20, 0]).reshape(3, 1, 1, 1)}

    def answers(precision):
        options = Options("cuda", 3, False, check=False, batch_sizes=(3,), precision=precision)
        with closing(open_backend(graph, None, options)) as backend:
            return backend.run(inputs)["output0"]

    assert np.isnan(answers("fp16")).all((1, 2, 3)).tolist() == [False, True, False]
    assert_close(answers("auto")[1], evaluate(graph, inputs)["output0"][1])


@pytest.mark.usefixtures("cache")
@pytest.mark.parametrize("rounds_input", [False, True])
def test_in_fp16_an_input_that_overflows_gives_nan_unless_the_model_rounds_it_first(gpu, rounds_input):
    net = QuantizedNetwork()
    x = net.input(8, 4, 4) if rounds_input else Network.input(net, 8, 4, 4)
    graph = net.graph(net.unit(net.unit(x, 16), 16))
    inputs = random_inputs(graph, 4)
    inputs["input0"][:, 0, 0, 0] = 6e4, 7e4, -np.inf, np.nan
    options = Options("cuda", 4, False, check=False, batch_sizes=(4,), precision="fp16")
    with closing(open_backend(graph, None, options)) as backend:
        actual = backend.run(inputs)["output0"]
    right = 3 if rounds_input else 1
    assert_close(actual[:right], evaluate(graph, {"input0": inputs["input0"][:right]})["output0"])
    assert np.isnan(actual[right:]).all()
