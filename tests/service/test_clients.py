"""Other people's unmodified clients, against a server process. They come with the `clients` extra."""

import asyncio
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.service.servers import ServerProcess, png

pytestmark = pytest.mark.system

LABELS = [f"class {index}: größe" for index in range(10)]


@pytest.fixture(scope="module")
def server(tiny, pair, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    config = shutil.copytree(tiny, folder / "tiny") / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "label_names": LABELS}))
    with ServerProcess(folder, config.parent, pair, "--allow-load", "--max-batch-size", 4) as server:
        yield server


@pytest.fixture
def triton():
    return pytest.importorskip("tritonclient.http")


@pytest.fixture
def client(triton, server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}", concurrency=4) as client:
        yield client


def random(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def triton_input(triton, name, tensor, binary=True):
    return triton.InferInput(name, tensor.shape, f"FP{8 * tensor.itemsize}").set_data_from_numpy(
        tensor, binary
    )


def test_triton_reads_health_metadata_and_configuration(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("tiny", "1")
    assert not client.is_model_ready("other")
    assert client.get_server_metadata()["name"] == "convserve"
    metadata, config = client.get_model_metadata("tiny"), client.get_model_config("tiny")
    assert [each["name"] for each in metadata["inputs"] + metadata["outputs"]] == [
        "input",
        "image",
        "logits",
        "result",
    ]
    assert (config["max_batch_size"], config["input"][0]["format"]) == (4, "FORMAT_NCHW")


@pytest.mark.parametrize(("dtype", "binary"), [(np.float32, True), (np.float32, False), (np.float16, True)])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_triton_gets_the_librarys_logits(triton, client, library, dtype, binary, compression):
    tensor = random(6, 3, 32, 32, dtype=dtype)
    result = client.infer(
        "tiny",
        [triton_input(triton, "input", tensor, binary)],
        outputs=None if binary else [triton.InferRequestedOutput("logits", binary_data=False)],
        request_id="7",
        timeout=20_000_000,
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    assert result.get_response()["id"] == "7"
    np.testing.assert_allclose(result.as_numpy("logits"), library.run({"input": tensor})["logits"], atol=1e-4)


def test_triton_sends_several_inputs_concurrently_and_reads_the_statistics(triton, client):
    def rows_served():
        return client.get_inference_statistics("pair")["model_stats"][0]["inference_count"]

    before, tensors = rows_served(), [random(rows, 2, 3) for rows in range(1, 9)]
    calls = [
        client.async_infer(
            "pair", [triton_input(triton, "b", x + 1), triton_input(triton, "a", x, binary=False)]
        )
        for x in tensors
    ]
    for x, call in zip(tensors, calls, strict=True):
        result = call.get_result()
        np.testing.assert_array_equal(result.as_numpy("sum"), x + (x + 1))
        np.testing.assert_array_equal(result.as_numpy("product"), x * (x + 1))
    assert rows_served() - before == 36
    assert {stats["name"] for stats in client.get_inference_statistics()["model_stats"]} == {"tiny", "pair"}


def test_triton_gets_classes_with_their_labels(triton, client, library):
    tensor = random(2, 3, 32, 32)
    wanted = triton.InferRequestedOutput("logits", class_count=3)
    found = client.infer("tiny", [triton_input(triton, "input", tensor)], outputs=[wanted]).as_numpy("logits")
    best = np.argsort(-library.run({"input": tensor})["logits"])[:, :3]
    assert [[text.decode().split(":", 2)[1:] for text in row] for row in found] == [
        [[str(index), LABELS[index]] for index in row] for row in best
    ]


def test_triton_sends_a_photo_and_gets_its_result(triton, client, server):
    photos = triton.InferInput("image", [1], "BYTES").set_data_from_numpy(np.array([png()], object))
    wanted = [triton.InferRequestedOutput("result")]
    (found,) = client.infer("tiny", [photos], outputs=wanted, parameters={"top_k": 2}).as_numpy("result")
    assert [json.loads(found)] == server.predict(png(), top_k=2).json()["results"]


def test_triton_raises_our_sentence(triton, client):
    with pytest.raises(triton.InferenceServerException, match=r"\[400\] input input must have shape"):
        client.infer("tiny", [triton_input(triton, "input", random(1, 3, 8, 8))])


def test_triton_unloads_and_loads(client):
    client.unload_model("pair")
    assert not client.is_model_ready("pair")
    assert [entry["state"] for entry in client.get_model_repository_index()] == ["UNAVAILABLE", "READY"]
    client.load_model("pair")
    assert client.is_model_ready("pair")


@pytest.mark.parametrize(("dtype", "binary"), [(np.float32, True), (np.float32, False), (np.float16, True)])
def test_kserve_probes_and_gets_the_librarys_logits(server, library, dtype, binary):
    kserve = pytest.importorskip("kserve")
    tensor = random(5, 3, 32, 32, dtype=dtype)
    entry = kserve.InferInput("input", list(tensor.shape), f"FP{8 * tensor.itemsize}")
    entry.set_data_from_numpy(tensor, binary_data=binary)
    request = kserve.InferRequest("tiny", [entry], request_id="7", parameters={"binary_data_output": binary})

    async def talk():
        async with kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2")) as client:
            assert await client.is_server_live(server.url) is True
            assert await client.is_server_ready(server.url) is True
            assert await client.is_model_ready(server.url, "tiny")
            assert not await client.is_model_ready(server.url, "other")
            return await client.infer(server.url, request, model_name="tiny")

    reply = asyncio.run(talk())
    assert (reply.model_name, reply.id) == ("tiny", "7")
    np.testing.assert_allclose(
        reply.outputs[0].as_numpy(), library.run({"input": tensor})["logits"], atol=1e-4
    )


def test_schemathesis_finds_no_server_error_and_no_reply_outside_the_schema(tiny, tmp_path):
    pytest.importorskip("schemathesis")
    (tmp_path / "schemathesis.toml").write_text('[parameters]\n"path.name" = "tiny"\n"path.version" = "1"\n')
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    with ServerProcess(tmp_path, tiny) as server:
        options = ["--checks", checks, "--max-examples", "30", "--seed", "1", "--phases", "coverage,fuzzing"]
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", *options]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert run.returncode == 0, run.stdout + run.stderr
        assert server.metric("convserve_requests_total", route="infer", model="tiny") > 30
        assert server.predict(png()).status_code == 200
