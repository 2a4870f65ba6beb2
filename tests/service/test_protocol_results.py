"""The output `result` under /v2, and the metadata that lists it, over HTTP and gRPC alike."""

import ast
import base64
import json

import numpy as np
import onnx
import pytest
from PIL import Image

from tests.models.onnx.files import model as onnx_model
from tests.models.tasks import tiny as tiny_models
from tests.models.tasks.test_instances import ORIENTED, PEOPLE, POSE, instance_segmenter
from tests.service import scenes
from tests.service.grpc import channels
from tests.service.servers import ServerThread, encode, png, refusal
from tests.service.test_protocol import entry, infer, outputs, random

PHOTOS = [scenes.turned_photo(), png(1)]
METADATA = {"names": "{0: 'red', 1: \"it's blue\"}", "note": "größe\n'); import os"}
_PARAMETERS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}


@pytest.fixture(scope="module")
def server(tiny, pair, tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    namesake = onnx_model(
        "a = GlobalAveragePool(image) result = Flatten(a)", "float[N,3,8,8] image", "result"
    )
    onnx.helper.set_model_props(namesake, METADATA)
    onnx.save(namesake, folder / "namesake.onnx")
    (folder / "namesake.convserve.json").write_text(json.dumps({"mean": 0, "std": 1, "crop": "squash"}))
    models = scenes.save_detector(folder), scenes.save_segmenter(folder), folder / "namesake.onnx"
    pose, turned, outlines = (tmp_path_factory.mktemp(name) for name in ("pose", "turned", "outlines"))
    models += (
        f"pose={tiny_models.planted(pose, metadata=POSE, y=PEOPLE.T)}",
        f"turned={tiny_models.planted(turned, metadata=ORIENTED, y=PEOPLE[:, :8].T)}",
        f"outlines={instance_segmenter(outlines)}",
        tiny_models.save(folder, "y = Relu(x)", {"task": "image", "mean": 0, "std": 1}, name="restored"),
    )
    with ServerThread(tiny, pair, *models, grpc_port=0, max_reply_mb=1) as server:
        yield server


def over_http(server, model, names, files=PHOTOS, on_output=None, input="image", **options):
    """The outputs, or the sentence of a refusal."""
    data = [base64.b64encode(file).decode() for file in files]
    request = {
        "inputs": [{"name": input, "datatype": "BYTES", "shape": [len(files)], "data": data}],
        "outputs": [{"name": name, "parameters": on_output} for name in names],
        "parameters": options,
    }
    reply = infer(server, model, request)
    return outputs(reply) if reply.is_success else reply.json()["error"]


def in_binary(*arguments, **options):
    return over_http(*arguments, binary_data_output=True, **options)


def over_grpc(server, model, names, files=PHOTOS, on_output=None, input="image", **options):
    def typed(values):
        return {name: {_PARAMETERS[type(value)]: value} for name, value in values.items()}

    fields = channels.photos(*files, model=model)
    fields["inputs"][0]["name"] = input
    asked = [{"name": name, "parameters": typed(on_output or {})} for name in names]
    with channels.Client(server) as client:
        call = client.infer(fields, outputs=asked, parameters=typed(options))
        return call.details() if call.exception() else channels.outputs(call)


@pytest.fixture(params=[over_http, in_binary, over_grpc])
def ask(request, server):
    return lambda *arguments, **options: request.param(server, *arguments, **options)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("tiny", {}),
        ("tiny", {"top_k": 2, "embedding": True, "heatmap": "true"}),
        ("boxes", {"threshold": 0.1, "max_detections": 3}),
        ("boxes", {"layers": "cells"}),
        ("mask", {}),
    ],
)
def test_a_result_is_what_predict_gives(server, ask, model, options):
    (wanted,) = server.predict(PHOTOS[0], model, **options).json()["results"]
    for where in ({"timeout": 10**7, **options}, {"on_output": options}):
        (found,) = ask(model, ["result"], PHOTOS[:1], **where)["result"]
        assert json.loads(found) == wanted


@pytest.mark.parametrize(
    ("model", "field"),
    [("pose", "keypoints"), ("turned", "polygon"), ("outlines", "mask"), ("restored", "image")],
)
def test_a_result_has_the_whole_answer(server, ask, model, field):
    wanted = [server.predict(photo, model).json()["results"][0] for photo in PHOTOS]
    assert all(result.get("detections", [result])[0][field] for result in wanted)
    assert list(map(json.loads, ask(model, ["result"])["result"])) == wanted


def test_each_photo_has_its_result_beside_the_models_own_outputs(ask):
    found = ask("tiny", ["result", "logits"], top_k=3, on_output={"top_k": 1})
    assert list(found) == ["result", "logits"]
    results = list(map(json.loads, found["result"]))
    assert [result["size"] for result in results] == [[64, 128], [48, 40]]
    best = [[each["index"] for each in result["predictions"]] for result in results]
    assert best == found["logits"].argmax(1)[:, None].tolist()
    assert list(ask("tiny", [])) == ["logits"]


def test_options_are_checked_as_a_query_strings_are(server, ask):
    for model, bad in [
        ("tiny", {"top_k": 0}),
        ("tiny", {"top_k": True}),
        ("tiny", {"layers": "absent"}),
        ("boxes", {"threshold": 1.5}),
        ("boxes", {"iou": "nan"}),
        ("pair", {}),
    ]:
        assert ask(model, ["result"], **bad) == refusal(server.predict(png(), model, **bad), 400)
    warnings = json.loads(ask("boxes", ["result"], treshold=0.1, priority=1)["result"][0])["warnings"]
    assert warnings[-1].startswith("ignored 'treshold' in the parameters: detection takes threshold")
    assert "top_k in place of" in ask("tiny", ["result"], on_output={"classification": 2})
    assert "over 65,536 bytes" in ask("tiny", ["result"], layers="a," * 40_000)
    assert "['logits', 'result']" in ask("tiny", ["results"])


def test_results_count_against_the_replys_budget(ask):
    assert "over the limit of 1 MB" in ask("mask", ["result"], layers="y")


@pytest.mark.parametrize("options", [{}, {"layers": "y"}])
def test_an_image_counts_against_the_replys_budget_once_it_is_made(server, options):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8))
    assert server.predict(encode(noise), "restored", **options).status_code == 200
    large = encode(noise.resize((640, 640), Image.Resampling.NEAREST))
    assert "over the limit of 1 MB" in refusal(server.predict(large, "restored", **options), 413)


def test_a_client_may_send_and_ask_for_all_that_the_metadata_lists(server, library):
    metadata, tensor = server.get("/v2/models/tiny").json(), random(2, 3, 32, 32)
    filler = {"name": "image", "datatype": "BYTES", "shape": [2], "data": ["no photo", ""]}
    for inputs in ([entry("input", tensor)], [entry("input", tensor), filler]):
        found = outputs(infer(server, "tiny", {"inputs": inputs, "outputs": metadata["outputs"]}))
        np.testing.assert_allclose(found["logits"], library.run({"input": tensor})["logits"], atol=1e-4)
        assert ["send photos" in json.loads(text)["error"] for text in found["result"]] == [True, True]
        only_result = {"inputs": inputs, "outputs": [{"name": "result"}]}
        assert "result needs photos" in refusal(infer(server, "tiny", only_result), 400)


def listed(document, keys=("inputs", "outputs")):
    return [each["name"] for key in keys for each in document[key]]


def test_only_the_metadata_of_a_model_that_takes_photos_lists_them(server, tiny):
    assert listed(server.get("/v2/models/pair").json()) == ["a", "b", "sum", "product"]
    assert listed(server.get("/v1/models/tiny").json()) == ["input", "logits"]
    assert listed(server.get("/v2/models/tiny/config").json(), ("input", "output")) == ["input", "logits"]
    with ServerThread(tiny, plain_metadata=True) as plain:  # Triton's image client requires one of each
        assert listed(plain.get("/v2/models/tiny").json()) == ["input", "logits"]
        assert over_http(plain, "tiny", ["result"])["result"].shape == (2,)


def test_a_files_own_tensors_keep_their_names(server, ask):
    names = ["image", "convserve.image", "result", "convserve.result"]
    assert listed(server.get("/v2/models/namesake").json()) == names
    tensor = random(1, 3, 8, 8)
    found = outputs(infer(server, "namesake", {"inputs": [entry("image", tensor)]}))
    np.testing.assert_allclose(found["result"], tensor.mean((2, 3)), atol=1e-6)
    for input in names[:2]:
        found = ask("namesake", names[2:], input=input)
        assert found["result"].shape == (2, 3)
        assert json.loads(found["convserve.result"][0])["size"] == [64, 128]


def test_the_config_has_the_files_metadata_as_a_python_literal(server):
    text = server.get("/v2/models/namesake/config").json()["parameters"]["metadata"]["string_value"]
    assert ast.literal_eval(text) == METADATA
    with channels.Client(server) as client:
        assert client.call("ModelConfig", name="namesake").config.parameters["metadata"].string_value == text
    assert server.get("/v2/models/tiny/config").json()["parameters"] == {}
    assert server.get("/v2/").json() == server.get("/v2").json()
