"""A YOLO's decoding is one launch, however its export spells it, and a graph that only resembles one is still right."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from convserve.engine import devices, ops
from convserve.engine.backend import Options
from convserve.engine.cuda.checking.check import with_logits
from convserve.engine.cuda.launch import Spec
from convserve.engine.cuda.passes import fuse
from convserve.engine.cuda.planning.problems import find_problems
from convserve.engine.cuda.tuning import profiler
from convserve.engine.errors import ModelError
from convserve.engine.selections import Candidates
from tests.engine.cuda.harness import Runner, assert_close, open_gpu, random_inputs
from tests.engine.cuda.networks import Network, planned, window, with_candidates, yolo
from tests.engine.cuda.reference import evaluate
from tests.engine.cuda.test_passes import kinds

LEVELS = {8: (7, 9), 16: (4, 5), 32: (2, 3)}
"""Each stride's grid. No level ends with a warp or a block."""
ADD, SUB, SIGMOID = ops.Arithmetic("Add"), ops.Arithmetic("Sub"), ops.Activation("Sigmoid")


def constant(operator, array, first=False):
    return ops.Arithmetic(operator, np.array(array, np.float32, ndmin=3), first)


def from_corners(net, points, before, after):
    low, high = net(constant("Sub", points, first=True), before), net(constant("Add", points), after)
    return net(constant("Div", 2), net(ADD, low, high)), net(SUB, high, low)


def from_differences(net, points, before, after):
    return net(constant("Add", points), net(constant("Mul", 0.5), net(SUB, after, before))), net(
        ADD, before, after
    )


def corners(net, points, before, after):
    return net(constant("Sub", points, first=True), before), net(constant("Add", points), after)


def softmax_of_bins(net, x):
    return net(ops.Softmax(1), net(ops.Transpose((0, 2, 1, 3)), x))


def softmax_of_last_axis(net, x):
    """As opset 12 and earlier have it."""
    return net(ops.Transpose((0, 3, 2, 1)), net(ops.Softmax(3), net(ops.Transpose((0, 3, 1, 2)), x)))


def head(
    classes=80,
    bins=16,
    boxes=from_corners,
    softmax=softmax_of_bins,
    activation=SIGMOID,
    joined_first=False,
    keypoints=0,
    class_order=slice(None),
    bin_bias=None,
    levels=LEVELS,
    every_class=False,
):
    """The end of a YOLO, with its candidates. Its convolutions copy the inputs, so they round nothing."""
    net = Network()

    def copied(channels):
        identity = ops.Conv(np.eye(channels, dtype=np.float32)[..., None, None], None, window(1))
        return [net(identity, net.input(channels, *grid)) for grid in levels.values()]

    def joined(maps):
        return net(
            ops.Concat(2), *(net(ops.Reshape((*x.shape[:2], x.shape[2] * x.shape[3])), x) for x in maps)
        )

    width = 4 * max(bins, 1)
    sides, logits = copied(width), copied(classes)
    if joined_first:
        both = joined([net(ops.Concat(1), *pair) for pair in zip(sides, logits, strict=True)])
        sides, logits = net.channels(both, 0, width), net.channels(both, width, width + classes)
    else:
        sides, logits = joined(sides), joined(logits[class_order])
    anchors = sides.shape[2]
    if bins:
        mean = ops.Conv(np.arange(bins, dtype=np.float32).reshape(1, bins, 1, 1), bin_bias, window(1))
        shares = softmax(net, net(ops.Reshape((1, 4, bins, anchors)), sides))
        sides = net(ops.Reshape((1, 4, anchors)), net(mean, shares))

    cells = [(x + 0.5, y + 0.5, stride) for stride, grid in levels.items() for y, x in np.ndindex(grid)]
    points, strides = np.split(np.transpose(cells), [2])
    halves = boxes(net, points, net.channels(sides, 0, 2), net.channels(sides, 2, 4))
    parts = [net(constant("Mul", strides), net(ops.Concat(1), *halves)), net(activation, logits)]
    output = net(ops.Concat(1), *parts, *([joined(copied(keypoints))] if keypoints else []))
    candidates = net(Candidates(min(anchors - 9, 2048), every_class), *parts)
    return net.graph(output, candidates).ending_at({"output": output}, {"candidates": candidates})


def logits_for(graph, batch_size):
    """Coarse, so that scores tie, and wide, so that they run from 1e-9 to nearly 1."""
    return {name: np.round(16 * x) / 4 - 6 for name, x in random_inputs(graph, batch_size).items()}


def each_result(device, graph, inputs, precision="fp16"):
    """The results with each way of launching the head."""
    with open_gpu(device) as gpu:
        runner = Runner(gpu, graph, Spec(gpu.target, len(inputs["input0"])), inputs, precision)
        ways = [(p, x) for p in runner.problems for x in p.estimates if x.kernel.name == "yolo_head"]
        assert ways
        return [runner.run(*way) for way in ways]


def assert_decoded(results, expected):
    """Boxes to a thousandth of a pixel, every score to 1e-5 of itself, and the very same ranking."""
    actual, exact = results["output"], expected["output"]
    np.testing.assert_allclose(actual[:, :4], exact[:, :4], rtol=0, atol=1e-3)
    np.testing.assert_allclose(actual[:, 4:], exact[:, 4:], rtol=1e-5)
    actual, exact = results["candidates"], expected["candidates"]
    np.testing.assert_array_equal(actual[..., 5:], exact[..., 5:])
    np.testing.assert_allclose(actual[..., :4], exact[..., :4], rtol=0, atol=1e-3)
    np.testing.assert_allclose(actual[..., 4], exact[..., 4], rtol=1e-5)


def slow(options, name):
    return pytest.param(options, id=name, marks=pytest.mark.matrix)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="v8"),
        pytest.param({"classes": 3, "bins": 0, "boxes": corners, "every_class": True}, id="26"),
        pytest.param(
            {"joined_first": True, "boxes": from_differences, "softmax": softmax_of_last_axis}, id="old v8"
        ),
        slow({"classes": 1, "keypoints": 51}, "pose"),
        slow({"classes": 4, "keypoints": 32}, "masks"),
        slow({"bins": 8, "levels": {8: (1, 11)}}, "one level"),
        slow({"bins": 32, "levels": {2**n: (3, 2) for n in range(-2, 6)}}, "eight levels"),
        slow({"levels": {8: (80, 80), 16: (40, 40), 32: (20, 20)}}, "640"),
        *(slow({"classes": n}, f"{n} classes") for n in (5, 12, 28, 29, 32, 92, 93, 601)),
    ],
)
@pytest.mark.parametrize("precision", ["fp16", pytest.param("fp32", marks=pytest.mark.matrix)])
def test_the_output_and_the_candidates_are_those_of_float64(device, options, precision):
    graph = head(**options)
    inputs = logits_for(graph, 2)
    expected = evaluate(graph, inputs)
    for results in each_result(device, graph, inputs, precision):
        assert_decoded(results, expected)


def test_an_overflow_spoils_its_image_alone(device):
    graph = head()
    inputs = logits_for(graph, 3)
    expected = evaluate(graph, inputs)
    sides, logits = (inputs[graph.inputs[index].name] for index in (0, -1))
    logits[1, -1, -1, -1] = sides[2, 17] = -1e5
    for results in each_result(device, graph, inputs):
        assert_decoded(*({name: x[:1] for name, x in each.items()} for each in (results, expected)))
        assert np.isnan(results["output"][1, -1, -1])
        assert np.isnan(results["candidates"][1]).all()
        assert np.isnan(results["output"][2, :4, :63]).all()
        candidates = results["candidates"][2]
        assert np.array_equal(np.isnan(candidates[:, 0]), candidates[:, 6] < 63)


def squared(net, points, before, after):
    return corners(net, points, net(ops.Arithmetic("Mul"), before, before), after)


def reversed_anchors(net, points, before, after):
    backwards = ops.Slice((range(1), range(2), range(before.shape[2])[::-1]))
    return corners(net, points, net(backwards, before), after)


def reciprocal(net, points, before, after):
    return corners(net, points, net(constant("Div", 3, first=True), net(constant("Add", 1), before)), after)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"class_order": slice(None, None, -1)}, id="levels in another order"),
        slow({"activation": ops.Activation("Softplus")}, "no sigmoid"),
        slow({"boxes": squared}, "a product of distances"),
        slow({"boxes": reciprocal}, "a reciprocal"),
        slow({"boxes": reversed_anchors}, "another anchor's distances"),
        slow({"bins": 17}, "17 bins"),
        slow({"bin_bias": np.float32([0.5])}, "a bias on the mean"),
        slow(
            {"softmax": lambda net, x: net(ops.Transpose((0, 2, 1, 3)), net(ops.Softmax(1), x))},
            "softmax of sides",
        ),
        slow(
            {"softmax": lambda net, x: net(ops.Softmax(1), net(ops.Reshape((1, 16, 4, 89)), x))}, "bins first"
        ),
        slow({"levels": dict.fromkeys(range(1, 10), (2, 2))}, "nine levels"),
    ],
)
def test_a_graph_that_differs_takes_the_general_path(gpu, options):
    graph = head(classes=3, **options)
    assert "YoloHead" not in kinds(graph)
    inputs = random_inputs(graph, 2)
    with closing(devices.open_backend(graph, None, Options("cuda", 2, False, False, "on demand"))) as backend:
        results = backend.run_for_check(inputs, graph.results)
    expected = evaluate(graph, inputs)["output"]
    assert_close(results["output"][:, :4], expected[:, :4])
    assert_close(results["output"][:, 4:], expected[:, 4:])
    best = np.sort(expected[:, 4:].max(1))[:, :8:-1]
    assert_close(results["candidates"][..., 4], best)


def test_a_value_inside_the_head_can_still_be_asked_for(device):
    graph = head(classes=3)
    (shares,) = (node.output for node in graph.nodes if isinstance(node.op, ops.Softmax))
    graph = replace(graph, extras={**graph.extras, "shares": shares})
    inputs = logits_for(graph, 2)
    expected = evaluate(graph, inputs)
    for results in each_result(device, graph, inputs):
        assert_decoded(results, expected)
        assert_close(results["shares"], expected["shares"])


@pytest.mark.parametrize("batch_size", [1, 32])
def test_yolov8n_decodes_in_one_launch_and_ranks_in_another(batch_size):
    launches = planned(fuse(with_logits(with_candidates(yolo(640)))), batch_size)[0].launches
    assert len(launches) <= 72
    assert [launch.kernel.name for launch in launches[-2:]] == ["yolo_head", "candidates"]
    assert launches[-3].kernel.name in ("resnet_unit", "bottleneck")
    assert [launch.grid for launch in launches[-2:]] == [(263, batch_size), (8, batch_size)]


@pytest.mark.matrix
def test_every_store_of_the_head_fills_whole_sectors(emulator):
    graph = head(levels={8: (16, 16), 16: (8, 8)})
    with emulator.counting() as launches:
        each_result(0, graph, logits_for(graph, 2))
    sites = [site for launch in launches if launch.name == "yolo_head" for site in launch.sites]
    stores = [site for site in sites if site.opcode.startswith("st.global")]
    assert sum(site.bytes_used for site in stores) >= 2 * 320 * 84 * 4
    assert [site.bytes_used for site in stores] == [site.bytes_fetched for site in stores]


@pytest.mark.usefixtures("cache")
@pytest.mark.parametrize("joined_first", [False, pytest.param(True, marks=pytest.mark.matrix)])
def test_the_check_passes_a_head_without_storing_its_steps(joined_first):
    graph = head(classes=3, joined_first=joined_first)
    assert kinds(with_logits(graph))[-4:] == ["ResNetUnit", "YoloHead", "BestClasses", "RankAnchors"]
    assert devices.check(graph, None, Options("cuda", 2, tune=False)).passed


def another_levels_logits(params):
    fine, middle, coarse = params["levels"]
    return {"levels": [fine, {**middle, "logits": fine["logits"]}, coarse]}


@pytest.mark.usefixtures("cache")
@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        ("yolo_head", lambda params: {"bin_values": params["bin_values"][:8]}),
        ("yolo_head", another_levels_logits),
        ("yolo_head", lambda params: {"best": None}),
        ("candidates", lambda params: {"first_coordinate": 1}),
    ],
    ids=["boxes", "scores", "best classes", "candidates' boxes"],
)
def test_the_check_refuses_a_wrong_head(monkeypatch, kernel, fault):
    from convserve.engine.cuda.device.runtime import Gpu

    def call(gpu, launch, *args, original=Gpu.call):
        if launch.kernel.name == kernel:
            launch = replace(launch, params={**launch.params, **fault(launch.params)})
        return original(gpu, launch, *args)

    monkeypatch.setattr(Gpu, "call", call)
    with pytest.raises(ModelError, match="disagrees with the CPU"):
        devices.open_backend(head(classes=3), None, Options("cuda", 1, tune=False))


@pytest.mark.matrix
def test_the_check_refuses_wrong_logits_that_the_sigmoid_hides(emulator, cache, monkeypatch):
    from convserve.engine.cuda.kernels import packing

    graph = head(classes=3)
    last = [node for node in graph.nodes if isinstance(node.op, ops.Conv)][5]
    faint = replace(last, op=replace(last.op, bias=np.full(3, -20, np.float32)))
    graph = replace(graph, nodes=tuple(faint if node is last else node for node in graph.nodes))
    assert devices.check(graph, None, Options("cuda", 1, tune=False)).passed
    monkeypatch.setattr(packing, "bias", lambda *convs, original=packing.bias: 2 * original(*convs))
    assert not devices.check(graph, None, Options("cuda", 1, tune=False)).passed


def test_the_tuner_confirms_the_head_with_and_without_its_best_classes(device):
    with open_gpu(device) as gpu:
        problems = find_problems(fuse(head()), Spec(gpu.target, 2))
        trials = profiler.LaunchProfiler(gpu, problems)
        heads = [problem for problem in problems if problem.span[0].op.type == "YoloHead"]
        assert [type(trials.measure(problem, *problem.estimates)) for problem in heads] == [float] * 2
