"""The machine code of the epilogues and of resnet_unit_tma, which the emulator never sees because it runs PTX."""

import re
from collections import Counter

import pytest

from convserve.engine import ops
from convserve.engine.cuda.kernels import bottleneck
from convserve.engine.cuda.kernels.resnet_unit_tma import NARROW_TILES, TILES
from tests.engine.cuda.harness import Planted
from tests.engine.cuda.networks import Network
from tests.engine.cuda.quantized_networks import QuantizedNetwork, mma_tile_count
from tests.engine.cuda.sass import Binary, compile_all
from tests.engine.cuda.test_targets import assert_clean, assert_none, candidates, ends_by_storing_a_tile

pytestmark = pytest.mark.matrix

GELU_EPILOGUE_WITH_ERF = 3481
"""The instructions after the main loop, for 128 sums a thread, at 932a6cf."""
TILE_SETTINGS = ("TILE_M", "TILE_N", "TILE_K", "WARPS", "WARPS_N", "WARPGROUPS", "TEAMS", "PATCH", "STAGED")
TMA_EPILOGUES = [(function, late) for function in ("ReLU", "SiLU", "GELU") for late in (False, True)]


def named(name, kernels):
    return sorted((kernel for kernel in kernels if kernel.name == name), key=str)


def tma_kernels(function="ReLU", late_residual=False, inputs=128):
    """One for each tile."""
    kernels = set()
    for outputs in 256, *(tile.n for tile in NARROW_TILES):
        net = Network()
        y = net.unit(net.input(inputs, 14, 14), outputs, act=ops.Activation(function))
        graph = net.graph(net.add(y, net.input(outputs, 14, 14)) if late_residual else y)
        kernels |= candidates(graph, 90, normalization=None)
    kernels = named("resnet_unit_tma", kernels)
    assert len(kernels) == len(TILES + NARROW_TILES)
    assert all(("Residual" in str(kernel)) == late_residual for kernel in kernels)
    return kernels


def with_mistake(kernel, right, wrong):
    (binary,) = compile_all([Planted.into(kernel, right, wrong)], 90).values()
    return binary


def kernels_that_load_all_they_can(sm):
    """Their last layer has a bias, per-channel constants after its activation, and a residual if it may."""

    def last_layer(net, x, residual=None):
        y = net.constant("Mul", net.unit(x, 128), 128, 1, 1)
        return net.add(y, residual) if residual else y

    net = Network()
    x, z = net.input(64, 14, 14), net.input(128, 14, 14)
    wide = net.bottleneck_tail(x, z, 128)
    graphs = (
        net.graph(last_layer(net, x, z)),
        net.graph(wide, last_layer(net, wide)),
        net.graph(last_layer(net, net.depthwise(net.unit(x, 96)), z)),
    )
    kernels = {kernel for graph in graphs for kernel in candidates(graph, sm, normalization=None)}
    return {kernel for kernel in kernels if "Affine" in str(kernel)}


@pytest.mark.parametrize("sm", [75, 90])
def test_an_epilogue_loads_its_bias_residual_and_constants_before_its_first_store(sm):
    kernels = list(filter(ends_by_storing_a_tile, kernels_that_load_all_they_can(sm)))
    names = {"resnet_unit", "bottleneck", "inverted_residual", *["resnet_unit_tma"] * (sm == 90)}
    assert {kernel.name for kernel in kernels} == names
    assert_none(compile_all(kernels, sm), Binary.loads_after_the_first_store)


@pytest.mark.parametrize("name", ["resnet_unit", "resnet_unit_tma"])
def test_a_load_between_an_epilogues_stores_would_be_seen(name):
    kernel = named(name, kernels_that_load_all_they_can(90))[0]
    finished_late = "*to = Activation::finish(result(row, slab), out.epilogue, first_slab + slab);"
    assert with_mistake(kernel, "*to = y.at[row][slab];", finished_late).loads_after_the_first_store()


def test_gelus_epilogue_is_at_most_half_as_long_as_with_erf():
    """It runs from the last product to the consumers' EXIT. The producers' code lies behind that."""

    def sums_per_thread(kernel):
        settings = dict(kernel.config)
        return settings["TILE_M"] * settings["TILE_N"] // (128 * settings["WARPGROUPS"])

    kernels = [kernel for kernel in tma_kernels("GELU") if sums_per_thread(kernel) == 128]
    assert len(kernels) == 5
    for kernel, binary in compile_all(kernels, 90).items():
        last_product, last_store = binary.find("HGMMA")[-1], binary.find("STG")[-1]
        end = min(index for index in binary.find("EXIT") if index > last_store)
        epilogue = binary.instructions[last_product + 1 : end + 1]
        assert sum(each.matches("MUFU.EX2") for each in epilogue) == 128
        assert sum(each.matches("STG") for each in epilogue) == 128 // 8
        assert len(epilogue) <= GELU_EPILOGUE_WITH_ERF / 2, kernel


@pytest.mark.parametrize(("function", "late_residual"), TMA_EPILOGUES)
def test_no_tile_with_tma_spills_or_waits_for_each_product(function, late_residual):
    binaries = compile_all(tma_kernels(function, late_residual), 90)
    assert_clean(binaries)
    for kernel, binary in binaries.items():
        settings, loop = dict(kernel.config), "\n".join(*binary.main_loops())
        products = settings["TILE_K"] // 16 * settings["TILE_M"] // (64 * settings["WARPGROUPS"])
        assert "serialized" not in binary.log, kernel
        assert re.findall("HGMMA|WARPGROUP.DEPBAR", loop) == ["HGMMA"] * products + ["WARPGROUP.DEPBAR"]


@pytest.mark.parametrize(("function", "late_residual"), TMA_EPILOGUES)
def test_a_tile_with_tma_loads_after_the_previous_launch_and_before_its_own_stores(function, late_residual):
    binaries = compile_all(tma_kernels(function, late_residual), 90)
    assert_none(binaries, Binary.accesses_before_the_wait)
    assert_none(binaries, Binary.loads_after_the_first_store)


@pytest.mark.parametrize(
    ("following", "load"),
    [("    Floats::Chunks<Addend> residual", "LDG"), ("#pragma unroll 1", "UTMALDG")],
    ids=["residual", "input"],
)
def test_an_activation_that_is_loaded_before_the_wait_would_be_seen(following, load):
    binary = with_mistake(tma_kernels()[0], f"    wait_for_previous_launch();\n{following}", following)
    assert any(each.matches(load) for each in binary.accesses_before_the_wait())


def test_a_block_starts_with_just_the_registers_that_its_warpgroups_share_out():
    """With fewer, a consumer would wait for ever at its setmaxnreg."""
    kernels = {kernel for epilogue in TMA_EPILOGUES for kernel in tma_kernels(*epilogue)}
    kernels.update(*(tma_kernels(inputs=inputs) for inputs in (16, 32)))
    assert {dict(kernel.config)["TILE_K"] for kernel in kernels} == {16, 32, 64}
    for kernel, binary in compile_all(kernels, 90).items():
        consumers = dict(kernel.config)["WARPGROUPS"] * dict(kernel.config)["TEAMS"]
        shrunk, grown = (
            [int(binary.instructions[index].text.split()[-1], 16) for index in binary.find(opcode)]
            for opcode in ("USETMAXREG.DEALLOC", "USETMAXREG.TRY_ALLOC")
        )
        assert len(shrunk) == len(grown) == (consumers > 1), kernel
        if consumers > 1:
            assert (1 + consumers) * binary.registers == shrunk[0] + consumers * grown[0], kernel


def int8_kernels(sm):
    """One for each tile, with the most demanding epilogue that it is offered: a shortcut, a residual or neither."""

    def kernels_for(net, y):
        return sorted(candidates(net.graph(net.through_bytes(y)), sm, normalization=None), key=str)

    def layer(outputs, added=None):
        net = QuantizedNetwork()
        y = net.unit(net.input(256, 14, 14, zero_point=0), outputs, 3, act=None)
        return kernels_for(net, net.ending(y, net.input(added, 14, 14)) if added else y)

    net = QuantizedNetwork()
    block = net.bottleneck_tail(net.input(64, 14, 14), net.input(64, 14, 14), 256)
    offered = named("bottleneck", kernels_for(net, block))
    for outputs in 256, *(tile.n for tile in NARROW_TILES):
        offered += [*layer(outputs, 128), *layer(outputs, outputs), *layer(outputs)]
    by_tile = {}
    for kernel in offered:
        settings = dict(kernel.config)
        if settings.get("Operand") == "unsigned char":
            by_tile.setdefault((kernel.name, *map(settings.get, TILE_SETTINGS)), kernel)
    return list(by_tile.values())


@pytest.mark.parametrize("sm", [75, 86, 90])
def test_no_int8_tile_spills_or_converts_in_its_main_loop(sm):
    kernels = int8_kernels(sm)
    assert Counter(kernel.name for kernel in kernels) == Counter(
        bottleneck=len(bottleneck.TILES),
        resnet_unit=mma_tile_count(sm),
        resnet_unit_tma=len(TILES + NARROW_TILES) if sm == 90 else 0,
    )
    binaries = compile_all(kernels, sm)
    assert_none(binaries, lambda binary: binary.local_bytes or "serialized" in binary.log)
    # A file's tiles share their source, so one of each is enough to disassemble.
    for kernel in {kernel.name: kernel for kernel in reversed(kernels)}.values():
        convolution = "\n".join(binaries[kernel].main_loops()[0])
        assert set(re.findall("[HI]G?MMA|I2F|F2I|CALL", convolution)) in ({"IMMA"}, {"IGMMA"}), kernel
        assert sm < 90 or not binaries[kernel].accesses_before_the_wait(), kernel
