"""Triton's and KServe's unmodified gRPC clients, against a server process. They come with the `clients` extra.

Both define the protocol's messages, so no process can import both. Each talks from a process of its own.
"""

import asyncio
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest

from tests.service.grpc.channels import address_of, random
from tests.service.servers import PATIENCE, ServerProcess, encode, picture, png

pytestmark = pytest.mark.system

KEY = {"authorization": "Bearer sesame"}
TENSOR = random(6, 3, 32, 32).astype(np.float16)
PIXELS = np.random.default_rng(0).integers(0, 256, (2, 3, 32, 32), np.uint8)
PHOTOS = [png(1), encode(picture(2), "JPEG")]


@pytest.fixture(scope="module")
def server(tiny, pair, tmp_path_factory):
    options = "--grpc-port", 0, "--workers", 2, "--allow-load", "--max-batch-size", 4, "--api-key", "sesame"
    with ServerProcess(tmp_path_factory.mktemp("clients"), tiny, pair, *options) as server:
        server.http.headers.update(KEY)
        yield server


def process_for(package, server):
    """Gives what calls a function with the server's address, in a new process."""
    if not find_spec(package):
        pytest.skip(f"{package} is not installed")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda talk, *others: pool.submit(talk, address_of(server), *others).result(PATIENCE)


@pytest.fixture(scope="module")
def with_triton(server):
    yield from process_for("tritonclient", server)


@pytest.fixture(scope="module")
def with_kserve(server):
    yield from process_for("kserve", server)


def assert_scores(logits, expected):
    for file, row in zip(PHOTOS, logits, strict=True):
        assert list(np.exp(row) / np.exp(row).sum()) == expected(file)


def triton_calls(address, method, *arguments):
    """The reply as plain data, or the error's text."""
    import tritonclient.grpc as triton

    options = {"as_json": True} if method.startswith("get") else {}
    with triton.InferenceServerClient(address) as client:
        try:
            return getattr(client, method)(*arguments, headers=KEY, **options)
        except triton.InferenceServerException as error:
            return str(error)


def triton_infers(address, name, tensor, classes=0, compression=None):
    import tritonclient.grpc as triton

    entry = triton.InferInput(name, tensor.shape, triton.np_to_triton_dtype(tensor.dtype))
    with triton.InferenceServerClient(address) as client:
        result = client.infer(
            "tiny",
            [entry.set_data_from_numpy(tensor)],
            outputs=[triton.InferRequestedOutput("logits", classes)],
            request_id="7",
            timeout=20_000_000,
            client_timeout=PATIENCE,
            headers=KEY,
            compression_algorithm=compression,
        )
    assert result.get_response().id == "7"
    return result.as_numpy("logits")


def without_defaults(document):
    """As protobuf's JSON has it: without zeros, and with text for numbers."""
    if isinstance(document, dict):
        return {key: without_defaults(value) for key, value in document.items() if value not in (0, "", [])}
    return list(map(without_defaults, document)) if isinstance(document, list) else str(document)


def test_triton_probes(with_triton):
    assert with_triton(triton_calls, "is_server_live") is True
    assert with_triton(triton_calls, "is_server_ready") is True
    assert with_triton(triton_calls, "is_model_ready", "tiny", "1") is True
    assert with_triton(triton_calls, "is_model_ready", "tiny", "2") is False
    assert with_triton(triton_calls, "is_model_ready", "other") is False
    assert "NOT_FOUND] no model named 'other'" in with_triton(triton_calls, "get_model_metadata", "other")


def test_triton_reads_what_http_tells(with_triton, server):
    def read(*call):
        return without_defaults(with_triton(triton_calls, *call))

    def over_http(path):
        return without_defaults(server.get(path).json())

    assert server.predict(png()).status_code == 200
    assert read("get_server_metadata") == over_http("/v2")
    assert read("get_model_metadata", "pair") == over_http("/v2/models/pair")
    assert read("get_model_config", "tiny")["config"] | {"parameters": {}} == over_http(
        "/v2/models/tiny/config"
    )
    assert read("get_inference_statistics", "tiny") == over_http("/v2/models/tiny/stats")
    assert read("get_inference_statistics") == over_http("/v2/models/stats")


@pytest.mark.parametrize(
    ("tensor", "compression"), [(TENSOR.astype(np.float32), None), (TENSOR, "gzip"), (PIXELS, "deflate")]
)
def test_triton_gets_the_librarys_logits(with_triton, library, tensor, compression):
    found = with_triton(triton_infers, "input", tensor, 0, compression)
    wanted = library.run({"input": tensor.astype(np.float32)})["logits"]
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-4, equal_nan=False)


def test_triton_sends_photos_and_gets_classes(with_triton, expected):
    logits = with_triton(triton_infers, "image", np.array(PHOTOS, object))
    assert_scores(logits, expected)
    classes = with_triton(triton_infers, "image", np.array(PHOTOS, object), 3)
    assert [[int(text.split(b":")[1]) for text in row] for row in classes] == np.argsort(-logits)[
        :, :3
    ].tolist()


def triton_gets_a_result(address, options):
    import tritonclient.grpc as triton

    photos = triton.InferInput("image", [1], "BYTES").set_data_from_numpy(np.array(PHOTOS[:1], object))
    with triton.InferenceServerClient(address) as client:
        wanted = [triton.InferRequestedOutput("result")]
        return client.infer("tiny", [photos], outputs=wanted, parameters=options, headers=KEY).as_numpy(
            "result"
        )


def test_triton_gets_what_predict_gives(with_triton, server):
    options = {"top_k": 2, "embedding": True}
    found = with_triton(triton_gets_a_result, options)
    assert list(map(json.loads, found)) == server.predict(PHOTOS[0], **options).json()["results"]


def test_triton_unloads_and_loads(with_triton):
    assert with_triton(triton_calls, "unload_model", "pair") is None
    index = with_triton(triton_calls, "get_model_repository_index")["models"]
    assert [(entry["name"], entry["state"]) for entry in index] == [
        ("pair", "UNAVAILABLE"),
        ("tiny", "READY"),
    ]
    assert with_triton(triton_calls, "load_model", "pair") is None
    assert with_triton(triton_calls, "is_model_ready", "pair") is True


def kserve_infers(address, name, datatype, shape, data):
    import kserve

    async def talk():
        headers = list(KEY.items())
        request = kserve.InferRequest("tiny", [kserve.InferInput(name, shape, datatype, data)], "7")
        async with kserve.InferenceGRPCClient(address) as client:
            assert await client.is_server_live()
            assert await client.is_server_ready()
            assert await client.is_model_ready("tiny", headers=headers)
            assert not await client.is_model_ready("other", headers=headers)
            return await client.infer(request, headers=headers)

    reply = asyncio.run(talk())
    assert (reply.model_name, reply.id) == ("tiny", "7")
    return reply.outputs[0].as_numpy()


def kserve_unloads_and_loads(address):
    import grpc
    from kserve.protocol.grpc import grpc_predict_v2_pb2 as messages
    from kserve.protocol.grpc.grpc_predict_v2_pb2_grpc import GRPCInferenceServiceStub

    with grpc.insecure_channel(address) as channel:
        stub, key = GRPCInferenceServiceStub(channel), list(KEY.items())
        gone = stub.RepositoryModelUnload(
            messages.RepositoryModelUnloadRequest(model_name="pair"), metadata=key
        )
        ready = stub.ModelReady(messages.ModelReadyRequest(name="pair"), metadata=key).ready
        back = stub.RepositoryModelLoad(messages.RepositoryModelLoadRequest(model_name="pair"), metadata=key)
    return gone.isUnloaded, ready, back.isLoaded, back.model_name


@pytest.mark.parametrize(
    ("datatype", "tensor", "listed"),
    [("FP32", TENSOR.astype(np.float32), True), ("FP16", TENSOR, False), ("UINT8", PIXELS, True)],
)
def test_kserve_probes_and_gets_the_librarys_logits(with_kserve, library, datatype, tensor, listed):
    data = tensor.ravel().tolist() if listed else tensor
    found = with_kserve(kserve_infers, "input", datatype, list(tensor.shape), data)
    wanted = library.run({"input": tensor.astype(np.float32)})["logits"]
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-4, equal_nan=False)


def test_kserve_sends_photos(with_kserve, expected):
    assert_scores(with_kserve(kserve_infers, "image", "BYTES", [2], PHOTOS), expected)


def test_kserve_unloads_and_loads_with_its_own_field_numbers(with_kserve):
    assert with_kserve(kserve_unloads_and_loads) == (True, False, True, "pair")
