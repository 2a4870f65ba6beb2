"""The candidates that only a timing may select: what they cost, and that mistakes in them would be seen."""

from dataclasses import replace

import numpy as np
import pytest

from convserve.engine.cuda.launch import Spec
from tests.engine.cuda.harness import Planted, Runner, assert_close, config, open_gpu, random_inputs
from tests.engine.cuda.networks import Network
from tests.engine.cuda.reference import evaluate

NET = Network()
GRAPH = NET.graph(NET.unit(NET.input(128, 14, 14), 256, 3))
INPUTS = random_inputs(GRAPH, 2)


@pytest.fixture
def runner(device, emulator):
    with open_gpu(device) as gpu:
        yield Runner(gpu, GRAPH, Spec(gpu.target, 2), INPUTS)


def candidates(runner, **settings):
    """Those with these settings that do not split their steps among blocks."""
    launches = runner.problems[-1].estimates
    return [x for x in launches if not x.scratch and settings.items() <= config(x).items()]


def counted(runner, emulator, launch):
    with emulator.counting() as records:
        runner.run(runner.problems[-1], launch)
    return records[-1]


def test_no_main_loop_has_a_bank_conflict(runner, emulator):
    trials = [launch for launch in candidates(runner) if launch.needs_timing]
    trials = [launch for launch in trials if launch.kernel.name == "resnet_unit"]  # wgmma loads for itself
    assert len(trials) >= 3
    for launch in trials:
        loop = [site for site in counted(runner, emulator, launch).sites if site.in_main_loop]
        assert loop
        assert sum(site.bank_conflicts for site in loop) == 0, launch.label


def test_a_patch_fetches_a_quarter_of_the_inputs_that_its_taps_would(runner, emulator):
    def input_bytes(patch):
        (launch,) = candidates(runner, TILE_M=128, TILE_N=128, TILE_K=32, WARPS_N=2, PATCH=patch)
        weights = launch.grid[0] * 2 * 9 * 128 * 128  # each block reads those of its 128 channels
        sites = counted(runner, emulator, launch).sites
        return (
            sum(site.bytes_used for site in sites) - weights - 2 * 2 * np.prod(GRAPH.outputs["output0"].shape)
        )

    assert 0 < input_bytes(patch=True) < input_bytes(patch=False) / 4


@pytest.fixture
def run_with(gpu, emulator):
    """Runs resnet_unit_tma with a mistake, in one block whose two teams take turns at eight tiles."""

    def run(right, wrong):
        with open_gpu(gpu) as device:
            runner = Runner(device, GRAPH, Spec(replace(device.target, multiprocessors=1), 2), INPUTS)
            (launch,) = candidates(runner, TILE_M=128, TILE_N=128, TEAMS=2)
            assert (launch.grid, launch.params["tiles"]) == ((1,), 8)
            kernel = Planted.into(launch.kernel, right, wrong)
            return runner.run(runner.problems[-1], replace(launch, kernel=kernel))["output0"]

    return run


def test_without_a_mistake_the_same_launch_is_right(run_with):
    assert_close(run_with("consume(", "consume("), evaluate(GRAPH, INPUTS)["output0"])


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("GROUP_STRIDE = 128 * PITCH", "GROUP_STRIDE = 0"), ("PITCH == 8 ? 1 :", "PITCH == 8 ? 0 :")],
)
def test_a_wrong_descriptor_gives_wrong_numbers(run_with, right, wrong):
    actual = run_with(right, wrong)
    with pytest.raises(AssertionError, match="wrong, first"):
        assert_close(actual, evaluate(GRAPH, INPUTS)["output0"])


WAIT, RELEASE = "wait_for_products<1>();", "if (step > begin) release(step - 1);"
MISTAKES = {
    "no wait on empty": (
        "if (step >= STAGES) ring.empty[stage].wait(step / STAGES - 1);",
        "",
        "race: .* starts a bulk copy",
    ),
    "no wait on full": ("ring.full[step % STAGES].wait(step / STAGES);", "", "race"),
    "an early release": (f"{WAIT}\n    {RELEASE}", f"{RELEASE} {WAIT}", "race: .* a wgmma may read"),
    "no turn": ("TEAMS > 1 &&", "false &&", "could pass too early"),
    "too many bytes expected": (
        "acquire(ring, step, bytes)",
        "acquire(ring, step, bytes + 16)",
        "deadlock: .* 16 bytes",
    ),
    "no wgmma fence": ("  begin_products();", "", "wgmma.fence"),
    "no wait for the last product": ("  wait_for_products<0>();", "", "before the wait for its wgmma"),
    "no wait for the previous launch": (
        "wait_for_previous_launch();\n#pragma",
        "\n#pragma",
        "before its griddepcontrol.wait",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_wrong_wait_release_or_fence_is_reported(run_with, emulator, name):
    right, wrong, message = MISTAKES[name]
    with emulator.expect_error(message):
        run_with(right, wrong)
