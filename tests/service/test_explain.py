"""`/explain` and `?layers=`, against the library."""

import time

import numpy as np
import pytest

from convserve.service.front_end.http.schemas import ExplainReply, PredictReply
from tests.service.servers import Gate, ServerThread, encode, picture, png, refusal, scores, wait_until

EXPLAIN = "/v1/models/tiny/explain"


@pytest.fixture(scope="module")
def server(tiny, pair):
    with ServerThread(tiny, pair, max_batch_size=4, max_reply_mb=1) as server:
        yield server


def files(*photos):
    return [("file", photo) for photo in photos]


@pytest.mark.parametrize("query", [{"layer": "layer1"}, {"method": "saliency", "target": "4"}])
def test_each_image_gets_the_librarys_map(server, library, query):
    photos = png(0), png(1)
    reply = ExplainReply(**server.post(EXPLAIN, files=files(*photos), params=query).json())
    for result, expected in zip(reply.results, library.explain(photos, **query), strict=True):
        assert (result.index, result.layer, result.box) == (expected.index, expected.layer, expected.box)
        np.testing.assert_allclose(result.values, expected.values, atol=1e-6)


def test_layers_come_beside_each_answer(server, library, expected):
    photos, layers = (png(0), png(1)), ["layer2", "fc"]
    query = {"layers": ",".join(layers), "top_k": 10}
    reply = server.post("/v1/models/tiny/predict", files=files(*photos), params=query).json()
    PredictReply(**reply)
    for photo, result, wanted in zip(
        photos, reply["results"], library.activations(photos, layers), strict=True
    ):
        assert (result.keys(), scores(result)) == ({"size", "predictions", "activations"}, expected(photo))
        assert list(result["activations"]) == layers
        for name in layers:
            np.testing.assert_allclose(result["activations"][name], wanted[name], atol=1e-6)


@pytest.mark.parametrize(
    ("path", "status", "complaint"),
    [
        ("tiny/explain?target=10", 400, "no class '10'"),
        ("tiny/explain?layer=layer9", 400, "no layer 'layer9'"),
        ("tiny/explain?layer=fc", 400, "no height and width"),
        ("tiny/explain?method=lime", 400, "method"),
        ("pair/explain", 400, "no images"),
        ("tiny/predict?layers=fc,nope", 400, "no layer 'nope'"),
        ("tiny/predict?layers=", 400, "no layer ''"),
        ("tiny/predict?layers=conv1,bn1", 413, "over the limit"),
    ],
)
def test_a_bad_question_is_refused(server, path, status, complaint):
    assert complaint in refusal(server.post(f"/v1/models/{path}", content=png()), status)


@pytest.mark.parametrize(
    ("method", "path"),
    [("explain_picture", EXPLAIN), ("picture_activations", "/v1/models/tiny/predict?layers=fc")],
)
def test_predictions_neither_wait_for_inspections_nor_are_refused_for_them(tiny, method, path):
    with ServerThread(tiny, max_batch_size=1, timeout=3) as server:
        server.gates.append(gate := Gate(server.model("tiny"), method))
        slow = [server.background.submit(server.post, path, content=png(seed)) for seed in range(8)]
        server.wait_for_queue(7)  # and one is running
        time.sleep(1.5)  # half the deadline
        for count in (1, 2):
            assert server.post("/v1/models/tiny/predict", files=files(*[png()] * count)).status_code == 200
        assert not any(reply.done() for reply in slow)
        gate.open()
        assert [reply.result().status_code for reply in slow] == [200] * 8


@pytest.mark.matrix
def test_a_gpu_that_decodes_jpegs_leaves_these_to_the_host(gpu, tiny, library):
    jpeg = encode(picture(), "JPEG")
    with ServerThread(
        tiny, device="cuda", jpeg="device", max_batch_size=1, no_tune=True, no_check=True
    ) as server:
        memory = server.metric("convserve_gpu_memory_bytes")
        (found,) = server.post(EXPLAIN, content=jpeg, params={"layer": "layer2"}).json()["results"]
        wait_until(lambda: server.metric("convserve_gpu_memory_bytes") > memory)  # by the backward plan
        (result,) = server.predict(jpeg, layers="fc").json()["results"]
    np.testing.assert_allclose(found["values"], library.explain([jpeg], layer="layer2")[0].values, atol=5e-2)
    np.testing.assert_allclose(
        result["activations"]["fc"], library.activations([jpeg], ["fc"])[0]["fc"], 1e-2
    )
