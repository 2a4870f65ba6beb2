"""Every kernel of a forward pass in fp32, against float64, to a bound that one rounding to fp16 would break."""

from contextlib import closing

import numpy as np
import pytest

from convserve.engine import ops
from convserve.engine.cuda.checking.check import SAMPLES, Probes
from convserve.engine.cuda.launch import Spec
from convserve.engine.cuda.passes import fuse
from convserve.engine.cuda.planning.problems import find_problems
from convserve.engine.devices import Options, open_backend
from convserve.engine.errors import ModelError
from tests.engine.cuda import test_products as products
from tests.engine.cuda.harness import FP32_TOLERANCE, assert_close, check_candidates, open_gpu, random_inputs
from tests.engine.cuda.networks import IMAGENET, Network, small_classifier, u_net, window
from tests.engine.cuda.reference import evaluate
from tests.engine.cuda.test_views import BLOCKS, between_views

slow = pytest.mark.matrix


def check(device, graph, kernel="resnet_unit_fp32", **options):
    return check_candidates(device, graph, kernel, precision="fp32", **options)


def opened(graph, precision="fp32"):
    return closing(
        open_backend(graph, None, Options("cuda", 3, False, buckets="on demand", precision=precision))
    )


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (3, 7), (8, 32), (24, 33), (129, 72)])
def test_channels_below_at_and_above_a_tile(device, inputs, outputs):
    net = Network()
    launches = check(device, net.graph(net.unit(net.input(inputs, 9, 10), outputs, 3)), batch_size=3)
    assert {dict(launch.kernel.config)["ROWS"] for launch in launches} == {1, 4, 8}


@pytest.mark.parametrize("seed", range(8))
def test_any_size_stride_padding_and_dilation(device, seed):
    net = Network(seed)

    def draw(low, high, count=2):
        return tuple(net.random.integers(low, high + 1, count).tolist())

    x = net.input(*draw(5, 30, 1), *draw(13, 20))
    geometry = {"stride": draw(1, 3), "padding": draw(0, 4, 4), "dilation": draw(1, 3)}
    check(device, net.graph(net.unit(x, *draw(5, 40, 1), draw(1, 5), **geometry)))


@pytest.mark.parametrize(
    ("inputs", "outputs", "groups"),
    [(2, 2, 2), (21, 21, 21), (21, 63, 21), (64, 64, 16), (48, 64, 2), (33, 22, 11), (60, 20, 5), (48, 3, 3)],
)
def test_groups_and_depthwise_filters(device, inputs, outputs, groups):
    net = Network()
    check(device, net.graph(net.unit(net.input(inputs, 6, 7), outputs, 3, groups=groups)))


ENDINGS = {
    "residual": lambda net, x, z: net(ops.RELU, net.add(net.unit(x, 20, 3, act=None), z)),
    "late residual": lambda net, x, z: net.add(net.unit(x, 20, 3), z),
    "shortcut": lambda net, x, z: net(
        ops.RELU, net.add(net.conv(x, 9, 3, stride=2), net.conv(z, 9, stride=2))
    ),
    "gate": lambda net, x, z: net.conv(net(ops.Arithmetic("Mul"), x, net.input(12, 1, 1)), 5, 3),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_what_a_unit_absorbs(device, name):
    net = Network()
    graph = net.graph(ENDINGS[name](net, net.input(12, 5, 7), net.input(20, 5, 7)))
    assert {node.op.type for node in fuse(graph, "fp32").nodes} == {"Ingest", "ResNetUnit"}
    check(device, graph, batch_size=3)


@slow
@pytest.mark.parametrize("geometry", [window(3), window(3, 2)], ids=["stride 1", "stride 2"])
def test_a_transposed_depthwise_convolution(device, geometry):
    net = Network()
    check(
        device,
        net.graph(net(ops.ConvTranspose(net.normal(12, 1, 3, 3), None, geometry, 12), net.input(12, 5, 6))),
    )


@pytest.mark.parametrize(
    "sizes",
    [
        ((2,), 1, 1, 32, 64),
        ((2,), 129, 63, 32, 64),
        pytest.param(((), 20, 8, 5, 3), marks=slow),
        pytest.param(((2, 2), 17, 197, 128, 136), marks=slow),
    ],
    ids=str,
)
def test_attention(device, sizes):
    check(device, products.attention(*sizes), "attention_fp32")


@slow
@pytest.mark.parametrize("shape", [(1, 2, 2, 9, 70), (1, 1, 1, 9, 70), (1, 2, 1, 1, 70)], ids=str)
@pytest.mark.parametrize("masked", [-np.inf, np.finfo(np.float32).min])
def test_attention_under_a_bias_and_a_mask(device, shape, masked):
    bias = Network().normal(*shape)
    bias[..., 0, :66] = bias[..., 68] = masked
    check(device, products.attention((2, 2), 9, 70, 16, 16, bias), "attention_fp32")


@pytest.mark.parametrize("sizes", [((), 1, 1, 1), ((3,), 63, 20, 7), ((1, 2), 129, 40, 65)], ids=str)
def test_matrix_products(device, sizes):
    check(device, products.product(*sizes), "matmul_fp32")


@slow
@pytest.mark.parametrize("name", BLOCKS)
def test_every_kernel_reads_and_writes_views(gpu, name):
    check(gpu, between_views(BLOCKS[name]), None)


@slow
@pytest.mark.parametrize(
    "graph", [products.packed_heads, products.projected_heads, products.with_class_token]
)
def test_the_blocks_of_transformers(gpu, graph):
    check(gpu, graph(), None)


@slow
@pytest.mark.parametrize("graph", [small_classifier, u_net])
def test_networks_from_bytes(gpu, graph):
    check(gpu, graph(16), None, normalization=IMAGENET)


@slow
def test_the_tuner_verifies_and_times_every_candidate(gpu):
    from convserve.engine.cuda.tuning.profiler import LaunchProfiler

    with open_gpu(gpu) as device, device.active():
        problems = find_problems(fuse(small_classifier(), "fp32"), Spec(device.target, 2, IMAGENET))
        profiler = LaunchProfiler(device, problems)
        assert {type(profiler.measure(p, launch)) for p in problems for launch in p.estimates} == {float}


def test_timings_in_one_precision_are_not_taken_for_the_other(gpu):
    with open_gpu(gpu) as device:
        narrow, wide = (
            {p.signature for p in find_problems(fuse(small_classifier(), each), Spec(device.target, 2))}
            for each in ("fp16", "fp32")
        )
    assert narrow.isdisjoint(wide)


def test_a_network_that_overflows_fp16_is_refused_with_the_remedy_that_runs_it(gpu):
    net = Network()
    x = net(ops.Conv(net.normal(8, 8, 1, 1, scale=1e6), None, window(1)), net.input(8, 4, 4))
    graph = net.graph(net(ops.Conv(net.normal(8, 8, 1, 1, scale=1e-7), None, window(1)), x))
    with pytest.raises(ModelError, match=r"overflow of fp16.*Use --precision fp32 or"):
        opened(graph, "fp16")
    inputs = random_inputs(graph, 3, exact_in=np.float32)
    with opened(graph) as backend:
        assert_close(backend.run(inputs)["output0"], evaluate(graph, inputs)["output0"], "", FP32_TOLERANCE)


def test_a_depthwise_filter_keeps_an_infinity_in_its_own_channel(gpu):
    net = Network()
    conv = ops.Conv(net.uniform(8, 1, 3, 3), None, window(3), groups=8)
    graph = net.graph(net(ops.RELU, net(conv, net.input(8, 4, 4))))
    inputs = random_inputs(graph, 2)
    inputs["input0"][:, 2] = -np.inf
    check(gpu, graph, inputs=inputs)


@slow
@pytest.mark.parametrize("function", ["Sin", "Cos"])
def test_angles_of_many_turns(device, function):
    net = Network()
    graph = net.graph(net(ops.Activation(function), net.input(8, 9, 9)))
    check(device, graph, "elementwise", inputs={"input0": net.normal(2, 8, 9, 9, scale=1e4)})


@slow
def test_the_check_leaves_out_a_sample_that_is_not_finite_on_the_cpu_either(gpu):
    net = Network()
    mean = net(ops.GLOBAL_AVERAGE, net.input(3, 8, 8))
    means = Probes(net.graph(mean), None).tensors(range(SAMPLES))["input0"].mean((2, 3), keepdims=True)
    limit = means[:1] + np.float32(0.01)
    assert (means > limit).any()
    room = net(ops.Arithmetic("Sub", limit, constant_first=True), mean)
    graph = net.graph(net(ops.Activation("Sqrt"), room))
    with closing(open_backend(graph, None, Options("cuda", SAMPLES, False, precision="fp32"))) as backend:
        roots = backend.run({"input0": np.full((1, 3, 8, 8), -1)})["output0"]
    np.testing.assert_allclose(roots, np.sqrt(1 + limit), FP32_TOLERANCE)


def test_a_wrong_kernel_is_refused_with_no_word_of_fp16(emulator, cache):
    net = Network()
    with (
        emulator.inject(corrupt="^resnet_unit_fp32"),
        pytest.raises(ModelError, match="is off is 'Conv") as raised,
    ):
        opened(net.graph(net.conv(net.input(8, 4, 4), 8)))
    assert "fp" not in str(raised.value)


def test_a_nan_stays_in_its_own_image(gpu):
    graph = products.packed_heads()
    inputs = random_inputs(graph, 3)
    inputs["input0"][1, 0, 0, 0] = np.nan
    with opened(graph) as backend:
        result = backend.run(inputs)["output0"]
    assert np.isnan(result[1]).all()
    assert np.isfinite(result[::2]).all()
