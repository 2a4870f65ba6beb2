"""Each call's answer, and its refusals."""

import subprocess
import sys

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from convserve.service.front_end.grpc.protocol import HEALTH, INFERENCE, POOL, REFLECTION
from tests.service.grpc.channels import Client, outputs, photos, random, refusal, tensors
from tests.service.servers import ROOT, ServerThread, encode, picture, png, wait_until

KEY = "open sesame"
A, B = random(9, 2, 3), random(9, 2, 3) + 1
PAIR = tensors("pair", a=A, b=B)


@pytest.fixture(scope="module")
def server(tiny, pair):
    limits = {"max_batch_size": 4, "max_rows": 16, "max_body_mb": 1, "max_queue": 2}
    with ServerThread(tiny, pair, grpc_port=0, api_key=KEY, **limits) as server:
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        yield server


@pytest.fixture(scope="module")
def client(server):
    with Client(server, KEY) as client:
        yield client


def test_the_descriptors_are_those_of_the_proto_file(tmp_path):
    folder = ROOT / "service/front_end/grpc"
    compile = [
        sys.executable,
        "-m",
        "grpc_tools.protoc",
        f"-I{folder}",
        f"-o{tmp_path}/new",
        "inference.proto",
    ]
    subprocess.run(compile, check=True)
    old, new = (
        FileDescriptorSet.FromString(p.read_bytes()) for p in (folder / "inference.binpb", tmp_path / "new")
    )
    assert old == new, "run `make protocol`"


def test_raw_and_listed_tensors_give_every_output(client):
    listed = [
        {"name": name, "datatype": "FP32", "shape": x.shape, "contents": {"fp32_contents": x.ravel()}}
        for name, x in (("b", B), ("a", A))
    ]
    for request in PAIR, {"model_name": "pair", "model_version": "1", "inputs": listed}:
        found = outputs(client.infer(request))
        np.testing.assert_array_equal(found["sum"], A + B)
        np.testing.assert_array_equal(found["product"], A * B)


def test_photos_get_the_librarys_scores(client, expected):
    files = [png(1), encode(picture(2), "JPEG")]
    for file, logits in zip(files, outputs(client.infer(photos(*files)))["logits"], strict=True):
        assert list(np.exp(logits) / np.exp(logits).sum()) == expected(file)


def test_a_reply_has_its_ids_and_times_and_is_counted(server, client):
    before = server.metric("convserve_requests_total", route="infer", model="pair", status="200")
    call = client.infer(PAIR, id="7", outputs=[{"name": "sum"}], metadata=[("x-request-id", "mine")])
    assert (call.result().id, list(outputs(call))) == ("7", ["sum"])
    trailers = dict(call.trailing_metadata())
    assert trailers["x-request-id"] == "mine"
    assert trailers["server-timing"].startswith("decode;dur=")
    assert server.metric("convserve_requests_total", route="infer", model="pair", status="200") == before + 1


def with_input(**fields):
    return PAIR | {"inputs": [PAIR["inputs"][0] | fields, PAIR["inputs"][1]]}


@pytest.mark.parametrize(
    ("fields", "code", "cause"),
    [
        (PAIR | {"model_name": "other"}, "NOT_FOUND", "no model named 'other'"),
        (PAIR | {"model_name": "🐦" * 9000}, "NOT_FOUND", "no model named '🐦"),
        (PAIR | {"model_version": "2"}, "NOT_FOUND", "no version '2'"),
        ({"model_name": "pair"}, "INVALID_ARGUMENT", "must have an input"),
        (PAIR | {"raw_input_contents": [b""]}, "INVALID_ARGUMENT", "one entry for each input"),
        (PAIR | {"raw_input_contents": [b"", b""]}, "INVALID_ARGUMENT", "takes 216 bytes"),
        (PAIR | {"raw_input_contents": []}, "INVALID_ARGUMENT", "takes 54 values"),
        (with_input(contents={"fp32_contents": [1]}), "INVALID_ARGUMENT", "no input may have contents"),
        (with_input(datatype="INT4"), "INVALID_ARGUMENT", "not 'INT4'"),
        (with_input(shape=[-1, 2, 3]), "INVALID_ARGUMENT", "impossible shape"),
        (PAIR | {"outputs": [{"name": "other"}]}, "INVALID_ARGUMENT", "not 'other'"),
        (PAIR | {"parameters": {"timeout": {"string_param": "1"}}}, "INVALID_ARGUMENT", "int64_param"),
        (tensors("pair", a=A * np.nan, b=B), "INVALID_ARGUMENT", "not a finite"),
        (tensors("pair", a=A * 1e30, b=B * 1e30), "OUT_OF_RANGE", "output product is non-finite"),
        (with_input(shape=[17, 2, 3]), "RESOURCE_EXHAUSTED", "over the limit of 16"),
        (PAIR | {"inputs": [{}] * 5000}, "RESOURCE_EXHAUSTED", "over 4,096 fields"),
        (photos(*[b""] * 5000), "RESOURCE_EXHAUSTED", "over 4,096 fields"),
        (with_input(shape=[1] * 2**16), "RESOURCE_EXHAUSTED", "besides its tensor data"),
        (PAIR | {"model_name": "x" * 2**16}, "RESOURCE_EXHAUSTED", "besides its tensor data"),
        (PAIR | {"raw_input_contents": [bytes(2**17)] * 2}, "INVALID_ARGUMENT", "takes 216 bytes"),
        (photos(bytes(2**17)), "INVALID_ARGUMENT", "image 1 of 1"),
        (photos(bytes(2**20)), "RESOURCE_EXHAUSTED", "1,048,576"),
        (photos(bytes(2**20)) | {"compression": grpc.Compression.Gzip}, "RESOURCE_EXHAUSTED", "1,048,576"),
        (photos(png(), b"text"), "INVALID_ARGUMENT", "image 2 of 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_with_its_cause_and_releases_its_bytes(server, client, fields, code, cause):
    assert cause in refusal(client.infer(fields), code)
    wait_until(lambda: server.metric("convserve_inflight_bytes") == 0)


@pytest.mark.parametrize("body", [b"\xff", b"\x0b", b"\x0a\x05pair", b"\x2a\x01\x18", b"\x0d\x00"])
def test_bytes_that_are_no_message_are_refused(client, body):
    stub = client.channel.unary_unary(f"/{INFERENCE}/ModelInfer")
    call = stub.future(body, metadata=[("authorization", f"Bearer {KEY}")])
    assert "not a valid message" in refusal(call, "INVALID_ARGUMENT")


def test_only_inference_takes_a_large_request(client):
    assert "65,536 bytes" in refusal(client.begin("ModelReady", name="x" * 2**16), "RESOURCE_EXHAUSTED")


def test_a_load_needs_its_option(client):
    for name in "RepositoryModelLoad", "RepositoryModelUnload":
        assert "--allow-load" in refusal(client.begin(name, model_name="pair"), "PERMISSION_DENIED")


@pytest.mark.parametrize("key", [None, "wrong"])
def test_only_the_probes_answer_without_the_key(server, key):
    with Client(server, key) as stranger:
        assert stranger.call("ServerLive").live
        assert stranger.call("ServerReady").ready
        for name in set(POOL.FindServiceByName(INFERENCE).methods_by_name) - {"ServerLive", "ServerReady"}:
            assert "API key" in refusal(stranger.begin(name), "UNAUTHENTICATED")


def test_the_health_service_and_reflection_answer_without_the_key(server):
    with Client(server) as stranger:
        check = HealthStub(stranger.channel).Check
        for service in "", INFERENCE, "liveness":
            assert check(HealthCheckRequest(service=service)).status == HealthCheckResponse.SERVING
        assert "liveness" in refusal(check.future(HealthCheckRequest(service="tiny")), "NOT_FOUND")
        reflected = ProtoReflectionDescriptorDatabase(stranger.channel)
        assert set(reflected.get_services()) == {INFERENCE, HEALTH, REFLECTION}
        assert reflected.FindFileContainingSymbol(INFERENCE).service[0].method[0].name == "ServerLive"


def test_calls_that_leave_expire_or_find_the_queue_full_never_run(server, client):
    gate = server.occupy()
    try:
        leaving = client.infer(photos(png(1)))
        server.wait_for_queue(1)
        leaving.cancel()
        wait_until(lambda: server.metric("convserve_cancelled_total", reason="disconnect") == 1)

        refusal(client.infer(photos(png(2)), seconds=0.3), "DEADLINE_EXCEEDED")
        hurried = client.infer(photos(png(3)), parameters={"timeout": {"int64_param": 1000}})
        assert "deadline of 0.001 s" in refusal(hurried, "DEADLINE_EXCEEDED")
        wait_until(lambda: server.metric("convserve_cancelled_total", reason="deadline") == 2)

        waiting = [client.infer(photos(png(seed))) for seed in (4, 5)]
        server.wait_for_queue(2)
        shed = client.infer(photos(png(6)))
        assert "queue of 2 requests is full" in refusal(shed, "UNAVAILABLE")
        assert dict(shed.trailing_metadata())["grpc-retry-pushback-ms"] == "1000"
    finally:
        gate.open()
    assert [outputs(call)["logits"].shape for call in waiting] == [(1, 10)] * 2
    assert sum(gate.batch_sizes) == 3
    for status, count in ("499", 1), ("503", 1), ("504", 2):
        assert server.metric("convserve_requests_total", route="infer", model="tiny", status=status) == count
    wait_until(lambda: server.metric("convserve_inflight_bytes") == 0)
