"""The int8 kernels against float64 numpy. The networks' scales are powers of two, so each must be exact.

The sums are tested for every tile. To save compiling, the other tests take the small tiles, unless EVERY_TILE=1 is set.
"""

import os

import numpy as np
import pytest

from convserve.engine import ops
from convserve.engine.cuda.kernels import bottleneck, resnet_unit_tma
from convserve.engine.cuda.kernels.resnet_unit import SPLITS
from tests.engine.cuda.harness import check_candidates, config, open_gpu
from tests.engine.cuda.networks import Network, window
from tests.engine.cuda.quantized_networks import PLACEMENTS, QuantizedNetwork, mma_tile_count

EVERY_TILE = bool(os.environ.get("EVERY_TILE"))

slow = pytest.mark.matrix
placements = pytest.mark.parametrize("placement", PLACEMENTS)


def check(device, graph, kernel="resnet_unit(_tma)?", **options):
    def is_chosen(launch):
        small = config(launch)["TILE_M"] * config(launch).get("TILE_N", 64) <= 64 * 64
        return config(launch)["Operand"] == "unsigned char" and (small or EVERY_TILE)

    return check_candidates(device, graph, kernel, where=is_chosen, exact=True, **options)


def types(launches, name):
    return {config(launch)[name] for launch in launches}


def check_sums(device, kernel, outputs, zero_point, **options):
    """Checks a layer whose output is its integer sums. To fit fp16, half of the channels nearly cancel the others.

    Bytes and weights span their ranges, so a single product that is missing or misplaced shows.
    """
    net = Network()
    first = net.random.integers(-126, 128, (outputs, 192, 3, 3))
    second = (net.random.random(first.shape) < 0.002) - first
    weight = np.concatenate([first, second], 1).astype(np.float32)
    conv = ops.Conv(weight, None, window(3), weight_scales=np.ones(outputs, np.float32))
    graph = net.graph(net(conv, net(ops.Quantize(1.0, zero_point), net.input(384, 5, 5))))
    x = np.tile(net.random.integers(0, 256, (2, 192, 5, 5)) - zero_point, (1, 2, 1, 1)).astype(np.float32)
    launches = check_candidates(device, graph, kernel, inputs={"input0": x}, exact=True, **options)
    assert types(launches, "Operand") == {"unsigned char"}
    return launches


@slow
def test_the_integer_sums_of_every_mma_tile_and_split_equal_numpys(device):
    launches = check_sums(device, "resnet_unit(_tma)?", 136, zero_point=101)
    assert {launch.kernel.name for launch in launches} == {"resnet_unit"}  # TMA pads only with zeros
    with open_gpu(device) as gpu:
        assert len({launch.kernel for launch in launches}) == mma_tile_count(gpu.target.sm)
    assert {launch.grid[1] for launch in launches} == set(SPLITS)


@slow
def test_the_integer_sums_of_every_wgmma_tile_equal_numpys(hopper):
    assert len(check_sums(hopper, "resnet_unit_tma", 200, zero_point=0)) == len(resnet_unit_tma.TILES)
    for tile in resnet_unit_tma.NARROW_TILES:

        def is_tile(launch, size=(tile.m, tile.n)):
            return (config(launch)["TILE_M"], config(launch)["TILE_N"]) == size

        check_sums(hopper, "resnet_unit_tma", tile.n, zero_point=0, where=is_tile)


@pytest.mark.parametrize(
    ("inputs", "outputs", "zero_point"),
    [(24, 33, 101), *(pytest.param(*c, marks=slow) for c in [(16, 7, 0), (72, 88, 0)])],
)
def test_bytes_in_and_out_with_channels_that_fill_no_tile(device, inputs, outputs, zero_point):
    net = QuantizedNetwork()
    y = net.unit(net.input(inputs, 9, 10, zero_point=zero_point), outputs, 3)
    assert types(check(device, net.graph(net.through_bytes(y))), "Element") == {"unsigned char"}


@slow
@pytest.mark.parametrize("zero_point", [0, 255])
def test_padding_reads_as_the_zero_point_at_any_stride_and_dilation(device, zero_point):
    net = QuantizedNetwork()
    x = net.input(40, 13, 11, zero_point=zero_point)
    y = net.unit(x, 24, 3, stride=(2, 1), padding=(4, 0, 1, 3), dilation=(1, 2))
    check(device, net.graph(net.through_bytes(y)))


@slow
@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(128, 128, 32), (48, 64, 2)])
def test_groups(gpu, inputs, outputs, groups):
    net = QuantizedNetwork()
    y = net.unit(net.input(inputs, 6, 7, zero_point=0), outputs, 3, groups=groups)
    check(gpu, net.graph(net.through_bytes(y)))


@pytest.mark.parametrize("placement", [PLACEMENTS[0], pytest.param(PLACEMENTS[1], marks=slow)])
def test_a_residual_in_bytes_joins_after_any_rounding_of_the_convolution(device, placement):
    net = QuantizedNetwork(placement)
    y = net.ending(net.unit(net.input(64, 7, 11), 40, act=None), net.input(40, 7, 11))
    assert types(check(device, net.graph(net.through_bytes(y))), "Addend") == {"unsigned char"}


@pytest.mark.parametrize("placement", [PLACEMENTS[0], pytest.param(PLACEMENTS[1], marks=slow)])
def test_a_projection_shortcut_has_its_own_scales_and_rounding(device, placement):
    net = QuantizedNetwork(placement)
    z = net.input(128, 13, 11, zero_point=7)
    y = net.ending(net.unit(net.input(128, 7, 6), 200, act=None), z, stride=2)
    launches = check(device, net.graph(net.through_bytes(y)))
    assert types(launches, "Addend") == {"unsigned char" if placement == "onnxruntime" else "float"}


def test_an_fp16_layer_writes_bytes_for_an_integer_one_which_adds_and_writes_fp16(gpu):
    net = QuantizedNetwork()
    y = net.conv(net.unit(net.input(8, 5, 6), 24, 3), 24)
    graph = net.graph(net.add(y, net(ops.Quantize(2.0**-4, 9), Network.input(net, 24, 5, 6))))
    launches = check_candidates(gpu, graph, "resnet_unit")
    pairs = {(config(launch)["Operand"], config(launch)["Element"]) for launch in launches}
    assert pairs == {("__half", "unsigned char"), ("unsigned char", "__half")}


def bottleneck_block(placement, width, shortcut, stride, following):
    net = QuantizedNetwork(placement)
    z = net.read(net.input(shortcut, 9, 10))
    wide = net.bottleneck_tail(net.input(width, 9, 10), z, 4 * width, stride)
    return net.graph(net.through_bytes(net.unit(wide, following)), net.through_bytes(wide))


@pytest.mark.parametrize(
    "block",
    [
        ("onnxruntime", 24, 40, 2, 24),
        pytest.param(("onnxruntime", 128, 256, 2, 128), marks=slow),
        pytest.param(("tensorrt", 64, 64, 1, 64), marks=slow),
    ],
    ids=str,
)
def test_a_bottleneck_with_a_shortcut_hands_bytes_on_in_registers(gpu, block):
    assert len(types(check(gpu, bottleneck_block(*block), "bottleneck"), "NEXT_SLABS")) == 2


@slow
def test_every_bottleneck_tile_is_exact_with_its_bytes_in_registers_or_stashed(device):
    graph = bottleneck_block("tensorrt", 64, 256, 1, 128)
    launches = check_candidates(
        device, graph, "bottleneck", where=lambda x: config(x)["NEXT_SLABS"], exact=True
    )
    assert {(config(x)["TILE_M"], config(x)["WARPS"]) for x in launches} == set(bottleneck.TILES)
    assert types(launches, "STASHED") == {False, True}
    assert types(launches, "Operand") == {"unsigned char"}


@placements
def test_a_stem_rounds_its_input_and_pools_into_bytes(gpu, placement):
    net = QuantizedNetwork(placement)
    x = net(ops.Pool("Max", window(3, 2)), net.unit(net.input(3, 21, 23), 24, 7, stride=2))
    launches = check_candidates(gpu, net.graph(net.through_bytes(x)), "stem", exact=True)
    assert types(launches, "POOL") == {1, 3}
    assert types(launches, "Element") == {"unsigned char"}


@slow
def test_two_teams_take_turns_at_tiles_that_each_begin_with_a_shortcut(hopper):
    net = QuantizedNetwork()
    y = net.ending(net.unit(net.input(128, 14, 12), 200, act=None), net.input(128, 27, 23), stride=2)
    launches = check_candidates(
        hopper,
        net.graph(net.through_bytes(y)),
        "resnet_unit_tma",
        where=lambda launch: config(launch)["TEAMS"] == 2,
        multiprocessors=1,
        exact=True,
    )
    assert all(launch.params["tiles"] > 4 * launch.grid[0] for launch in launches)


@pytest.mark.parametrize("zero_point", [0, 101, 140, 255])
def test_a_tie_rounds_to_an_even_step_and_a_large_value_saturates_with_any_zero_point(gpu, zero_point):
    net = QuantizedNetwork()
    scales = np.resize(np.float32([0.5, 0.25, 2, 2**30]), 16)
    weight = np.diag(scales)[..., None, None]
    x = net.rounded(Network.input(net, 16, 16, 16), 128, 1.0)
    y = net.rounded(net(ops.Conv(weight, None, window(1), weight_scales=scales), x), zero_point, 1.0)
    every_byte = np.tile(np.arange(-128, 128, dtype=np.float32).reshape(16, 16), (2, 16, 1, 1))
    launches = check(gpu, net.graph(net.through_bytes(y)), inputs={"input0": every_byte})
    assert types(launches, "Element") == {"unsigned char"}
