"""What ptxas makes of the kernels, for every architecture."""

import os
import re
from importlib.resources import files

import pytest

from convserve.engine import ops
from convserve.engine.backend import bucket_sizes
from convserve.engine.batch_statistics import measuring
from convserve.engine.cuda.kernels import jpeg, region, resample
from convserve.engine.cuda.passes import fuse
from convserve.engine.cuda.source import Kernel
from convserve.engine.cuda.targets import TARGETS, device_target, named_target
from convserve.engine.errors import ModelError
from convserve.engine.gradients.backward import differentiate
from tests.engine.cuda import test_fused_kernels as fused
from tests.engine.cuda.networks import IMAGENET, Network, mobilenet_v2, planned, resnet50, small_classifier
from tests.engine.cuda.sass import Binary, compile_all, compile_for
from tests.engine.cuda.test_products import attention, product
from tests.engine.cuda.test_selections import near_ties
from tests.engine.cuda.test_yolo_head import head

BUCKETS = bucket_sizes(256)
TENSOR_CORE_KERNELS = (
    "resnet_unit",
    "resnet_unit_tma",
    "bottleneck",
    "inverted_residual",
    "stem",
    "matmul",
    "attention",
)
every_target = pytest.mark.parametrize("sm", [target.sm for target in TARGETS])
SWEPT = [target.sm for target in TARGETS] if os.environ.get("EVERY_TARGET") else [75, 89, 90, 120]
"""One for each generation of tensor cores. Compiling all the default kernels takes a minute for each."""
each_swept_target = pytest.mark.parametrize("sm", SWEPT)


def candidates(graph, sm, batch_size=2, normalization=IMAGENET, precision="fp16"):
    problems = planned(fuse(graph, precision), batch_size, sm, normalization)[1]
    return {launch.kernel for problem in problems for launch in problem.estimates}


def selection_kernels(sm):
    kernels = {k.name: k for k in sorted(candidates(near_ties(), sm, normalization=None), key=str)}
    heads = {k for p in ("fp16", "fp32") for k in candidates(head(), sm, 2, None, p) if k.name == "yolo_head"}
    return heads | {kernels[name] for name in ("top_k", "best_classes", "candidates", "mask")}


def gradient_kernels(sm):
    net = Network()
    x = net.input(8, 4, 4)
    graph = net.graph(net(ops.LayerNorm(net.uniform(16), None, 1), net.depthwise(x, multiplier=2)))
    backward = differentiate(graph, {"x": x, "filter": graph.nodes[0]})
    return {kernel for kernel in candidates(backward, sm, normalization=None) if "gradient" in kernel.name}


def product_kernels(sm):
    """Each tile with YOLO11's heads under a bias, and the widest heads that there can be."""
    bias = Network().normal(1, 9, 9)
    graphs = product((), 9, 9, 9), attention((), 9, 9, 32, 64, bias), attention((), 9, 9, 128, 128, bias)
    kernels = {kernel for graph in graphs for kernel in candidates(graph, sm, normalization=None)}
    return {kernel for kernel in kernels if kernel.name in ("matmul", "attention")}


def fp32_kernels(sm):
    net = Network()
    x = net.input(8, 4, 4)
    unit = net.graph(net.add(x, net.unit(net.squeeze_excite(net.depthwise(x)), 8, 3, ops.Activation("SiLU"))))
    graphs = unit, product((), 9, 9, 9), attention((), 9, 9, 32, 64, net.normal(1, 9, 9))
    return {k for graph in graphs for k in candidates(graph, sm, 2, None, "fp32") if "fp32" in k.name}


def one_of_each_kernel(sm):
    """One instance of each file, and of each variant that ResNet-50 and MobileNetV2 never use."""
    net = Network()
    x = net.squeeze_excite(net.depthwise(net.input(8, 4, 4), multiplier=2))
    x = net(ops.Softmax(2), net(ops.Resize((8, 8), "linear"), net.conv(x, 8)))
    kernels = candidates(net.graph(net(ops.Activation("Mish"), x)), sm, normalization=None)
    kernels |= candidates(small_classifier(), sm) | {
        resample.kernel(3),
        region.KERNEL,
        *jpeg.KERNELS,
        *(Kernel.of(name, Element="__half") for name in ("compare", "anchor_columns", "mask_logits")),
    }
    kernels |= selection_kernels(sm) | product_kernels(sm) | {Kernel.of("constant", Element="__half")}
    kernels |= candidates(measuring(small_classifier()), sm) | gradient_kernels(sm) | fp32_kernels(sm)
    kernels = {
        (k.name, dict(k.config).get("GATED"), dict(k.config).get("MEANS")): k
        for k in sorted(kernels, key=str)
    }
    return set(kernels.values())


@pytest.mark.matrix
@every_target
def test_every_kernel_compiles(sm):
    sources = {
        file.name for file in files("convserve.engine.cuda.kernels").iterdir() if file.name.endswith(".cu")
    }
    expected = sources if sm == 90 else sources - {"resnet_unit_tma.cu"}
    assert {f"{kernel.name}.cu" for kernel in compile_all(one_of_each_kernel(sm), sm)} == expected


def default_kernels(sm):
    """Those that the cost model chooses for ResNet-50 and MobileNetV2."""
    graphs = fuse(resnet50()), fuse(mobilenet_v2())
    plans = [
        planned(graph, size, sm, source)[0]
        for graph in graphs
        for size in BUCKETS
        for source in (IMAGENET, None)
    ]
    return {launch.kernel for plan in plans for launch in plan.launches}


@pytest.mark.matrix
@each_swept_target
def test_the_default_kernels_do_not_spill_and_their_main_loops_are_clean(sm):
    assert_clean(compile_all(default_kernels(sm), sm))


@pytest.mark.matrix
@every_target
def test_the_default_kernels_for_efficientnets_gated_projections_do_not_spill(sm):
    net = Network()
    outputs = [
        net.conv(net(ops.Arithmetic("Mul"), net.input(hidden, 1, 1), net.input(hidden, size, size)), channels)
        for hidden, size, channels in [(144, 56, 24), (240, 28, 40), (672, 14, 112), (1152, 7, 320)]
    ]
    plans = [planned(fuse(net.graph(*outputs)), size, sm, None)[0] for size in BUCKETS]
    binaries = compile_all({x.kernel for plan in plans for x in plan.launches if "GATED=True" in x.label}, sm)
    assert_none(binaries, lambda binary: binary.local_bytes)


def ends_by_storing_a_tile(kernel):
    settings = dict(kernel.config)
    fused = settings.get("NEXT_SLABS") or settings.get("OUTPUT_SLABS")
    return bool(fused) or kernel.name in ("resnet_unit", "resnet_unit_tma")


def assert_none(binaries, find):
    """That `find` finds nothing in any of the binaries."""
    assert binaries
    assert {str(kernel): found for kernel, binary in binaries.items() if (found := find(binary))} == {}


@pytest.mark.matrix
@each_swept_target
def test_the_default_kernels_epilogues_load_everything_before_their_first_store(sm):
    kernels = list(filter(ends_by_storing_a_tile, default_kernels(sm)))
    assert_none(compile_all(kernels, sm), Binary.loads_after_the_first_store)


@pytest.mark.matrix
@pytest.mark.parametrize("sm", [sm for sm in SWEPT if sm >= 90])
def test_no_activation_is_touched_before_the_previous_launch_has_ended(sm):
    kernels = one_of_each_kernel(sm) | default_kernels(sm) | product_kernels(sm) | selection_kernels(sm)
    assert_none(compile_all([k for k in kernels if k.starts_early], sm), Binary.accesses_before_the_wait)


@pytest.mark.matrix
def test_the_line_information_that_these_tests_ask_for_changes_no_instruction():
    kernels = [kernel for kernel in one_of_each_kernel(90) if kernel.name in TENSOR_CORE_KERNELS]
    for kernel, binary in compile_all(kernels, 90).items():
        shipped = compile_for(kernel, 90, line_info=False)
        assert [each.text for each in binary.instructions] == [each.text for each in shipped.instructions]


@pytest.mark.matrix
@every_target
def test_attention_products_selections_gradients_and_fp32_do_not_spill(sm):
    assert_clean(compile_all(product_kernels(sm), sm))
    others = compile_all(selection_kernels(sm) | gradient_kernels(sm) | fp32_kernels(sm), sm)
    assert not any(binary.local_bytes for binary in others.values())


def assert_clean(binaries):
    assert [str(kernel) for kernel, binary in binaries.items() if binary.local_bytes] == []
    for kernel, binary in binaries.items():
        loops = binary.main_loops()
        assert bool(loops) == (kernel.name in TENSOR_CORE_KERNELS)
        opcodes = {instruction.split()[0] for loop in loops for instruction in loop}
        if kernel.name == "depthwise":  # unrolled whole, so all of it is the main loop
            opcodes = {instruction.text.split()[0] for instruction in binary.instructions}
        assert {op for op in opcodes if re.match("LDG|STG|LD\\.|ST\\.", op) and ".128" not in op} <= {
            "LDGDEPBAR"
        }
        # Division is a reciprocal between conversions, or a call.
        assert not {op for op in opcodes if re.match("MUFU.RCP|U?I2F|CALL", op)}, kernel


def trials(sm):
    """The tiles of resnet_unit that only a timing may select. A deep 3×3 is offered every one."""
    net = Network()
    problem = planned(fuse(net.graph(net.unit(net.input(256, 14, 14), 256, 3))), 8, sm, None)[1][-1]
    return {
        launch.kernel
        for launch in problem.estimates
        if launch.needs_timing and launch.kernel.name == "resnet_unit"
    }


@pytest.mark.matrix
@each_swept_target
def test_the_kernels_on_trial_are_as_clean_and_overlap_their_work(sm):
    binaries = compile_all(trials(sm), sm)
    assert_clean(binaries)
    for kernel, binary in binaries.items():
        loop = "\n".join(*binary.main_loops())
        if dict(kernel.config)[
            "STAGED"
        ]:  # a step's arithmetic lies between asking for inputs and storing them
            order = re.findall("LDG|STS|HMMA", loop + loop)
            asked = order.index("LDG")
            assert order[asked : order.index("STS", asked)].count("HMMA") == loop.count("HMMA"), kernel


@pytest.mark.parametrize("sm", [75, 86, 90])
def test_the_kernel_suite_runs_every_fused_candidate_of_resnet50_and_mobilenet_v2(sm):
    def fused_kernels(graphs):
        kernels = {
            k for graph in graphs for source in (IMAGENET, None) for k in candidates(graph, sm, 2, source)
        }
        return {kernel for kernel in kernels if kernel.name in ("bottleneck", "inverted_residual", "stem")}

    suite = [
        *(fused.bottleneck(*shape) for shape in fused.RESNET_BLOCKS),
        *(fused.inverted_residual(*shape) for shape in fused.MOBILENET_BLOCKS),
        *(fused.stem(*shape) for shape in fused.STEMS),
    ]
    assert fused_kernels([resnet50(), mobilenet_v2()]) <= fused_kernels(suite)


def test_a_card_between_the_listed_ones_keeps_its_own_limits():
    target = device_target(87, 16, 163 * 1024, 157)
    assert (target.arch, target.multiprocessors, target.shared_bytes) == ("sm_87", 16, 163 * 1024)
    assert target.memory_bytes_per_cycle == 157


def test_old_and_unknown_architectures_are_refused():
    with pytest.raises(ModelError, match=r"sm_70.*need sm_75"):
        device_target(70, 80, 96 * 1024, 590)
    with pytest.raises(ModelError, match="use one of sm_75, sm_80"):
        named_target("hopper")
