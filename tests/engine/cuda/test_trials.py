"""The candidates that only a timing may select: what they cost, and that mistakes in them would be seen."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from convserve.engine.cuda.launch import Spec
from convserve.engine.cuda.source import Kernel
from tests.engine.cuda.harness import Runner, assert_close, open_gpu, random_inputs
from tests.engine.cuda.networks import Network
from tests.engine.cuda.reference import evaluate

NET = Network()
GRAPH = NET.graph(NET.unit(NET.input(128, 14, 14), 256, 3))
INPUTS = random_inputs(GRAPH, 2)


@pytest.fixture
def runner(device, emulator):
    with open_gpu(device) as gpu:
        yield Runner(gpu, GRAPH, Spec(gpu.target, 2), INPUTS)


def candidates(runner, **config):
    launches = runner.problems[-1].estimates
    return [x for x in launches if x.grid[1] == 1 and config.items() <= dict(x.kernel.config).items()]


def counted(runner, emulator, launch):
    with emulator.counting() as records:
        runner.run(runner.problems[-1], launch)
    return records[-1]


def test_no_main_loop_has_a_bank_conflict(runner, emulator):
    trials = [launch for launch in candidates(runner) if launch.needs_timing]
    assert len(trials) >= 5
    for launch in trials:
        loop = [site for site in counted(runner, emulator, launch).sites if site.in_main_loop]
        assert loop
        assert sum(site.bank_conflicts for site in loop) == 0, launch.label


def test_a_patch_fetches_a_quarter_of_the_inputs_that_its_taps_would(runner, emulator):
    def input_bytes(patch):
        (launch,) = candidates(runner, TILE_M=192, TILE_K=32, PATCH=patch)
        weights = launch.grid[0] * 2 * 9 * 128 * 128  # each block reads those of its 128 channels
        sites = counted(runner, emulator, launch).sites
        return (
            sum(site.bytes_used for site in sites) - weights - 2 * 2 * np.prod(GRAPH.outputs["output0"].shape)
        )

    assert 0 < input_bytes(patch=True) < input_bytes(patch=False) / 4


@dataclass(frozen=True)
class Planted(Kernel):
    right: str
    wrong: str

    @property
    def source(self):
        assert super().source.count(self.right) == 1
        return super().source.replace(self.right, self.wrong)


@pytest.fixture
def run_with(gpu, emulator):
    def run(right, wrong):
        with open_gpu(gpu) as device:
            runner = Runner(device, GRAPH, Spec(device.target, 2), INPUTS)
            (launch,) = candidates(runner, WGMMA=True, TILE_M=128, TILE_N=64)
            kernel = Planted(launch.kernel.name, launch.kernel.config, right, wrong)
            return runner.run(runner.problems[-1], replace(launch, kernel=kernel))["output0"]

    return run


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("GROUP_STRIDE = 1024", "GROUP_STRIDE = 0"),
        ("SWIZZLE_128_BYTES = 1", "SWIZZLE_128_BYTES = 0"),
    ],
)
def test_a_wrong_descriptor_gives_wrong_numbers(run_with, right, wrong):
    actual = run_with(right, wrong)
    with pytest.raises(AssertionError, match="wrong, first"):
        assert_close(actual, evaluate(GRAPH, INPUTS)["output0"])


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("if constexpr (WGMMA) publish_to_wgmma();", "", "fence.proxy.async"),
        ("  begin_products();", "", "wgmma.fence"),
        ("SWIZZLE_128_BYTES = 1", "SWIZZLE_128_BYTES = 2", "descriptor"),
        ("wait_for_products<STAGES - 1 - AHEAD>()", "wait_for_products<STAGES - AHEAD>()", "wgmma"),
        ("if constexpr (WGMMA) wait_for_products<0>();", "", "wgmma"),
    ],
)
def test_a_wrong_fence_wait_or_descriptor_is_reported(run_with, emulator, right, wrong, message):
    with emulator.expect_error(message):
        run_with(right, wrong)
