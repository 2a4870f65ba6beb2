import numpy as np
import onnx
import pytest

import convserve
from convserve import ModelError
from convserve.engine.reports.summary import summarize
from convserve.models.formats.readers import read_checkpoint
from tests.models.accuracy import assert_close
from tests.models.onnx.files import assert_cut, assert_matches_original, model, normal, original_outputs, save

NUMBERS = {"zero": 0.0, "half": 0.5, "one": 1.0, "two": 2.0, "three": 3.0, "six": 6.0}
CONV = {"w": normal(4, 4, 3, 3)}


def layers(path, input_size=None):
    """The types of a file's layers, once it has been seen to compute what onnxruntime does."""
    graph = read_checkpoint(path, input_size).graph
    assert_matches_original(graph, path)
    return [node.op.type for node in graph.nodes]


def refusal(path, input_size=None):
    with pytest.raises(ModelError) as caught:
        read_checkpoint(path, input_size)
    return str(caught.value)


@pytest.mark.parametrize(
    ("expected", "body"),
    [
        ("Hardswish", "a = Add(x, three) b = Clip(a, zero, six) c = Mul(x, b) y = Div(c, six)"),
        ("Hardswish", "a = Add(three, x) b = Clip(a, zero, six) c = Div(b, six) y = Mul(c, x)"),
        ("Hardswish", "a = HardSigmoid<alpha=0.1666667>(x) y = Mul(x, a)"),
        ("Hardsigmoid", "a = Add(x, three) b = Relu(a) c = Min(b, six) y = Div(c, six)"),
        ("ReLU6", "a = Max(x, zero) y = Min(a, six)"),
        ("SiLU", "a = Sigmoid(x) y = Mul(a, x)"),
        ("Mish", "a = Softplus(x) b = Tanh(a) y = Mul(x, b)"),
        ("GELU", "r = Sqrt(two) a = Div(x, r) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)"),
        (
            "GELUTanh",
            "a = Mul(x, x) b = Mul(a, x) c = Mul(b, cubic) d = Add(x, c) e = Mul(root, d) f = Tanh(e) "
            "g = Add(one, f) h = Mul(half, x) y = Mul(h, g)",
        ),
    ],
)
def test_a_spelled_out_activation_becomes_one_layer(tmp_path, expected, body):
    assert layers(save(tmp_path, body, **NUMBERS, cubic=0.044715, root=0.7978845608)) == [expected]


@pytest.mark.parametrize(
    "body",
    [
        "a = HardSigmoid<alpha=0.1667>(x) y = Mul(x, a)",
        "a = Sigmoid(x) b = Mul(a, x) y = Min(b, million)",
        "a = Sigmoid(x) b = Mul(a, x) y = Mul(b, nearly_ones)",
        "a = Relu(x) b = Sigmoid(a) y = Mul(b, x)",
    ],
)
def test_what_only_resembles_an_activation_keeps_its_last_step(tmp_path, body):
    path = save(tmp_path, body, million=1e6, nearly_ones=[1.0, 1.0, 1.0, 1.0, 2.0])
    assert layers(path)[-1] in ("Mul", "Min")


def test_a_step_of_an_activation_that_is_also_an_output_survives(tmp_path):
    assert layers(save(tmp_path, "a = Sigmoid(x) y = Mul(a, x)", outputs="y a")) == ["Sigmoid", "SiLU"]


@pytest.mark.parametrize(
    ("expected", "body", "constants"),
    [
        (["Conv2D"], "c = Conv(x, w) r = Reshape(b, s) y = Add(c, r)", {"b": normal(4), "s": [1, -1, 1, 1]}),
        (["Conv2D", "Add"], "c = Conv(x, w) y = Add(c, b)", {"b": normal(4, 1)}),  # along the height
        (["Conv2D", "Add", "Mul"], "c = Conv(x, w) a = Add(c, b) y = Mul(a, c)", {"b": normal(4, 1, 1)}),
        (["Linear"], "m = MatMul(x, v) y = Add(b, m)", {"v": normal(5, 2), "b": normal(2)}),
        (["Conv2D"], "p = Pad(x, s) y = Conv<pads=[1,0,0,2]>(p, w)", {"s": [0, 0, 0, 1, 0, 0, 2, 3]}),
        (["Pad", "Conv2D"], "p = Pad(x, s, v) y = Conv(p, w)", {"s": [0, 0, 1, 1] * 2, "v": 1.0}),
        (["Slice", "Pad"], "y = Pad(x, s)", {"s": [0, 0, -1, 1, 0, 0, 2, -2]}),
        (["AdaptiveAvgPool2D", "Reshape"], "y = ReduceMean<axes=[-1,-2], keepdims=0>(x)", {}),
        (["AdaptiveAvgPool2D"], "y = AveragePool<kernel_shape=[6,5]>(x)", {}),
        (
            ["AdaptiveAvgPool2D", "Mul"],
            "g = GlobalAveragePool(x) s = Shape(x) e = Expand(g, s) y = Mul(e, x)",
            {},
        ),
        (["Slice", "Reshape"], "y = Gather<axis=1>(x, i)", {"i": -1}),
        (
            ["Reshape", "Slice", "Slice", "Slice", "Concat", "Reshape"],
            "f = Flatten(x) y = Gather<axis=1>(f, i)",
            {"i": np.arange(3)[:, None] + np.arange(0, 117, 2)},
        ),
        (
            ["Mul", "ReduceMean", "Mul", "Sqrt", "Clip", "Div"],
            "r = LpNormalization<axis=1>(x) y = Identity(r)",
            {},
        ),
        (
            ["LayerNorm"],
            "m = ReduceMean<axes=[1]>(x) d = Sub(x, m) p = Pow(d, two) v = ReduceMean<axes=[1]>(p) "
            "e = Add(v, half) s = Sqrt(e) n = Div(d, s) t = Mul(g, n) y = Add(t, b)",
            {"g": normal(4, 1, 1), "b": normal(1, 4, 1, 1)},
        ),
    ],
)
def test_layers_are_restored_where_that_is_exact(tmp_path, expected, body, constants):
    assert layers(save(tmp_path, body, **CONV, **NUMBERS, **constants)) == expected


@pytest.mark.parametrize(
    "body",
    [
        "y = Conv<pads=[2,1], strides=[2], dilations=[2], group=2>(x, w, b)",
        'y = Conv<auto_pad="SAME_LOWER", strides=[2], group=2>(x, w)',
        "y = ConvTranspose<pads=[1,0], strides=[3], output_padding=[2]>(x, w)",
        "y = AveragePool<kernel_shape=[3], pads=[1,0], strides=[2]>(x)",
    ],
)
def test_a_window_slides_along_a_sequence_too(tmp_path, body):
    assert len(layers(save(tmp_path, body, "float[N,4,9] x", w=normal(4, 2, 3), b=normal(4)))) == 3


GROUP_NORM = """g = Reshape(x, groups) n = InstanceNormalization(g, ones, zeros) s = Shape(x) r = Reshape(n, s)
    m = Mul(r, c) y = Add(m, d)"""
NORMS = {
    "groups": [0, 2, -1],
    "ones": [1.0] * 2,
    "zeros": [0.0] * 2,
    "c": normal(4, 1, 1),
    "d": normal(1, 4, 1, 1),
}


@pytest.mark.parametrize(
    ("body", "constants", "count"),
    [
        ('y = Resize<mode="cubic">(x, , s)', {"s": [1.0, 1.0, 2.0, 2.0]}, 0),
        ("y = InstanceNormalization(x, a, b)", {"a": normal(4), "b": normal(5)[:4]}, 8),
        (GROUP_NORM, NORMS, 8),
    ],
)
def test_only_trained_arrays_count_as_parameters(tmp_path, body, constants, count):
    graph = read_checkpoint(path := save(tmp_path, body, **constants)).graph
    assert_matches_original(graph, path)
    assert summarize(graph).total_params == count


@pytest.mark.usefixtures("gpu")
def test_the_ops_without_trained_arrays_run_on_the_kernels(tmp_path):
    body = f'{GROUP_NORM} z = Resize<mode="cubic">(y, , scales)'
    path = save(tmp_path, body, outputs="z", **NORMS, scales=[1.0, 1.0, 2.0, 2.0])
    feeds = {"x": normal(3, 4, 6, 5)}
    actual = convserve.load(path, "cuda", tune=False, check=False).run(feeds)["z"]
    assert_close(actual.reshape(3, -1), original_outputs(path, feeds)[0].reshape(3, -1), 5e-3)


FLATTEN = "s = Shape(x) n = Slice(s, i0, i1) t = Concat<axis=0>(n, rest) y = Reshape(x, t)"
AS_STRIDED = """f = Reshape(x, rest) s = Size(x) r = Range(nought, s, step) t = Shape(x) i = Reshape(r, t)
    y = Gather(f, i)"""
SQUEEZE = """g = GlobalMaxPool(x) s = Shape<start=3>(g) c = Equal(s, i1)
    y = If<then_branch = a () => (float p) { p = Squeeze(g, rest) },
           else_branch = b () => (float q) { q = Det(g) }>(c)"""
INDICES = {"i0": [0], "i1": [1], "rest": [-1], "nought": 0, "step": 1}


@pytest.mark.parametrize("batch", ["N", "1"])
def test_arithmetic_on_shapes_is_folded(tmp_path, batch):
    inputs = f"float[{batch},4,6,5] x"
    assert layers(save(tmp_path, FLATTEN, inputs, **INDICES)) == ["Reshape"]
    assert layers(save(tmp_path, AS_STRIDED, inputs, **INDICES)) == []
    assert layers(save(tmp_path, SQUEEZE, inputs, **INDICES)) == ["AdaptiveMaxPool2D", "Reshape"]


def test_a_file_exported_at_batch_1_still_batches(tmp_path):
    body = "r = Resize(x, , , sizes) y = Reshape(r, s)"
    assert layers(save(tmp_path, body, "float[1,4,6,5] x", sizes=[1, 4, 3, 7], s=[1, -1])) == [
        "Resize",
        "Reshape",
    ]


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ("y = Reshape(x, s)", {"s": [1, -1]}),
        ("y = Reshape(x, s)", {"s": [-1, 30]}),
        ("y = Reshape(x, s)", {"s": [-1]}),
        ("f = Reshape(x, s) y = Relu(f)", {"s": [-1]}),
        ("f = Reshape(x, s) y = Gather(f, i)", {"s": [-1], "i": np.arange(120)[None]}),
        ("y = Transpose<perm=[1,0,2,3]>(x)", {}),
        ("y = Softmax<axis=0>(x)", {}),
        ("y = ReduceMean(x)", {}),
        ("y = Concat<axis=0>(x, x)", {}),
        ("y = Slice(x, a, b)", {"a": [0], "b": [16]}),
        ("y = Gather(x, i)", {"i": [0]}),
        ("g = GlobalMaxPool(x) y = Squeeze(g)", {}),
        ("y = Add(x, c)", {"c": normal(2, 1, 1, 1)}),
        ("y = Add(x, c)", {"c": normal(1, 1, 1, 1, 1)}),
        ("m = ReduceMean<axes=[1], keepdims=0>(x) t = Transpose<perm=[1,0,2]>(m) y = Relu(t)", {}),
        ("s = Shape<end=1>(x) n = Cast<to=1>(s) y = Div(x, n)", {}),
    ],
)
def test_a_file_that_mixes_or_moves_the_batch_runs_each_request_whole(tmp_path, body, constants):
    path = save(tmp_path, body, **constants)
    assert_cut(path, "batch", {"x": normal(6, 4, 6, 5)[: 2 if "Add(x, c" in body else 6]})
    assert not read_checkpoint(path).signature.batched


def test_softmax_ran_over_all_later_axes_before_opset_13(tmp_path):
    assert layers(save(tmp_path, "y = Softmax<axis=2>(x)", opset=11)) == ["Reshape", "Softmax", "Reshape"]


def test_split_took_its_count_from_its_outputs_before_opset_18(tmp_path):
    assert layers(save(tmp_path, "y, z = Split<axis=2>(x)", outputs="y z", opset=11)) == ["Slice", "Slice"]


def test_inputs_and_outputs_keep_their_names_and_order(tmp_path):
    path = save(tmp_path, "z = Sub(b, a) y = Identity(z)", "float[N,3] b, float[N,1] a", outputs="z y")
    graph = read_checkpoint(path).graph
    assert ([x.name for x in graph.inputs], list(graph.outputs)) == (["b", "a"], ["z", "y"])
    assert_matches_original(graph, path)


def test_a_tied_weight_counts_once(tmp_path):
    path = save(tmp_path, "a = MatMul(x, w) t = Transpose(w) y = MatMul(a, t)", w=normal(5, 2))
    assert summarize(read_checkpoint(path).graph).total_params == 10


def test_open_sizes_come_from_the_input_size(tmp_path):
    path = save(tmp_path, "y = Conv(x, w)", "float[N,4,H,W] x", **CONV)
    assert read_checkpoint(path).graph.outputs["y"].shape == (1, 4, 222, 222)  # for tensors, any size will do
    assert read_checkpoint(path, (4, 9, 7)).graph.outputs["y"].shape == (1, 4, 7, 5)
    assert "the input size is 3,9,7, but the file fixes it at 4,9,7" in refusal(path, (3, 9, 7))
    path.with_name("model.convserve.json").write_text('{"mean": 0, "std": 1}')
    assert "[batch, 4, ?, ?], with sizes left open: give them, as in --input-size 4,224,224" in refusal(path)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"body": "y = Mine(x)", "opset": 9}, "No Op registered for Mine"),
        (
            {"body": "y = Conv(x, w)", "w": normal(2, 3, 1, 1)},
            "unsupported: Conv, because its weight has shape",
        ),
        ({"body": "y = Relu(z)"}, "tensor z is used before anything computes it"),
        ({"body": "c = ConstantOfShape(s) y = Add(x, c)", "s": [10**6, 10**6]}, "too large"),
        ({"body": "y = Pad(x, p)", "p": [0, 0, 10**6, 10**6] * 2}, "too large"),
        ({"body": "y = MatMul(x, w)", "w": [[np.nan]] * 5}, "a weight of layer y holds NaN or infinity"),
    ],
)
def test_other_refusals_name_the_cause(tmp_path, options, complaint):
    assert complaint in refusal(save(tmp_path, **options))


def test_local_functions_are_inlined(tmp_path):
    text = """<ir_version: 8, opset_import: ["": 17, "mine": 1]>
        test (float[N,5] x) => (float[N,5] y) { y = mine.Act(x) }
        <domain: "mine", opset_import: ["": 17]> Act (a) => (b) { s = Sigmoid(a) b = Mul(a, s) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    assert layers(tmp_path / "model.onnx") == ["SiLU"]


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "export" / "model.onnx"
    path.parent.mkdir()
    network = model("y = Conv(x, w, b)", **CONV, b=normal(4))
    onnx.save(network, path, save_as_external_data=True, location="model.onnx.data", size_threshold=0)
    return path


def test_external_data_is_read_from_beside_the_file(external):
    assert layers(external) == ["Conv2D"]


def test_external_data_may_be_linked_as_the_model_is(external, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for file in external.parent.iterdir():
        (snapshot / file.name).symlink_to(file)
    assert_matches_original(read_checkpoint(snapshot).graph, external)


@pytest.mark.parametrize("how", ["parent", "absolute", "link"])
def test_external_data_elsewhere_is_refused(external, tmp_path, how):
    moved = external.with_name("model.onnx.data").rename(tmp_path / "moved.data")
    external.with_name("link").symlink_to(moved)
    network = onnx.load(external, load_external_data=False)
    for tensor in network.graph.initializer:
        tensor.external_data[0].value = {"parent": "../moved.data", "absolute": str(moved), "link": "link"}[
            how
        ]
    external.write_bytes(network.SerializeToString())
    assert "read only from beside the model" in refusal(external)


def test_missing_or_cut_off_external_data_is_named(external):
    data = external.with_name("model.onnx.data")
    data.write_bytes(data.read_bytes()[:-1])
    assert "'model.onnx.data', which holds its weights, is cut off" in refusal(external)
    data.unlink()
    assert "'model.onnx.data', which is not beside it" in refusal(external)


@pytest.mark.parametrize("keep", [0, 100])
def test_a_cut_off_file_is_refused(tmp_path, keep):
    path = save(tmp_path, "y = Conv(x, w)", **CONV)
    path.write_bytes(path.read_bytes()[:keep])
    assert "is cut off or is not an ONNX model" in refusal(path)


def test_a_folder_stands_for_its_one_model(tmp_path):
    path = save(tmp_path, "y = Relu(x)")
    assert read_checkpoint(tmp_path).format == "onnx"
    path.with_name("other.onnx").write_bytes(path.read_bytes())
    assert "several models: name one of model.onnx, other.onnx" in refusal(tmp_path)
