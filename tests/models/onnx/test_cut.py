"""Files that our graph takes only a part of, against onnxruntime on the whole file."""

import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from time import monotonic

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from PIL import Image

import convserve
from convserve import InputError, ModelError
from convserve.engine import deadline
from convserve.engine.cut import host_part
from convserve.models.formats.onnx import batch_trial
from convserve.models.formats.onnx import host_part as onnx_host_part
from convserve.models.formats.readers import read_checkpoint
from convserve.models.tasks.task import OutputError
from convserve.service.cli import main
from tests.models.accuracy import assert_close
from tests.models.onnx.files import assert_cut, model, normal, original_outputs, save
from tests.models.runners import runner_of

WEIGHTS = {"w": normal(4, 3, 3, 3) / 4, "v": normal(4, 5)}
IMAGE = "float[N,3,6,5] x"
STEM = "[stem] c = Conv<pads=[1,1,1,1]>(x, w)"
CLASSIFIER = f"{STEM} [odd] n = LRN<size=3>(c) g = GlobalAveragePool(n) f = Flatten(g) y = MatMul(f, v)"
PHOTOS = list(np.random.default_rng(0).integers(0, 256, (3, 6, 5, 3), np.uint8))
PIXELS = np.stack(PHOTOS).transpose(0, 3, 1, 2) / np.float32(255)


def with_settings(path, **settings):
    path.with_suffix(".convserve.json").write_text(json.dumps({"mean": 0, "std": 1} | settings))
    return path


def classifier(folder, body=CLASSIFIER, inputs=IMAGE, **constants):
    return with_settings(save(folder, body, inputs, **WEIGHTS | constants), task="classification")


def scores(loaded):
    results = loaded.predict([Image.fromarray(photo) for photo in PHOTOS])
    return np.array([[each.score for each in sorted(result, key=lambda x: x.index)] for result in results])


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)


@pytest.mark.parametrize(("batch", "rows"), [("N", 5), ("1", 1), ("2", 2)])
def test_the_host_runs_the_rest_for_photos_and_for_any_number_of_tensors(tmp_path, batch, rows):
    (logits,) = original_outputs(classifier(tmp_path), {"x": PIXELS})
    path = classifier(tmp_path, inputs=f"float[{batch},3,6,5] x")
    cut = assert_cut(path, "operator LRN", {"x": normal(rows, 3, 6, 5)})
    assert (cut.layer, cut.tensors, cut.host_nodes) == ("odd", ["stem"], 4)
    assert cut.device_share == 3240 / (3240 + 20)
    loaded = convserve.load(path, "cpu")
    np.testing.assert_allclose(scores(loaded), softmax(logits), atol=1e-6)
    np.testing.assert_allclose(loaded.run({"x": PIXELS})["y"], logits, atol=1e-6, strict=True)


@pytest.mark.parametrize("ending", ["y = Softmax(z)", "e = Exp(z) s = ReduceSum(e, one) y = Div(e, s)"])
def test_a_softmax_on_the_host_is_not_applied_twice(tmp_path, ending):
    path = classifier(tmp_path, CLASSIFIER.replace("y = ", "z = ") + f" {ending}", one=[1])
    (expected,) = original_outputs(path, {"x": PIXELS})
    np.testing.assert_allclose(scores(convserve.load(path, "cpu")), expected, atol=1e-6)


@pytest.mark.parametrize("batch", ["N", "3"])
def test_a_host_that_mixes_samples_gets_whole_requests_and_single_photos(tmp_path, batch):
    body = CLASSIFIER.replace("LRN<size=3>(c)", "Add(c, m)").replace("[odd]", "m = ReduceMax<axes=[0]>(c)")
    (alone,) = original_outputs(classifier(tmp_path, body), {"x": PIXELS})
    path = classifier(tmp_path, body, f"float[{batch},3,6,5] x")
    assert_cut(path, "mixes or moves the batch axis", {"x": PIXELS})
    np.testing.assert_allclose(scores(convserve.load(path, "cpu")), softmax(alone), atol=1e-6)


POOLED = f"{STEM} n = LRN<size=3>(c) g = GlobalAveragePool(n) f = Flatten(g)"
NUMBERS = {"axis": np.int64(0), "zero": [0], "last": [-1], "before": [-99], "two": [2], "limit": 3.0}
UNLIKE = (normal(3, 3, 6, 5) + 1) * np.float32([1, -30, 40]).reshape(3, 1, 1, 1)


@pytest.mark.parametrize(
    ("batch", "ending"),
    [
        ("N", "y = CumSum<reverse=1>(f, axis)"),
        ("N", "k = Gather(f, last) y = Sub(f, k)"),
        ("N", "y = Slice(f, last, before, zero, last)"),
        ("N", "s = Shape<end=1>(f) y, i = TopK<axis=0>(f, s)"),
        ("N", "m = ReduceMin(f) y = Sub(f, m)"),
        ("N", "m = ReduceL2(f) k = Max(m, limit) y = Div(f, k)"),
        ("3", "m = ReduceMax(f) b = Greater(m, limit) k = Neg(f) y = Where(b, k, f)"),
        ("N", "a = ArgMax<axis=-2>(f) y = Cast<to=1>(a)"),
        ("N", "a, i = TopK(f, two) y = Reshape(a, last)"),
        ("3", "a, i = TopK(f, two) m = ReduceMax(a) y = Div(a, m)"),
    ],
)
def test_work_across_the_batch_is_found_after_the_cut_too(tmp_path, batch, ending):
    path = classifier(tmp_path, f"{POOLED} {ending}", f"float[{batch},3,6,5] x", **NUMBERS)
    assert_cut(path, "LRN", {"x": UNLIKE})
    runner = runner_of(convserve.load(path, "cpu"))
    assert not runner.checkpoint.signature.batched
    pictures = [runner.prepare_source(photo).picture for photo in PHOTOS]
    alone = [runner.raw_outputs_for([picture]).value["y"][0] for picture in pictures]
    np.testing.assert_allclose(runner.raw_outputs_for(pictures).value["y"], alone, atol=1e-5)


def test_samples_stay_apart_where_noise_cannot_show_that_they_would_mix(tmp_path):
    ending = "b = Equal(f, limit) k = Cast<to=1>(b) found = ReduceSum(k) y = Add(f, found)"
    loaded = convserve.load(save(tmp_path, f"f = Identity(x) {ending}", "float[N,1] x", **NUMBERS), "cpu")
    assert loaded.run({"x": [[0], [3]]})["y"].tolist() == [[0], [4]]


def test_an_input_that_indexes_the_batch_gets_whole_requests(tmp_path):
    inputs = f"{IMAGE}, float[R,4] boxes, int64[R] rows"
    path = save(tmp_path, f"{STEM} y = RoiAlign(c, boxes, rows)", inputs, **WEIGHTS)
    assert_cut(path, "", {"x": PIXELS[:2], "boxes": abs(normal(3, 4)), "rows": np.array([1, 0, 1])})


@pytest.mark.parametrize("ending", ["y = Gather(s, zero)", "a = ArgMax<axis=-1>(s) y = Cast<to=1>(a)"])
def test_a_file_that_fails_when_it_finds_nothing_loads(tmp_path, ending):
    body = f"{POOLED} r = Reshape(f, last) b = Greater(r, limit) s = Compress(r, b) {ending}"
    assert_cut(save(tmp_path, body, IMAGE, **WEIGHTS, **NUMBERS), "LRN", {"x": UNLIKE})


def test_a_file_traced_on_one_sample_runs_a_sample_at_a_time_although_its_batch_is_open(tmp_path):
    path = classifier(tmp_path, CLASSIFIER.replace("Flatten(g)", "Reshape(g, row)"), row=[1, 4])
    outputs = convserve.load(path, "cpu").run({"x": PIXELS})
    np.testing.assert_allclose(outputs["y"], original_outputs(path, {"x": PIXELS})[0], atol=1e-6, strict=True)


WINDOWS = "r = Reshape(c, windows) t = Transpose<perm=[1,0,2]>(r) y = Sign(t)"
BRANCHES = """m = ReduceMax<keepdims=0>(c) b = Greater(m, step)
    y = If<then_branch = a () => (float p) { p = Neg(c) }, else_branch = e () => (float q) { q = Abs(c) }>(b)"""


@pytest.mark.parametrize(
    ("reason", "body", "options"),
    [
        ("NonZero", "r = Relu(c) y = NonZero(r)", {"integers": "y"}),
        ("output 2 of MaxPool", "y, z = MaxPool<kernel_shape=[2,2]>(c)", {"outputs": "y z", "integers": "z"}),
        ("Sign", "y = Relu(c) z = Sign(x)", {"outputs": "y z"}),
        ("output z holds integers", "y = Relu(c) z = Shape(c)", {"outputs": "y z", "integers": "z"}),
        ("Sign", "s = Shape(c) n = Sign(c) y = Reshape(n, s)", {}),
        ("Sign", WINDOWS, {"windows": [-1, 2, 60]}),
        ("Sign", "q = QuantizeLinear(c, step, middle) s = Sign(q) y = Cast<to=1>(s)", {}),
        ("Cast with to=9", "b = Cast<to=9>(c) y = Not(b)", {"integers": {"y": "bool"}}),
        ("Sign", "h = Cast<to=11>(c) y = Sign(h)", {"integers": {"y": "double"}}),
        ("ReduceMax", BRANCHES, {}),
    ],
)
def test_any_tensor_may_cross_the_cut(tmp_path, reason, body, options):
    constants = WEIGHTS | {"step": 0.5, "middle": np.int8(3)}
    assert (
        assert_cut(save(tmp_path, f"{STEM} {body}", IMAGE, **constants, **options), reason).device_share == 1
    )


@pytest.mark.parametrize(
    ("declared", "value", "batched"),
    [
        ("int64[N,1,1,1] k", np.arange(3).reshape(3, 1, 1, 1), True),
        ("int32 k", np.array(7, np.int32), False),
        ("float[5] k", normal(5), False),
        ("float[N,1,1,W] k, float[M] unused", normal(3, 1, 1, 5), False),
    ],
)
def test_further_inputs_of_any_type_and_shape_go_to_the_host(tmp_path, declared, value, batched):
    path = save(tmp_path, f"{STEM} f = Cast<to=1>(k) y = Mul(c, f)", f"{IMAGE}, {declared}", **WEIGHTS)
    feeds = {"x": PIXELS, "k": value} | ({"unused": normal(2)} if "unused" in declared else {})
    assert assert_cut(path, "input k", feeds).tensors[0] == "stem"
    signature = read_checkpoint(path).signature
    assert (signature.inputs["k"].dtype, signature.batched) == (value.dtype, batched)


def test_values_that_an_input_cannot_hold_or_the_model_cannot_take_are_the_callers_fault(tmp_path):
    loaded = convserve.load(save(tmp_path, "y = Gather(v, k)", "int32[N] k", **WEIGHTS), "cpu")
    np.testing.assert_array_equal(loaded.run({"k": [3.0, 0.0]})["y"], WEIGHTS["v"][[3, 0]])
    for wrong, message in (([0.5], "cannot hold"), ([2**40], "cannot hold"), ([4], "out of data bounds")):
        with pytest.raises(InputError, match=message):
            loaded.run({"k": wrong})


def test_an_image_without_a_batch_axis_keeps_its_convolutions_and_gives_ragged_rows(tmp_path):
    body = "u = Unsqueeze(x, zero) [stem] c = Conv(u, w) b = Greater(c, half) y = NonZero(b)"
    path = with_settings(
        save(tmp_path, body, "float[3,H,W] x", integers="y", **WEIGHTS, zero=[0], half=0.5), size=[6, 5]
    )
    for size in ((6, 5), (9, 4)):
        assert assert_cut(path, "Greater", {"x": normal(3, *size)}).tensors == ["stem"]
    runner = runner_of(convserve.load(path, "cpu"))
    rows = runner.raw_outputs_for([runner.prepare_source(photo).picture for photo in PHOTOS]).value["y"]
    for row, pixels in zip(rows, PIXELS, strict=True):
        np.testing.assert_array_equal(row, runner.run({"x": pixels})["y"], strict=True)
    assert len({row.shape for row in rows}) > 1


def test_every_size_shares_one_session(tmp_path, monkeypatch):
    body = f"{STEM} s = Shape(c) n = Sign(c) y = Reshape(n, s)"
    checkpoint = read_checkpoint(save(tmp_path, body, "float[N,3,H,W] x", **WEIGHTS), (3, 6, 5))
    monkeypatch.setattr(onnx_host_part, "Session", None)
    assert checkpoint.at((4, 7)).graph.outputs["y"].shape == (1, 4, 4, 7)


def test_channels_last_bytes_reach_a_host_that_runs_everything(tmp_path):
    body = "a = Cast<to=1>(x) r = Round(a) t = Transpose<perm=[0,3,1,2]>(r) g = GlobalAveragePool(t) y = Flatten(g)"
    path = save(tmp_path, body, "uint8[N,6,5,3] x")
    loaded = convserve.load(with_settings(path, std=1 / 255, task="embedding"), "cpu")
    assert assert_cut(path, "Round", {"x": np.stack(PHOTOS)}).device_share == 0
    runner = runner_of(loaded)
    actual = runner.raw_outputs_for([runner.prepare_source(photo).picture for photo in PHOTOS]).value["y"]
    np.testing.assert_allclose(actual, original_outputs(path, {"x": np.stack(PHOTOS)})[0], rtol=1e-6)


def test_a_final_argmax_sees_the_files_own_axes(tmp_path):
    body = f"{STEM} s = Squeeze(c, zero) y = ArgMax<axis=1, keepdims=0>(s)"
    path = save(tmp_path, body, "float[1,3,6,5] x", integers="y", **WEIGHTS, zero=[0])
    (expected,) = original_outputs(path, {"x": PIXELS})
    actual = convserve.load(path, "cpu").run({"x": PIXELS})["y"]
    np.testing.assert_array_equal(actual, expected.reshape(3, 4, 5), strict=True)


def test_photos_are_scored_before_a_final_argmax_that_follows_the_cut(tmp_path):
    (logits,) = original_outputs(classifier(tmp_path), {"x": PIXELS})
    body = CLASSIFIER.replace("y = ", "z = ") + " y = ArgMax<axis=1, keepdims=0>(z)"
    loaded = convserve.load(classifier(tmp_path, body, integers="y"), "cpu")
    np.testing.assert_allclose(scores(loaded), softmax(logits), atol=1e-6)
    np.testing.assert_array_equal(loaded.run({"x": PIXELS})["y"], logits.argmax(1), strict=True)


def test_sparse_weights_load(tmp_path):
    network = model("y = MatMul(x, v)")
    values, indices = (
        numpy_helper.from_array(normal(3), "v"),
        numpy_helper.from_array(np.array([[0, 1], [2, 0], [4, 1]])),
    )
    network.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [5, 2]))
    onnx.save(network, path := tmp_path / "model.onnx")
    feeds = {"x": normal(2, 4, 6, 5)}
    np.testing.assert_allclose(
        convserve.load(path, "cpu").run(feeds)["y"], original_outputs(path, feeds)[0], atol=1e-6
    )


def test_an_einsum_of_two_constants_is_folded(tmp_path):
    path = save(
        tmp_path, 'e = Einsum<equation="ij,jk->ik">(a, b) y = MatMul(x, e)', a=normal(5, 2), b=normal(2, 3)
    )
    assert [node.op.type for node in read_checkpoint(path).graph.nodes] == ["Linear"]


# A file is only data.

LOOP = f"""{STEM} m = ReduceMax<keepdims=0>(c) go = Greater(m, low)
    y = Loop<body = b (int64 i, bool again, float a) => (bool more, float b) {{ more = Identity(again) b = Neg(a) }}>
        (, go, c)"""


def test_a_loop_that_never_ends_loads_and_fails_only_its_own_request(tmp_path, monkeypatch):
    monkeypatch.setattr(batch_trial, "TRIAL_SECONDS", 0.02)
    loaded = convserve.load(save(tmp_path, LOOP, IMAGE, **WEIGHTS, low=0.0), "cpu")

    def endless():
        with deadline.at(monotonic() + 0.1):
            loaded.run({"x": PIXELS})

    with ThreadPoolExecutor(1) as pool:
        stuck = pool.submit(endless)
        assert not loaded.run({"x": 0 * PIXELS})["y"].any()
        with pytest.raises(TimeoutError):
            stuck.result()


IN_A_BRANCH = """a = ArgMax<axis=1>(c) k = ReduceMax<keepdims=0>(a) go = Greater(k, low)
    y = If<else_branch = e () => (float q) { q = Abs(c) }, then_branch = t () => (float p) {
        p = Loop<body = b (int64 i, bool on, float r) => (bool more, float s) { more = Identity(on) s = Neg(r) }>
            (, go, c) }>(go)"""

WITHOUT_NODES = (
    "go = Cast<to=9>(low) y = Loop<body = b (int64 i, bool on, float r) => (bool on, float r) { }>(, go, c)"
)


@pytest.mark.parametrize("body", [IN_A_BRANCH, WITHOUT_NODES], ids=["in a branch", "without nodes"])
def test_a_loop_is_stopped_wherever_it_is(tmp_path, monkeypatch, body):
    monkeypatch.setattr(batch_trial, "TRIAL_SECONDS", 0.02)
    path = save(tmp_path, f"{STEM} {body}", IMAGE, outputs="c y", **WEIGHTS, low=np.int64(-1))
    loaded = convserve.load(path, "cpu")
    with deadline.at(monotonic() + 0.02), pytest.raises(TimeoutError):
        loaded.run({"x": PIXELS})


def test_sizes_that_follow_from_values_get_at_most_half_the_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_host_part, "available_memory", lambda: 2**24)
    body = "k = Cast<to=7>(x) e = Expand(x, k) y = ReduceMax(e)"
    loaded = convserve.load(save(tmp_path, body, "float[1] x"), "cpu")
    with pytest.raises(InputError, match="memory"):
        loaded.run({"x": [2**21 + 64]})
    assert loaded.run({"x": [2**20]})["y"] == 2**20


def test_strings_are_served_as_tensors_and_not_read_as_scores(tmp_path):
    path = classifier(tmp_path, f"{POOLED} s = Sign(f) y = Cast<to=8>(s)", integers={"y": "string"})
    assert_cut(path, "LRN")
    with pytest.raises(InputError, match="holds strings"):
        convserve.load(path, "cpu").predict([PHOTOS[0]])


@pytest.mark.parametrize(
    ("ending", "kind", "message"),
    [
        (
            "ai.onnx.ml.ZipMap<classlabels_int64s=[0,1,2,3]>(f)",
            "seq(map(int64, float))",
            "without a final ZipMap",
        ),
        ("Optional(f)", "optional(float)", "y is of type optional"),
        ("SplitToSequence(f)", "", "y is a seq.*, not a tensor"),
    ],
)
def test_an_output_that_is_no_tensor_is_refused_by_name(tmp_path, ending, kind, message):
    network = model(f"{POOLED} y = {ending}", IMAGE, **WEIGHTS)
    network.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    network.graph.output[0].CopyFrom(onnx.parser.parse_graph(f"g () => ({kind} y) {{ }}").output[0])
    onnx.save(network, tmp_path / "model.onnx")
    with pytest.raises(ModelError, match=message):
        read_checkpoint(tmp_path)


def test_an_operator_from_a_library_is_refused_by_name(tmp_path):
    network = model(f"{STEM} [custom] y = com.example.Relu(c)", IMAGE, **WEIGHTS)
    network.opset_import.append(helper.make_opsetid("com.example", 1))
    onnx.save(network, tmp_path / "model.onnx")
    with pytest.raises(
        ModelError, match=r"operator com\.example\.Relu \(at custom\); and .* not a registered"
    ):
        read_checkpoint(tmp_path)


@pytest.mark.parametrize("location", ["inside.data", "../outside.data"])
def test_external_data_in_a_branch_is_read_only_from_beside_the_model(tmp_path, monkeypatch, location):
    (folder := tmp_path / "export").mkdir()
    network = model(f"{STEM} {BRANCHES.replace('Neg(c)', 'Add(c, inner)')}", IMAGE, **WEIGHTS, step=-1e9)
    inner = numpy_helper.from_array(np.float32([7]), "inner")
    (folder / location).write_bytes(inner.raw_data)
    onnx.external_data_helper.set_external_data(inner, location)
    inner.ClearField("raw_data")
    network.graph.node[-1].attribute[0].g.initializer.append(inner)
    (folder / "model.onnx").write_bytes(network.SerializeToString())
    if location == "inside.data":
        assert (convserve.load(folder, "cpu").run({"x": 0 * PIXELS})["y"] == 7).all()
    else:
        monkeypatch.chdir(folder)
        with pytest.raises(ModelError, match="read only from beside the model"):
            read_checkpoint(folder)


# Reports, and the commands that need a whole graph.


def test_the_reports_say_where_the_cut_is(tmp_path, capsys):
    path, photo = str(classifier(tmp_path)), tmp_path / "photo.png"
    Image.fromarray(PHOTOS[0]).save(photo)
    for command in (["summary", path], ["plan", path], ["trace", path, str(photo), "--device", "cpu"]):
        assert main(command) == 0
        assert "Cut at odd (operator LRN): 99.4% of the MACs can run on a GPU" in capsys.readouterr().out
        assert main([*command, "--json"]) == 0
        report = json.loads(capsys.readouterr().out)
        assert report.get("steps", [report])[-1]["cut"]["tensors"] == ["stem"]


def test_what_needs_every_layer_says_why_it_cannot_be_had(tmp_path, capsys):
    loaded = convserve.load(path := classifier(tmp_path), "cpu")
    why = r"onnxruntime runs it from odd on \(operator LRN\)"
    with pytest.raises(InputError, match=why):
        loaded.gradients({"x": PIXELS}, {"y": np.ones((3, 5))}, ["x"])
    with pytest.raises(InputError, match=why):
        loaded.explain(Image.fromarray(PHOTOS[0]))
    assert loaded.run({"x": PIXELS}, layers=["stem"])["stem"].shape == (3, 4, 6, 5)
    Image.fromarray(PHOTOS[0]).save(photo := tmp_path / "photo.png")
    for command in ("quantize", "adapt"):
        assert main([command, str(path), str(photo), "--output", str(tmp_path / "new")]) != 0
        assert "onnxruntime runs it from odd on" in capsys.readouterr().err


# On the kernels.


@pytest.mark.usefixtures("gpu")
def test_the_gpu_is_free_while_the_host_runs(tmp_path, monkeypatch):
    (logits,) = original_outputs(path := classifier(tmp_path), {"x": PIXELS})
    loaded = convserve.load(path, "cuda", max_batch_size=1, tune=False)
    assert_close(loaded.run({"x": PIXELS})["y"], logits, 5e-3)
    runner = runner_of(loaded)
    assert runner.plan().cut.layer == "odd"
    # Every lane's batch must be in the host's part at once, which is more than the GPU has lanes for.
    part, meeting = host_part(runner.checkpoint.graph), threading.Barrier(runner.backend.lanes, timeout=60)
    run = part.run_samples
    monkeypatch.setattr(part, "run_samples", lambda inputs: (meeting.wait(), run(inputs))[1])
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda photo: loaded.predict([Image.fromarray(photo)])[0], PHOTOS))
    np.testing.assert_allclose([result[0].score for result in results], softmax(logits).max(1), atol=5e-3)


@pytest.mark.usefixtures("gpu")
def test_an_overflow_before_the_cut_is_not_lost_on_the_host(tmp_path, caplog):
    body = (
        f"{STEM} b = Greater(c, low) n = Cast<to=1>(b) d = Conv(n, wide) g = GlobalMaxPool(d) y = Flatten(g)"
    )
    path = classifier(tmp_path, body, w=1e4 * np.ones((4, 3, 3, 3)), low=0.0, wide=normal(5, 4, 3, 3))
    with caplog.at_level(logging.WARNING):
        loaded = convserve.load(path, "cuda", tune=False, check=False, precision="fp16")
    assert "most of this model runs on the CPU" not in caplog.text
    with pytest.raises(OutputError, match="overflow of fp16"):
        loaded.predict([Image.fromarray(PHOTOS[0])])
    with pytest.raises(InputError, match=r"samples \[1\] hold NaN, or overflow"):
        loaded.run({"x": PIXELS[:2] * np.float32([0, 1]).reshape(2, 1, 1, 1)})


@pytest.mark.usefixtures("gpu")
def test_boxes_reach_the_host_in_fp32_and_a_small_share_is_warned_of(tmp_path, caplog):
    body = f"""{STEM} r = Reshape(c, rows) t = Transpose<perm=[0,2,1]>(r) a = Add(t, anchors) b = MatMul(a, corners)
        f = Floor(b) m = MatMul(f, wide) y = Identity(b) z = Identity(m)"""
    constants = {
        "rows": [0, 4, -1],
        "anchors": 3000 + normal(30, 4),
        "corners": np.eye(4),
        "wide": normal(4, 64),
    }
    path = save(tmp_path, body, IMAGE, outputs="y z", **WEIGHTS, **constants)
    with caplog.at_level(logging.WARNING):
        outputs = convserve.load(path, "cuda", max_batch_size=4, tune=False, check=False).run({"x": PIXELS})
    np.testing.assert_allclose(outputs["y"], original_outputs(path, {"x": PIXELS})[0], rtol=0, atol=0.01)
    assert "most of this model runs on the CPU, although a GPU was chosen. Cut at f" in caplog.text
