"""What /v2 takes beside short lists of floats: photos, UINT8, a body without JSON, and long arrays."""

import base64
import json
import struct

import numpy as np
import pytest
from PIL import Image

import convserve
from convserve.engine.errors import InputError
from convserve.service.front_end.http.v2 import arrays
from tests.models.onnx.files import save
from tests.service.servers import ServerThread, encode, picture, png, refusal
from tests.service.test_protocol import LENGTH, entry, infer, outputs, random

FILES = [png(1), encode(picture(2, size=(33, 70)), "JPEG"), png(3)]


@pytest.fixture(scope="module")
def server(tiny, pair):
    with ServerThread(tiny, pair, max_batch_size=2, max_images=3) as server:
        yield server


def infer_photos(server, files, model="tiny", **changes):
    framed = b"".join(struct.pack("<I", len(file)) + file for file in files)
    photos = {"name": "image", "datatype": "BYTES", "shape": [len(files)]}
    photos["parameters"] = {"binary_data_size": len(framed)}
    return infer(server, model, {"inputs": [photos | changes]}, framed)


def assert_logits_of(library, files, logits, tolerance=1e-4):
    for row, predictions in zip(logits, library.predict(files, top_k=10), strict=True):
        wanted = np.log([each.score for each in sorted(predictions, key=lambda each: each.index)])
        np.testing.assert_allclose(row - row.mean(), wanted - wanted.mean(), atol=tolerance * np.ptp(wanted))


@pytest.mark.parametrize("shape", [[3], [3, 1]])
def test_photos_as_bytes_give_the_models_own_outputs(server, library, shape):
    assert_logits_of(library, FILES, outputs(infer_photos(server, FILES, shape=shape))["logits"])
    texts = np.reshape([base64.b64encode(file).decode() for file in FILES], shape).tolist()
    request = {"inputs": [{"name": "image", "datatype": "BYTES", "shape": shape, "data": texts}]}
    assert_logits_of(library, FILES, outputs(infer(server, "tiny", request))["logits"])


@pytest.mark.matrix
def test_a_jpeg_as_bytes_is_decoded_on_the_device_or_else_judged_by_the_host(tiny, library, gpu):
    with ServerThread(tiny, device="cuda", no_tune=True, max_batch_size=1) as server:
        runs = server.gate()
        runs.open()
        assert_logits_of(library, FILES[:2], outputs(infer_photos(server, FILES[:2]))["logits"], 5e-3)
        assert sorted(each.header.scan_bytes > 0 for (each,) in runs.calls) == [False, True]
        assert "truncated" in refusal(infer_photos(server, [FILES[1][:-40]]), 400)


def test_photos_reach_the_choices_that_end_a_file_at_its_first_size(tmp_path):
    body = "a = GlobalAveragePool(x) means = Flatten(a) best = ArgMax<axis=1, keepdims=0>(means)"
    path = save(tmp_path, body, "float[N,3,H,W] x", "best means", integers=["best"])
    settings = {"mean": 0, "std": 1, "sizes": [[8, 8], [4, 16]], "crop": "center"}
    path.with_suffix(".convserve.json").write_text(json.dumps(settings))
    wide = Image.new("RGB", (32, 8), (255, 0, 0))
    wide.paste((0, 0, 255), (8, 0, 24, 8))  # the square in the middle is blue
    with ServerThread(path) as server:
        found = outputs(infer_photos(server, [encode(wide)], "model"))
    assert found["best"].tolist() == [2]
    np.testing.assert_allclose(found["means"], [[0, 0, 1]], atol=1e-6)


def test_bad_photos_are_named(server):
    assert "image 2 of 2" in refusal(infer_photos(server, [png(), b"text"]), 400)
    assert "limit of 3" in refusal(infer_photos(server, [png()] * 4), 413)
    assert "takes tensors but no images" in refusal(infer_photos(server, [png()], "pair"), 400)
    assert "1 elements" in refusal(infer_photos(server, [png()], shape=[2]), 400)
    assert "after its length" in refusal(infer_photos(server, [png()] * 2, shape=[1]), 400)
    for change in ({"name": "input"}, {"shape": [0]}, {"shape": []}, {"shape": [1, 2]}):
        assert "the shape [batch]" in refusal(infer_photos(server, [png()], **change), 400)


def test_uint8_is_cast_and_not_scaled(server):
    a, b = np.uint8([[[0, 1, 2], [253, 254, 255]]] * 3), random(3, 2, 3)
    for binary in (False, True):
        inputs = [entry("a", a, binary) | {"datatype": "UINT8"}, entry("b", b)]
        found = outputs(infer(server, "pair", {"inputs": inputs}, a.tobytes() if binary else None))
        np.testing.assert_array_equal(found["sum"], a + b)
    for value in (256, -1, 0.5, None):
        inputs = [entry("a", a) | {"datatype": "UINT8", "data": [value] * 18}, entry("b", b)]
        assert "from 0 to 255" in refusal(infer(server, "pair", {"inputs": inputs}), 400)


def test_a_body_without_json_is_one_sample_or_one_photo(server, library):
    def bare(body, model="tiny"):
        return server.post(f"/v2/models/{model}/infer", content=body, headers={LENGTH: "0"})

    tensor = random(1, 3, 32, 32)
    reply = bare(tensor.tobytes())
    assert LENGTH in reply.headers
    np.testing.assert_allclose(outputs(reply)["logits"], library.run({"input": tensor})["logits"], atol=1e-4)
    for file in (FILES[1], FILES[1].ljust(tensor.nbytes, b"\0")):
        assert_logits_of(library, [FILES[1]], outputs(bare(file))["logits"])
    assert "one input" in refusal(bare(bytes(24), "pair"), 400)


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("nested", [False, True])
def test_long_arrays_are_read_and_written_to_the_bit(server, monkeypatch, nested, indent):
    monkeypatch.setattr(arrays, "_STEP_BYTES", 1000)
    monkeypatch.setattr(arrays, "_STEP_VALUES", 100)
    a, b = random(200, 2, 3), 1e-7 * random(200, 2, 3, seed=1)
    first = {"data": (a if nested else a.ravel()).tolist()}
    body = json.dumps({"inputs": [first | entry("a", a) | first, entry("b", b)]}, indent=indent).encode()
    assert len(arrays.cut_out(body)[1]) == 2
    found = outputs(server.post("/v2/models/pair/infer", content=body))
    np.testing.assert_array_equal(found["product"], a * b)


@pytest.mark.parametrize(
    "text",
    [
        "[1,2,3]",
        "[1,2,,4]",
        "[1,2,3,]",
        "[1 2,3,4,5]",
        "[[1,2,3],[4]]",
        "[[1,2],3[,4]]",
        "[[1,]2,[3,4]]",
        "[1,2],[3,4]",
    ],
)
def test_a_long_array_must_be_json_of_its_shape(text):
    with pytest.raises(InputError, match="input x"):
        arrays.read_numbers("x", "FP32", text.encode(), [2, 2])


def test_dense_zeros_parse_however_the_json_is_indented():
    for count in range(1, 40_000, 997):
        zeros = b"[%s0]" % (b"0," * (count - 1))
        assert arrays.loads(b'{\n  "data":%s}' % zeros) == {"data": [0] * count}
        assert arrays.read_numbers("x", "FP32", b"[[%s]]" % zeros, [1, 1, count]).tolist() == [0] * count


def test_the_size_of_a_reply_is_refused_before_the_work(tmp_path):
    path = save(tmp_path, "y = Expand(x, shape)", "float[N,1] x", shape=[1, 4096])
    ones = np.ones((8, 1), np.float32)
    request = {"inputs": [entry("x", ones)]}
    with ServerThread(path, max_reply_mb=1) as server:
        for more in ({}, {"outputs": [{"name": "y", "parameters": {"classification": 10**9}}]}):
            assert "over the limit of 1 MB" in refusal(infer(server, "model", request | more), 413)
        request["parameters"] = {"binary_data_output": True}
        assert "over the limit" in refusal(infer(server, "model", request | {"id": "x" * 400_000}), 413)
        assert server.get("/v2/models/model/stats").json()["model_stats"][0]["execution_count"] == 0
        found = outputs(infer(server, "model", request))
    np.testing.assert_array_equal(found["y"], convserve.load(path, "cpu").run({"x": ones})["y"])
