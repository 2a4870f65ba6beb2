"""The counted bars that ResNet-50 and MobileNetV2 must keep."""

from math import prod

import pytest

from convserve.engine.cuda.ops import ResNetUnit
from convserve.engine.cuda.passes import fuse
from convserve.engine.cuda.report import report
from tests.engine.cuda.counts import count
from tests.engine.cuda.networks import mobilenet_v2, planned, resnet50


def test_the_test_networks_do_the_real_ones_work():
    assert sum(node.macs for node in resnet50().nodes) == 4_089_184_256
    assert sum(node.macs for node in mobilenet_v2().nodes) == 300_774_272


def test_resnet50_at_batch_64():
    plan = report(planned(fuse(resnet50()), 64)[0])
    assert len(plan.launches) <= 54
    assert plan.activation_bytes_per_image <= 35e6
    assert plan.arena_bytes <= 64 * 5e6


def test_mobilenet_v2_at_batch_64():
    assert report(planned(fuse(mobilenet_v2()), 64)[0]).activation_bytes_per_image <= 7e6


def test_each_3x3_layer_of_resnet50_can_fill_the_card_at_batch_1():
    most_blocks = [
        max(prod(launch.grid) for launch in problem.estimates)
        for problem in planned(fuse(resnet50()), 1)[1]
        if len(problem.span) == 1
        and isinstance(op := problem.span[0].op, ResNetUnit)
        and op.conv.window.taps == 9
    ]
    assert len(most_blocks) == 16
    assert min(most_blocks) >= 100


@pytest.mark.matrix
@pytest.mark.parametrize(("batch_size", "run_at"), [(1, None), (2, None), (8, None), (64, 2)])
@pytest.mark.parametrize("network", [resnet50, mobilenet_v2])
def test_the_kernels_touch_what_the_plan_says_and_waste_little(emulator, network, batch_size, run_at):
    counts = count(network(), batch_size, run_at)
    assert counts.touched_bytes == [launch.activation_bytes for launch in report(counts.plan).launches]
    assert counts.bank_conflicts == 0
    assert {label: use for label, use in counts.sector_use.items() if use < 0.9} == {}
    if (network, batch_size) == (resnet50, 8):
        assert 1 <= counts.issued_share <= 1.35
