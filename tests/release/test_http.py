"""Routes, replies, refusals, metrics and the log, on one server set by variables and one set by flags."""

import base64
import gzip
import io
import json
import re
import socket
import zlib
from contextlib import contextmanager

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.release.facts import assert_still_offered, json_types
from tests.release.files import LABELS, noise
from tests.release.processes import PATIENCE, eventually, serving

PREDICT, INFER = "/v1/models/tiny/predict", "/v2/models/flat/infer"
SPLIT = "Inference-Header-Content-Length"


def encoded(image, format="PNG"):
    image.save(stream := io.BytesIO(), format)
    return stream.getvalue()


PHOTO = encoded(noise())


def tensors(rows=1, datatype="FP32", **fields):
    data = list(range(-1, 12 * rows - 1))
    return {"inputs": [{"name": "x", "shape": [rows, 3, 2, 2], "datatype": datatype, "data": data}], **fields}


@pytest.fixture(scope="module")
def server(folder):
    variables = {
        "MODELS": "tiny,'flat=plain, flat.onnx' \"nan.onnx\"",
        "HOST": "127.0.0.1", "PORT": "0", "DEVICE": "cpu", "INPUT_SIZE": "", "DECODE_THREADS": " ",
        "MAX_BATCH_SIZE": " 4 ", "MAX_IMAGES": "2", "MAX_ROWS": "8", "MAX_PIXELS": "20_000", "MAX_BODY_MB": "0.05",
        "ALLOW_LOAD": "Yes", "NO_TUNE": "1", "NO_CHECK": "ON", "MODEL_DIR": "store", "GRACE": "0",
        "API_KEY": "sesame\n", "LOG_FORMAT": "JSON", "LOG_LEVEL": "Info", "UNKNOWN": "is ignored",
    }  # fmt: skip
    with serving(folder, folder / "json.log", **variables) as client:
        client.headers["Authorization"] = "Bearer sesame"
        yield client


@pytest.fixture(scope="module")
def strict(folder):
    flags = """tiny --host 127.0.0.1 --port=0 --device cpu --input-size 3,32,48 --max-batch-size 2 --no-tune
        --decode-threads 1 --max-queue 4 --timeout 1.5 --max-body-mb 1e-2 --max-inflight-mb 0.01 --max-images 1
        --max-rows 1 --max-pixels 99999 --max-inflight-pixels 99999 --grace 0.0 --hang-timeout 60.5
        --log-format TEXT --log-level debug"""
    variables = {"MODELS": "nan.onnx", "MAX_BATCH_SIZE": "7", "MAX_QUEUE": "overridden", "API_KEY": ""}
    switches = {"ALLOW_LOAD": "off", "NO_CHECK": "TRUE"}
    with serving(folder, folder / "text.log", *flags.split(), **variables, **switches) as client:
        yield client


def described(label, reply):
    kind = reply.headers.get("content-type", "").partition(";")[0]
    yield f"{label} -> {reply.status_code} {kind}"
    assert reply.headers["x-request-id"]
    if kind == "application/json" and reply.content:
        yield from json_types(reply.json(), f"{label} ")


def test_replies_keep_their_fields(server):
    posts = {
        f"{PREDICT}?top_k=2&embedding=true&heatmap=1": PHOTO,
        "/v1/models/tiny/trace": PHOTO,
        "/v1/models/tiny/trace?format=chrome": PHOTO,
        INFER: json.dumps(tensors(id="mine")),
        "/v2/models/flat/versions/1/infer": json.dumps(tensors(datatype="FP16")),
        "/v2/repository/models/spare/load": "",
        "/v2/repository/models/spare/unload": "",
        "/v2/repository/index": "",
    }
    gets = """/ /docs /metrics /v1/models /v1/models/tiny /v1/models/flat /v1/models/tiny/summary?batch_size=2
        /v1/models/tiny/summary?format=text /v1/models/tiny/plan?batch_size=2 /v1/models/tiny/plan?format=text
        /v2 /v2/health/live /v2/health/ready /v2/models/stats /v2/models/tiny /v2/models/tiny/ready
        /v2/models/tiny/config /v2/models/tiny/stats"""
    facts = []
    for path, body in posts.items():
        facts += described(
            f"POST {path.replace('&embedding=true&heatmap=1', '')}", server.post(path, content=body)
        )
    for path in gets.split():
        facts += described(f"GET {path}", reply := server.get(path))
        if path.startswith("/v2/models/tiny"):
            assert server.get(path.replace("tiny", "tiny/versions/1")).json() == reply.json()
    for path in ("/", "/v2/health/live", "/v2/health/ready"):
        facts += described(f"HEAD {path}", server.head(path))
    assert_still_offered("replies", facts)


def test_openapi_keeps_its_routes_and_query_options(server):
    facts = []
    for path, methods in server.get("/openapi.json").json()["paths"].items():
        for method, operation in methods.items():
            facts.append(route := f"{method.upper()} {path}")
            facts += (f"{route}?{p['name']}" for p in operation.get("parameters", []) if p["in"] == "query")
    assert_still_offered("routes", facts)


def test_query_options_keep_their_defaults_and_effects(server):
    def result(query):
        return server.post(PREDICT + query, content=PHOTO).json()["results"][0]

    for query in ("", "?embedding=false&heatmap=0"):
        plain = result(query)
        assert len(plain["predictions"]) == 5
        assert not {"embedding", "heatmap"} & plain.keys()
    everything = result("?top_k=6")["predictions"]
    assert [p["label"] for p in everything] == [LABELS[p["index"]] for p in everything]
    assert sum(p["score"] for p in everything) == pytest.approx(1, abs=1e-3)
    assert server.get("/v1/models/tiny/summary?batch_size=3").json()["layers"][-1]["output_shape"] == [3, 6]


def test_images_come_in_every_released_form(server):
    text = base64.b64encode(PHOTO).decode()
    expected = server.post(PREDICT, content=PHOTO).json()["results"]
    for form in (
        {"files": {"file": PHOTO}},
        {"json": {"images": [text]}},
        {"json": {"images": [f"data:image/png;base64,{text}"]}},
        {"content": json.dumps({"images": [base64.urlsafe_b64encode(PHOTO).decode().rstrip("=")]})},
        {"content": gzip.compress(PHOTO), "headers": {"Content-Encoding": "gzip"}},
        {"content": zlib.compress(PHOTO), "headers": {"Content-Encoding": "deflate"}},
        {"content": encoded(noise(), "BMP")},
        {"content": encoded(noise(), "TIFF")},
    ):
        assert server.post(PREDICT, **form).json()["results"] == expected
    for format in ("JPEG", "WEBP", "GIF", "AVIF"):
        assert (
            len(server.post(PREDICT, files=[("file", encoded(noise(), format))] * 2).json()["results"]) == 2
        )


def test_tensors_keep_their_extensions(server):
    data = np.arange(12, dtype="<f4").tobytes()
    x = {
        "name": "x",
        "shape": [1, 3, 2, 2],
        "datatype": "FP32",
        "parameters": {"binary_data_size": len(data)},
    }
    for binary in (
        {"parameters": {"binary_data_output": True}},
        {"outputs": [{"name": "y", "parameters": {"binary_data": True}}]},
    ):
        head = json.dumps({"inputs": [x], **binary}).encode()
        reply = server.post(INFER, content=head + data, headers={SPLIT: str(len(head))})
        split = int(reply.headers[SPLIT])
        assert json.loads(reply.content[:split])["outputs"][0]["parameters"]["binary_data_size"] == len(data)
        assert reply.content[split:] == data
    for coding in ("gzip", "deflate"):
        reply = server.post(INFER, json=tensors(8), headers={"Accept-Encoding": coding})
        assert reply.headers["content-encoding"] == coding
        assert reply.json()["outputs"][0]["data"] == list(range(-1, 95))
    best = tensors(outputs=[{"name": "y", "parameters": {"classification": 1}}])
    (output,) = server.post(INFER, json=best).json()["outputs"]
    value, index, *_ = output["data"][0].split(":")
    assert (output["datatype"], float(value), index) == ("BYTES", 10, "11")


REFUSALS = {
    "bad image": (400, PREDICT, {"content": b"junk"}),
    "no body": (400, PREDICT, {}),
    "too many classes": (400, f"{PREDICT}?top_k=7", {"content": PHOTO}),
    "bad option": (400, f"{PREDICT}?top_k=x", {"content": PHOTO}),
    "no preprocessing": (400, "/v1/models/flat/predict", {"content": PHOTO}),
    "no embedding": (400, "/v1/models/nan/predict?embedding=true", {"content": PHOTO}),
    "bad tensor": (400, "/v2/models/tiny/infer", {"json": tensors()}),
    "bad datatype": (400, INFER, {"json": tensors(datatype="BYTES")}),
    "load with config": (400, "/v2/repository/models/spare/load", {"json": {"parameters": {"config": "{}"}}}),
    "wrong key": (401, PREDICT, {"headers": {"Authorization": "Bearer barley"}}),
    "no route": (404, "/nowhere", {}),
    "no model": (404, "/v1/models/absent/predict", {"content": PHOTO}),
    "no version": (404, "/v2/models/flat/versions/2/infer", {"json": tensors()}),
    "nothing to load": (404, "/v2/repository/models/absent/load", {}),
    "wrong method": (405, "/v2/health/live", {}),
    "large body": (413, PREDICT, {"content": bytes(60_000)}),
    "many images": (413, PREDICT, {"files": [("file", PHOTO)] * 3}),
    "many pixels": (413, PREDICT, {"content": encoded(noise(150, 150), "JPEG")}),
    "many rows": (413, INFER, {"json": tensors(9)}),
    "unknown coding": (415, PREDICT, {"content": PHOTO, "headers": {"Content-Encoding": "unheard-of"}}),
    "tensor gives NaN": (422, "/v2/models/nan/infer", {"json": tensors()}),
    "image gives NaN": (500, "/v1/models/nan/predict", {"content": PHOTO}),
}


def assert_refused(reply, status):
    assert reply.status_code == status, reply.text
    assert isinstance(reply.json()["error"], str)
    assert reply.headers["x-request-id"]


@pytest.mark.parametrize(("status", "path", "form"), REFUSALS.values(), ids=REFUSALS)
def test_refusals_keep_their_statuses(server, status, path, form):
    assert_refused(server.post(path, **form), status)


def test_a_passed_deadline_is_504(server):
    late = tensors(8, parameters={"timeout": 1})
    reply = eventually(lambda: (reply := server.post(INFER, json=late)).is_error and reply)
    assert_refused(reply, 504)


def test_the_key_guards_all_but_the_probes_and_pages(server):
    def get(path):
        return server.get(path, headers={"Authorization": ""})

    for path in ("/", "/docs", "/openapi.json", "/v2/health/live", "/v2/health/ready"):
        assert get(path).status_code == 200
    for path in ("/metrics", "/v1/models", "/v2"):
        assert_refused(get(path), 401)
        assert get(path).headers["www-authenticate"] == "Bearer"


def test_the_repository_keeps_its_states(server):
    def states(**options):
        return {e["name"]: e["state"] for e in server.post("/v2/repository/index", json=options).json()}

    assert server.post("/v2/repository/models/spare/load").json()["load"] is True
    assert states()["spare"] == "READY"
    assert server.post("/v2/repository/models/spare/unload").json()["unload"] is True
    assert states()["spare"] == "UNAVAILABLE"
    assert states(ready=True) == dict.fromkeys(["tiny", "flat", "nan"], "READY")
    assert_refused(reply := server.get("/v2/models/spare/ready"), 503)
    assert reply.json()["ready"] is False
    assert int(reply.headers["retry-after"]) > 0


def test_metrics_keep_their_names_types_and_labels(server):
    server.post(PREDICT, content=PHOTO)
    server.post(INFER, json=tensors())
    facts = []
    for family in text_string_to_metric_families(server.get("/metrics").text):
        facts.append(f"{family.name}: {family.type}")
        for sample in family.samples:
            facts.append(sample.name)
            facts += (f"{sample.name}{{{label}}}" for label in sample.labels)
            facts += (
                f"{sample.name}{{{label}={value}}}"
                for label, value in sample.labels.items()
                if (label, value) in {("route", "predict"), ("route", "infer"), ("status", "200")}
                or label in ("reason", "result", "le")
            )
    assert_still_offered("metrics", facts)


def test_the_json_log_keeps_its_fields(server, folder):
    assert server.post(PREDICT, headers={"X-Request-ID": "find-me"}).headers["x-request-id"] == "find-me"
    log = folder / "json.log"
    eventually(lambda: "find-me" in log.read_text())
    (entry,) = (e for e in map(json.loads, log.read_text().splitlines()) if e.get("request_id") == "find-me")
    assert (entry["level"], entry["method"], entry["path"], entry["status"]) == ("info", "POST", PREDICT, 400)
    assert_still_offered("log", json_types(entry, "request"))


def test_flags_win_over_variables(server, strict):
    assert server.get("/v2/models/tiny/config").json()["max_batch_size"] == 4
    assert strict.get("/v2/models/tiny/config").json()["max_batch_size"] == 2
    assert strict.get("/v2/models/tiny").json()["inputs"][0]["shape"] == [-1, 3, 32, 48]
    assert_refused(strict.get("/v1/models/nan"), 404)


def test_loading_is_off_unless_allowed(strict):
    for verb in ("load", "unload"):
        assert_refused(strict.post(f"/v2/repository/models/tiny/{verb}"), 403)


@contextmanager
def stalled_upload(client):
    with socket.create_connection(("127.0.0.1", client.base_url.port), PATIENCE) as connection:
        head = f"POST {PREDICT} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 10000\r\n\r\n"
        connection.sendall(head.encode() + bytes(9000))
        yield connection


def test_a_stalled_upload_makes_others_503_and_ends_in_408(strict):
    with stalled_upload(strict) as connection:
        # A photo that overtook the upload would have it refused instead.
        eventually(lambda: re.search(r"(?m)^convserve_inflight_bytes\S* 9000", strict.get("/metrics").text))
        reply = strict.post(PREDICT, content=PHOTO)
        assert_refused(reply, 503)
        assert int(reply.headers["retry-after"]) > 0
        assert connection.recv(12) == b"HTTP/1.1 408"
