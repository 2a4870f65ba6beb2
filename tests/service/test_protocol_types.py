"""Tensors under /v2 keep their file's own types and shapes, over HTTP and gRPC alike."""

import json

import numpy as np
import onnx
import onnx.parser
import pytest

from tests.service.grpc import channels
from tests.service.servers import DTYPES, ServerThread, datatype_of, png, refusal
from tests.service.test_protocol import LENGTH, entry, infer, outputs
from tests.service.test_protocol_results import over_http

NUMBERS = {datatype: np.dtype(dtype) for datatype, dtype in DTYPES.items() if datatype != "BYTES"}
_ONNX_NAMES = {"FP16": "float16", "FP32": "float", "FP64": "double"}
_CONTENTS = {"BOOL": "bool", "INT64": "int64", "UINT64": "uint64", "FP32": "fp32", "FP64": "fp64"}


def _declared(suffix):
    return ", ".join(f"{_ONNX_NAMES.get(each, each.lower())}[N,4] {each}_{suffix}" for each in NUMBERS)


MODELS = {
    "every": f"""({_declared("in")}) => ({_declared("out")})
        {{ {" ".join(f"{each}_out = Identity({each}_in)" for each in NUMBERS)} }}""",
    "pixels": """(uint8[N,3,2,2] x) => (int64[N] best, uint8[N,3,2,2] same) {
        f = Cast<to=1>(x) pooled = GlobalAveragePool(f) means = Flatten(pooled)
        best = ArgMax<axis=1, keepdims=0>(means) same = Identity(x) }""",
    "nonzero": "(float[N,3,8,8] x) => (int64[4,K] found) { found = NonZero(x) }",
    "count": "(int64 n) => (int64[K] y) <int64 zero = {0}, int64 one = {1}> { y = Range(zero, n, one) }",
    "words": "(string[N,2] x) => (string[N,2] y) { y = Identity(x) }",
    "repeated": "(string[N,1] x) => (string[N,40] y) <int64[2] times = {1, 40}> { y = Tile(x, times) }",
    "means": "(uint8[N,3,2,2] x) => (float[N,3,1,1] y) { f = Cast<to=1>(x) y = GlobalAveragePool(f) }",
    "open": "(float[N,3,H,W] x) => (float[N,3,H,W] y) { y = Relu(x) }",
}
MODELS["sized"] = MODELS["open"]
SETTINGS = {
    "sized": {"mean": 0, "std": 1, "size": [8, 6]},
    "nonzero": {"mean": 0, "std": 1},
    "open": {"mean": 0, "std": 1, "task": "image"},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("types")
    for name, text in MODELS.items():
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> model {text}')
        onnx.save(model, folder / f"{name}.onnx")
    for name, settings in SETTINGS.items():
        (folder / f"{name}.convserve.json").write_text(json.dumps(settings))
    with ServerThread(*folder.glob("*.onnx"), grpc_port=0, max_batch_size=2, max_reply_mb=4) as server:
        yield server


def as_json(server, model, **arrays):
    """The outputs, or the sentence of a refusal."""
    reply = infer(server, model, {"inputs": [entry(name, x) for name, x in arrays.items()]})
    return outputs(reply) if reply.is_success else reply.json()["error"]


def as_binary(server, model, **arrays):
    request = {"inputs": [entry(name, x, True) for name, x in arrays.items()]}
    request["parameters"] = {"binary_data_output": True}
    reply = infer(server, model, request, b"".join(x.tobytes() for x in arrays.values()))
    return outputs(reply) if reply.is_success else reply.json()["error"]


def _called(server, fields):
    with channels.Client(server) as client:
        call = client.infer(fields)
        return call.details() if call.exception() else channels.outputs(call)


def as_raw_contents(server, model, **arrays):
    return _called(server, channels.tensors(model, **arrays))


def as_contents(server, model, **arrays):
    """FP16 has no list of its own, and goes as FP32."""
    inputs = []
    for name, x in arrays.items():
        datatype = datatype_of(x).replace("FP16", "FP32")
        field = _CONTENTS.get(datatype, "uint" if x.dtype.kind == "u" else "int")
        contents = {f"{field}_contents": x.ravel().tolist()}
        inputs.append({"name": name, "datatype": datatype, "shape": x.shape, "contents": contents})
    return _called(server, {"model_name": model, "inputs": inputs})


@pytest.fixture(params=[as_json, as_binary, as_raw_contents, as_contents])
def send(request, server):
    return lambda model, **arrays: request.param(server, model, **arrays)


def extremes(dtype, rows):
    if dtype.kind == "b":
        return np.tile([True, False, False, True], (rows, 1))
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    third = 1 / 3 if dtype.kind == "f" else limits.max // 3
    return np.tile(np.array([limits.min, limits.max, third, 1], dtype), (rows, 1))


def test_every_type_comes_back_to_the_bit(send):
    found = send("every", **{f"{name}_in": extremes(dtype, 3) for name, dtype in NUMBERS.items()})
    for name, dtype in NUMBERS.items():
        np.testing.assert_array_equal(found[f"{name}_out"], extremes(dtype, 3), strict=True)


def test_a_long_json_array_keeps_large_integers(server):
    arrays = {f"{name}_in": extremes(dtype, 400) for name, dtype in NUMBERS.items()}
    found = as_json(server, "every", **arrays)
    for name in ("INT64", "UINT64"):
        np.testing.assert_array_equal(found[f"{name}_out"], arrays[f"{name}_in"], strict=True)


@pytest.mark.parametrize(
    ("datatype", "value"), [("INT64", 2**63), ("UINT64", -1), ("INT64", 0.5), ("INT8", 128), ("BOOL", 2)]
)
def test_a_value_beyond_its_declared_type_is_refused(server, datatype, value):
    inputs = [entry(f"{name}_in", extremes(dtype, 1)) for name, dtype in NUMBERS.items()]
    inputs[list(NUMBERS).index(datatype)]["data"][0] = value
    assert "not a whole number from" in refusal(infer(server, "every", {"inputs": inputs}), 400)


def test_the_metadata_and_the_config_declare_types_and_open_axes(server):
    def declared(model):
        metadata = server.get(f"/v2/models/{model}").json()
        tensors = [
            each
            for each in metadata["inputs"] + metadata["outputs"]
            if each["name"] not in ("image", "result")
        ]
        config = server.get(f"/v2/models/{model}/config").json()
        with channels.Client(server) as client:
            assert client.call("ModelConfig", name=model).config.max_batch_size == config["max_batch_size"]
        return (
            [(each["datatype"], each["shape"]) for each in tensors],
            [(each["data_type"], each["dims"]) for each in config["input"] + config["output"]],
            config["max_batch_size"],
        )

    assert declared("pixels") == (
        [("UINT8", [-1, 3, 2, 2]), ("INT64", [-1]), ("UINT8", [-1, 3, 2, 2])],
        [("TYPE_UINT8", [3, 2, 2]), ("TYPE_INT64", []), ("TYPE_UINT8", [3, 2, 2])],
        2,
    )
    assert declared("count") == (
        [("INT64", []), ("INT64", [-1])],
        [("TYPE_INT64", []), ("TYPE_INT64", [-1])],
        0,
    )
    assert declared("open")[0] == [("FP32", [-1, 3, -1, -1])] * 2
    assert declared("sized")[0] == [("FP32", [-1, 3, 8, 6])] * 2
    assert declared("words")[1][0][0] == "TYPE_STRING"
    assert [datatype for datatype, _ in declared("every")[0]] == list(NUMBERS) * 2


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float16])
def test_an_input_of_integers_still_takes_floats(send, dtype):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 3, 2, 2), np.uint8)
    found = send("pixels", x=pixels.astype(dtype))
    np.testing.assert_array_equal(found["same"], pixels, strict=True)
    np.testing.assert_array_equal(found["best"], pixels.sum((2, 3)).argmax(1), strict=True)


def test_pixels_that_the_file_only_casts_may_be_any_floats(send):
    """A client's own bicubic resize gives fractions, and overshoots."""
    pixels = np.linspace(-3.3, 258.4, 12, dtype=np.float32).reshape(1, 3, 2, 2)
    np.testing.assert_allclose(send("means", x=pixels)["y"], pixels.mean((2, 3), keepdims=True), rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_a_body_without_json_has_the_inputs_own_type_or_fp32(server, dtype):
    pixels = np.arange(12, dtype=dtype).reshape(1, 3, 2, 2)
    reply = server.post("/v2/models/pixels/infer", content=pixels.tobytes(), headers={LENGTH: "0"})
    np.testing.assert_array_equal(outputs(reply)["same"], pixels)


def test_integers_can_be_classified(server):
    wanted = [{"name": "same", "parameters": {"classification": 2}}]
    request = {"inputs": [entry("x", np.arange(12, dtype=np.uint8).reshape(1, 3, 2, 2))], "outputs": wanted}
    assert outputs(infer(server, "pixels", request))["same"].tolist() == [["11.000000:11", "10.000000:10"]]


@pytest.mark.parametrize("count", [0, 5])
def test_a_shape_may_depend_on_the_data(send, count):
    np.testing.assert_array_equal(send("count", n=np.array(count))["y"], np.arange(count), strict=True)
    x = np.zeros((3, 3, 8, 8), np.float32)
    x.flat[: 100 * count : 100] = 1
    np.testing.assert_array_equal(send("nonzero", x=x)["found"], np.stack(x.nonzero()), strict=True)


def test_an_output_of_unforeseen_size_counts_against_the_replys_budget(send):
    assert "over the limit of 4 MB" in send("count", n=np.array(200_000))


def test_strings_count_against_the_replys_budget_by_their_length(server):
    assert as_json(server, "repeated", x=np.array([["short"]], object))["y"].tolist() == [["short"] * 40]
    assert "over the limit of 4 MB" in as_json(server, "repeated", x=np.array([["long" * 10_000]], object))


def test_outputs_without_a_batch_axis_are_for_one_photo(server):
    assert over_http(server, "nonzero", [], [png()])["found"].shape[0] == 4
    assert "send one photo" in over_http(server, "nonzero", [], [png()] * 2)


def test_tensors_may_have_any_size_that_the_file_allows(server, send):
    for model, shape in [("open", (3, 3, 5, 11)), ("sized", (1, 3, 20, 2))]:
        x = channels.random(*shape)
        np.testing.assert_array_equal(send(model, x=x)["y"], np.maximum(x, 0), strict=True)
    assert "must have shape" in send("open", x=channels.random(1, 2, 8, 8))


def test_a_larger_tensors_reply_is_refused_before_the_work(server):
    runs = server.metric("convserve_batch_size_count")
    assert "over the limit of 4 MB" in as_binary(server, "open", x=np.zeros((1, 3, 400, 400), np.uint8))
    assert server.metric("convserve_batch_size_count") == runs


def test_strings_are_text_in_json(server):
    words = np.array([["größe", ""], ["a", "longer one"]], object)
    assert as_json(server, "words", x=words)["y"].tolist() == words.tolist()
    assert "must be BYTES" in as_json(server, "words", x=np.zeros((1, 2)))
    contents = {"bytes_contents": [b"\xff", b""]}
    inputs = [{"name": "x", "datatype": "BYTES", "shape": [1, 2], "contents": contents}]
    assert "not UTF-8" in _called(server, {"model_name": "words", "inputs": inputs})
