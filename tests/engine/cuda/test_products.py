"""Attention and matrix products against float64, at lengths below, at and above their tiles."""

import numpy as np
import pytest

from convserve.engine import ops
from convserve.engine.cuda.launch import Spec
from convserve.engine.cuda.passes import fuse
from convserve.engine.errors import ModelError
from tests.engine.cuda.harness import Runner, check_candidates, open_gpu, random_inputs
from tests.engine.cuda.networks import Network, planned

slow = pytest.mark.matrix


def attention(heads, queries, keys, key_width, value_width, bias=None, scale=None):
    net = Network()
    shapes = (queries, key_width), (keys, key_width), (keys, value_width)
    op = ops.Attention(scale or 2 * key_width**-0.5, bias)
    return net.graph(net(op, *(net.input(*heads, *shape) for shape in shapes)))


def product(heads, rows, inner, columns):
    net = Network()
    return net.graph(net(ops.MatMul(), net.input(*heads, rows, inner), net.input(*heads, inner, columns)))


@pytest.mark.parametrize(
    ("queries", "keys"), [(1, 1), (15, 31), (64, 32), (63, 33), (128, 64), (65, 65), (129, 63), (17, 197)]
)
def test_attention_at_any_length(device, queries, keys):
    check_candidates(device, attention((2,), queries, keys, 32, 64), "attention")


@slow
@pytest.mark.parametrize(
    ("heads", "widths"), [((), (5, 3)), ((2, 2), (40, 24)), ((2,), (128, 136)), ((), (8, 128))]
)
def test_attention_at_any_width(device, heads, widths):
    check_candidates(device, attention(heads, 20, 70, *widths), "attention")


@pytest.mark.parametrize("shape", [(1, 2, 2, 9, 70), (1, 1, 1, 9, 70), (1, 2, 1, 1, 70)], ids=str)
@pytest.mark.parametrize("masked", [-np.inf, np.finfo(np.float32).min])
def test_a_bias_shifts_scores_and_a_mask_hides_keys_even_a_whole_tile_of_them(device, shape, masked):
    bias = Network().normal(*shape)
    bias[..., 0, :66] = bias[..., 68] = masked
    check_candidates(device, attention((2, 2), 9, 70, 16, 16, bias), "attention")


def test_scores_beyond_fp16_still_pick_their_key(device):
    check_candidates(device, attention((), 9, 70, 32, 64, scale=1e4), "attention")


@pytest.mark.parametrize("spoilt", range(3), ids=["queries", "keys", "values"])
def test_an_overflow_reaches_its_own_image_alone(device, spoilt):
    graph = attention((), 9, 70, 32, 64)
    inputs = random_inputs(graph, 3)
    inputs[graph.inputs[spoilt].name][1, 0, 0] = np.nan
    with open_gpu(device) as gpu:
        runner = Runner(gpu, graph, Spec(gpu.target, 3), inputs)
        (problem,) = (problem for problem in runner.problems if problem.span[0].macs)
        for launch in problem.estimates:
            assert np.isnan(runner.run(problem, launch)["output0"]).any((1, 2)).tolist() == [
                False,
                True,
                False,
            ]


@pytest.mark.parametrize(
    "sizes", [((), 1, 1, 1), ((2,), 64, 32, 64), ((3,), 63, 20, 7), ((1, 2), 129, 136, 65)]
)
def test_matrix_products(device, sizes):
    check_candidates(device, product(*sizes), "matmul")


@pytest.mark.parametrize("graph", [product((256, 256), 1, 9, 8), attention((65536,), 4, 4, 8, 8)])
def test_more_heads_than_a_grid_holds_are_refused_and_not_left_out(graph):
    with pytest.raises(ModelError, match=r"layer (MatMul|Attention)\d is too large for the GPU"):
        planned(fuse(graph), 1, normalization=None)


def packed_heads():
    """As in YOLO11: one convolution makes each head's queries, keys and values side by side."""
    net = Network()
    qkv = net(ops.Reshape((1, 2, 128, 35)), net.conv(net.input(8, 5, 7), 256))
    parts = (
        net(ops.Slice((range(1), range(2), range(*cut), range(35))), qkv)
        for cut in ((32,), (32, 64), (64, 128))
    )
    swap = ops.Transpose((0, 1, 3, 2))
    y = net(swap, net(ops.Attention(0.2), *(net(swap, part) for part in parts)))
    return net.graph(net.conv(net(ops.Reshape((1, 128, 5, 7)), y), 8))


def projected_heads():
    """As in ViT: a linear layer for each of the three, on tokens with their channels last."""
    net = Network()
    x, swap = net(ops.Transpose((0, 2, 1)), net.input(8, 35)), ops.Transpose((0, 2, 1, 3))
    parts = (net(swap, net(ops.Reshape((1, 35, 3, 16)), net.linear(x, 48))) for _ in "qkv")
    y = net(ops.Reshape((1, 35, 48)), net(swap, net(ops.Attention(0.2), *parts)))
    return net.graph(net(ops.Transpose((0, 2, 1)), net.linear(y, 8)))


@pytest.mark.parametrize(("graph", "projections"), [(packed_heads, 1), (projected_heads, 3)])
def test_heads_are_read_and_written_where_the_projections_have_them(device, graph, projections):
    kernels = [launch.kernel.name for launch in planned(fuse(graph()), 2, normalization=None)[0].launches]
    assert kernels == ["ingest", *["resnet_unit"] * projections, "attention", "resnet_unit"]
    check_candidates(device, graph(), "attention")


def with_class_token():
    net = Network()
    x = net(ops.Transpose((0, 2, 1)), net.input(12, 5))
    x = net(ops.Concat(1), net(ops.Constant(net.normal(1, 1, 12)), x), x)
    for _ in range(2):
        x = net.add(x, net.linear(net(ops.LayerNorm(net.uniform(12), None, 2), x), 12))
    return net.graph(x)


def test_tokens_stay_channels_first_from_a_transformers_first_norm_on(device):
    kernels = [
        launch.kernel.name for launch in planned(fuse(with_class_token()), 2, normalization=None)[0].launches
    ]
    assert kernels[kernels.index("normalize") :] == [*["normalize", "resnet_unit"] * 2, "gather"]
    check_candidates(device, with_class_token(), "constant")
