"""The Open Inference Protocol, on the wire. test_clients.py has the real clients."""

import gzip
import json
import re

import numpy as np
import pytest

from convserve.service.front_end.http.v2.schemas import InferReply
from tests.service.servers import DTYPES, ServerThread, datatype_of, from_raw, refusal

LENGTH = "Inference-Header-Content-Length"


@pytest.fixture(scope="module")
def server(tiny, pair):
    with ServerThread(tiny, pair, max_batch_size=4) as server:
        yield server


def random(*shape, seed=0, datatype="FP32"):
    return np.random.default_rng(seed).normal(size=shape).astype(DTYPES[datatype])


def entry(name, tensor, binary=False):
    datatype = datatype_of(tensor)
    carried = (
        {"parameters": {"binary_data_size": tensor.nbytes}} if binary else {"data": tensor.ravel().tolist()}
    )
    return {"name": name, "datatype": datatype, "shape": tensor.shape, **carried}


def infer(server, model, request, binary=None, **headers):
    body = json.dumps(request).encode()
    if binary is not None:
        headers, body = {LENGTH: str(len(body)), **headers}, body + binary
    return server.post(f"/v2/models/{model}/infer", content=body, headers=headers)


def outputs(reply):
    assert reply.status_code == 200, reply.text
    length = int(reply.headers.get(LENGTH, len(reply.content)))
    document, binary = InferReply.model_validate_json(reply.content[:length]), reply.content[length:]
    found = {}
    for output in document.outputs:
        values = output.data
        if output.parameters:
            blob, binary = (
                binary[: output.parameters.binary_data_size],
                binary[output.parameters.binary_data_size :],
            )
            values = from_raw(blob, output.datatype)
        found[output.name] = np.array(values, DTYPES[output.datatype]).reshape(output.shape)
    assert not binary
    return found


def test_health_and_metadata_have_the_bodies_that_clients_read(server):
    assert server.get("/v2/health/live").json() == {"live": True}
    assert server.get("/v2/health/ready").json() == {"ready": True}
    assert "binary_tensor_data" in server.get("/v2").json()["extensions"]
    for model in ("/v2/models/tiny", "/v2/models/tiny/versions/1"):
        assert server.get(f"{model}/ready").json() == {"name": "tiny", "ready": True}
        assert server.get(model).json() == {
            "name": "tiny",
            "versions": ["1"],
            "platform": "convserve",
            "inputs": [
                {"name": "input", "datatype": "FP32", "shape": [-1, 3, 32, 32]},
                {"name": "image", "datatype": "BYTES", "shape": [-1]},
            ],
            "outputs": [
                {"name": "logits", "datatype": "FP32", "shape": [-1, 10]},
                {"name": "result", "datatype": "BYTES", "shape": [-1]},
            ],
        }
        config = server.get(f"{model}/config").json()
        assert config["max_batch_size"] == 4
        assert config["input"] == [
            {"name": "input", "data_type": "TYPE_FP32", "dims": [3, 32, 32], "format": "FORMAT_NCHW"}
        ]
    assert "version" in refusal(server.get("/v2/models/tiny/versions/2"), 404)
    assert "other" in refusal(server.get("/v2/models/other/ready"), 404)


@pytest.mark.parametrize("rows", [1, 4, 11])
@pytest.mark.parametrize("datatype", ["FP32", "FP16"])
@pytest.mark.parametrize("binary", [False, True], ids=["json", "binary"])
def test_any_batch_gives_the_librarys_logits(server, library, rows, datatype, binary):
    tensor = random(rows, 3, 32, 32, datatype=datatype)
    request = {"inputs": [entry("input", tensor, binary)], "parameters": {"binary_data_output": binary}}
    reply = infer(server, "tiny", request, tensor.tobytes() if binary else None)
    assert (LENGTH in reply.headers) == binary
    assert outputs(reply).keys() == {"logits"}
    np.testing.assert_allclose(outputs(reply)["logits"], library.run({"input": tensor})["logits"], atol=1e-4)


def test_inputs_and_outputs_may_each_be_binary_or_json_and_in_any_order(server):
    a, b = random(5, 2, 3), random(5, 2, 3, seed=1, datatype="FP16")
    wanted = [{"name": "product", "parameters": {"binary_data": True}}, {"name": "sum"}]
    for inputs, binary in [
        ([entry("b", b, True), entry("a", a, True)], b.tobytes() + a.tobytes()),
        ([entry("a", a) | {"data": a.tolist()}, entry("b", b, True)], b.tobytes()),
    ]:
        found = outputs(infer(server, "pair", {"inputs": inputs, "outputs": wanted}, binary))
        assert list(found) == ["product", "sum"]
        np.testing.assert_array_equal(found["sum"], a + b)
        np.testing.assert_array_equal(found["product"], a * b)


def test_a_reply_echoes_the_id_and_holds_only_what_was_asked_for(server):
    a = random(1000, 2, 3)
    request = {"id": "é<1>", "inputs": [entry("a", a), entry("b", a)], "outputs": [{"name": "sum"}]}
    reply = infer(server, "pair/versions/1", request)
    assert reply.json() | {"outputs": 0} == {
        "model_name": "pair",
        "model_version": "1",
        "id": "é<1>",
        "outputs": 0,
    }
    assert outputs(reply).keys() == {"sum"}
    np.testing.assert_array_equal(outputs(reply)["sum"], a + a)


@pytest.mark.parametrize("binary", [False, True], ids=["json", "binary"])
@pytest.mark.parametrize("count", [3, 99])
def test_classification_gives_raw_values_best_first(server, library, binary, count):
    tensor = random(2, 3, 32, 32)
    wanted = [{"name": "logits", "parameters": {"classification": count, "binary_data": binary}}]
    found = outputs(infer(server, "tiny", {"inputs": [entry("input", tensor)], "outputs": wanted}))["logits"]
    assert found.shape == (2, min(count, 10))
    for texts, logits in zip(found, library.run({"input": tensor})["logits"], strict=True):
        best = np.argsort(-logits)[:count]
        assert [int(text.split(":")[1]) for text in texts] == best.tolist()
        np.testing.assert_allclose([float(text.split(":")[0]) for text in texts], logits[best], atol=1e-4)


@pytest.mark.parametrize(
    ("accepted", "used"),
    [
        ("gzip", "gzip"),
        ("deflate", "deflate"),
        ("gzip;q=0.5, deflate", "deflate"),
        ("gzip;q=0", None),
        ("br", None),
    ],
)
def test_compression_covers_the_whole_body_in_both_directions(server, accepted, used):
    a = random(2, 2, 3)
    request = {"inputs": [entry("a", a, True), entry("b", a)], "parameters": {"binary_data_output": True}}
    head = json.dumps(request).encode()
    headers = {LENGTH: str(len(head)), "Content-Encoding": "gzip", "Accept-Encoding": accepted}
    reply = server.post("/v2/models/pair/infer", content=gzip.compress(head + a.tobytes()), headers=headers)
    assert reply.headers.get("Content-Encoding") == used
    np.testing.assert_array_equal(outputs(reply)["product"], a * a)


ONES = np.ones((1, 2, 3), np.float32)
A, B = entry("a", ONES), entry("b", ONES)
BAD_INPUTS = {
    "missing input": ([A], r"takes the inputs \['a', 'b'\]"),
    "unknown input": ([A, B, A | {"name": "c"}], "takes the inputs"),
    "input twice": ([A, B, A], "twice"),
    "no batch axis": ([A | {"shape": [2, 3]}, B], r"\[batch, 2, 3\]"),
    "no shape at all": ([A | {"shape": []}, B], r"\[batch, 2, 3\]"),
    "empty batch": ([A | {"shape": [0, 2, 3]}, B], r"\[batch, 2, 3\]"),
    "negative size": ([A | {"shape": [-1, 2, 3]}, B], "inputs.0.shape.0"),
    "huge size": ([A | {"shape": [1, 2**62, 2**62]}, B], "impossible shape"),
    "two batch sizes": ([entry("a", np.ones((2, 2, 3), np.float32)), B], "one batch size"),
    "datatype": ([A | {"datatype": "INT4"}, B], "'FP32', 'FP64' or 'BYTES'"),
    "too few values": ([A | {"data": [1]}, B], "takes 6 values"),
    "transposed values": ([A | {"data": [[[1, 2], [3, 4], [5, 6]]]}, B], r"has shape \[1, 3, 2\]"),
    "ragged values": ([A | {"data": [[1], 2]}, B], "regular array"),
    "text": ([A | {"data": ["x"] * 6}, B], "regular array"),
    "objects": ([A | {"data": [{}] * 6}, B], "regular array"),
    "null": ([A | {"data": [None] * 6}, B], "finite"),
    "beyond FP16": ([A | {"datatype": "FP16", "data": [1e5] * 6}, B], "finite FP16"),
    "NaN": ([A | {"data": [float("nan")] * 6}, B], "not valid JSON"),
    "no data": ([A | {"data": None}, B], "either data or"),
    "no binary part": ([entry("a", ONES, True), B], "only 0 follow"),
}


@pytest.mark.parametrize(("inputs", "complaint"), BAD_INPUTS.values(), ids=BAD_INPUTS)
def test_a_bad_input_is_named(server, inputs, complaint):
    assert re.search(complaint, refusal(infer(server, "pair", {"inputs": inputs}), 400))


def test_bad_framing_and_outputs_are_named(server):
    binary = {"inputs": [entry("a", ONES, True), B]}
    wrong_size = {"inputs": [entry("a", ONES, True) | {"datatype": "FP16"}, B]}
    for reply, complaint in [
        (infer(server, "pair", binary, bytes(25)), "1 bytes after"),
        (infer(server, "pair", binary, (ONES * np.inf).tobytes()), "finite"),
        (infer(server, "pair", wrong_size, bytes(24)), "takes 12 bytes"),
        (infer(server, "pair", binary, bytes(24), **{LENGTH: "-1"}), LENGTH),
        (infer(server, "pair", binary, bytes(24), **{LENGTH: "99999"}), LENGTH),
        (infer(server, "pair", []), "the request: should be a valid dictionary"),
        (infer(server, "pair", {"inputs": [A, B], "outputs": [{"name": "a"}]}), "['sum', 'product']"),
        (infer(server, "pair", {"inputs": [A, B], "outputs": [{"name": "sum"}] * 2}), "twice"),
    ]:
        assert complaint in refusal(reply, 400)


@pytest.mark.parametrize("binary", [False, True], ids=["json", "binary"])
def test_a_non_finite_output_is_an_error(server, binary):
    inputs = [entry("a", ONES * 1e30), entry("b", ONES * 1e30)]
    reply = infer(server, "pair", {"inputs": inputs, "parameters": {"binary_data_output": binary}})
    assert "output product is non-finite" in refusal(reply, 422)


def test_statistics_count_rows_runs_and_requests(pair):
    with ServerThread(pair, max_batch_size=4) as server:
        rows = np.ones((7, 2, 3), np.float32)
        assert infer(server, "pair", {"inputs": [entry("a", rows), entry("b", rows)]}).status_code == 200
        assert infer(server, "pair", {"inputs": [A]}).status_code == 400
        (stats,) = server.get("/v2/models/stats").json()["model_stats"]
        assert server.get("/v2/models/pair/stats").json() == {"model_stats": [stats]}
    assert (stats["inference_count"], stats["execution_count"]) == (7, 2)
    assert [batch["batch_size"] for batch in stats["batch_stats"]] == [3, 4]
    assert {name: duration["count"] for name, duration in stats["inference_stats"].items()} == {
        **dict.fromkeys(["success", "fail", "queue", "compute_input", "compute_infer", "compute_output"], 1),
        **dict.fromkeys(["cache_hit", "cache_miss"], 0),
    }
    assert 0 < stats["inference_stats"]["compute_infer"]["ns"] < stats["inference_stats"]["success"]["ns"]
