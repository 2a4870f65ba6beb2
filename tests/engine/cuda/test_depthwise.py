import pytest

from convserve.engine import ops
from tests.engine.cuda.harness import check_candidates
from tests.engine.cuda.networks import Network


@pytest.mark.parametrize("channels", [2, 8, 20, 256, 264, 296])
def test_channels_below_at_and_above_a_block(device, channels):
    net = Network()
    check_candidates(device, net.graph(net.depthwise(net.input(channels, 9, 6))), "depthwise")


@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2},
        {"size": 5},
        pytest.param({"size": 7}, marks=pytest.mark.matrix),
        pytest.param({"size": 5, "stride": 2, "padding": (1, 1, 2, 2)}, marks=pytest.mark.matrix),
        pytest.param({"size": 1, "stride": 3}, marks=pytest.mark.matrix),
        {"size": (2, 4), "stride": (3, 2), "padding": (0, 4, 3, 1), "dilation": (2, 3), "multiplier": 3},
        pytest.param({"multiplier": 2}, marks=pytest.mark.matrix),
        pytest.param({"multiplier": 11}, marks=pytest.mark.matrix),
    ],
    ids=str,
)
def test_any_size_stride_padding_dilation_and_multiplier(device, options):
    net = Network()
    check_candidates(device, net.graph(net.depthwise(net.input(21, 17, 12), **options)), "depthwise")


@pytest.mark.parametrize("shape", [(12, 1, 1), (72, 19, 23), (296, 7, 7)])
def test_the_means_for_squeeze_excite_come_from_the_same_launch(device, shape):
    net = Network()
    y = net.depthwise(net.input(*shape))
    launches = check_candidates(device, net.graph(y, net(ops.GLOBAL_AVERAGE, y)), "depthwise", batch_size=3)
    assert any(launch.params["means"] for launch in launches)
