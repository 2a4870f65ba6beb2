"""A server plans the sizes of new photos without holding up any other request."""

import numpy as np
import pytest

from convserve.models.size_cache import Batch
from tests.models.onnx.files import normal, original_outputs
from tests.models.test_keep_shape import expected_scores, write_own_size
from tests.models.test_sizes import write
from tests.service.servers import Gate, ServerThread, encode, picture, refusal, scores, wait_until

KNOWN = encode(picture(0, (20, 10)))


def of_width(width):
    return encode(picture(width, (width, 9)))


@pytest.fixture
def path(tmp_path):
    return write_own_size(tmp_path)


def wait_for_requests(server, count):
    """Until so many requests wait for their sizes to be planned. No route shows this."""
    new_sizes = server.server.front_ends[0].program.registry.get("model").networks[0].new_sizes
    wait_until(lambda: len(new_sizes.waiting) == count)


def test_new_shapes_wait_apart_and_in_bounded_numbers(path, tiny):
    with ServerThread(path, tiny, max_queue=4, max_batch_size=1, workers=1) as server:
        assert server.predict(KNOWN, "model").status_code == 200
        planning, widths, waiting = server.gate("model", "at_size"), (11, 12, 12, 13), []
        for width in widths:
            waiting.append(server.predict_later(of_width(width), "model", top_k=32))
            wait_for_requests(server, len(waiting))
        assert "waiting for their input sizes" in refusal(server.predict(of_width(14), "model"), 503)
        assert [server.predict(KNOWN, name).status_code for name in ("model", "tiny")] == [200, 200]
        planning.open()
        for width, reply in zip(widths, waiting, strict=True):
            expected = expected_scores(path, picture(width, (width, 9)))
            np.testing.assert_allclose(scores(reply.result().json()["results"][0]), expected, rtol=1e-4)
        assert [graph.inputs[0].shape[3] for graph in planning.calls] == [11, 12, 13]
        assert server.metric("convserve_queue_depth") == 0


def test_a_departed_clients_shape_is_planned_only_if_another_wants_it(path):
    with ServerThread(path, workers=1) as server:
        planning = server.gate("model", "at_size")
        first = server.predict_later(of_width(11), "model")
        wait_until(lambda: planning.calls)
        route, files = "/v1/models/model/predict", [of_width(12), of_width(13)]
        leaving = [server.begin_request(route, len(file), file) for file in files]
        wait_for_requests(server, 3)
        staying = server.predict_later(of_width(13), "model")
        wait_for_requests(server, 4)
        for connection in leaving:
            connection.close()
        wait_for_requests(server, 2)
        planning.open()
        assert [reply.result().status_code for reply in (first, staying)] == [200, 200]
        assert [graph.inputs[0].shape[3] for graph in planning.calls] == [11, 13]


def test_one_request_may_have_more_shapes_than_the_cache_holds(path):
    photos = [picture(width, (width, 9)) for width in range(8, 32)] * 2
    with ServerThread(path, max_queue=2) as server:
        files = [("file", encode(photo)) for photo in photos]
        results = server.post("/v1/models/model/predict?top_k=32", files=files).json()["results"]
    expected = [expected_scores(path, photo) for photo in photos[:24]] * 2
    np.testing.assert_allclose(list(map(scores, results)), expected, rtol=1e-4)


def test_every_route_takes_a_new_size_and_refuses_an_impossible_one(tmp_path):
    path = write(tmp_path, None, padding="pads=[0,0,0,0]", keep_shape={"max_pixels": 70_000})
    with ServerThread(path, max_reply_mb=1) as server:

        def post(route, size, **params):
            return server.post(f"/v1/models/model/{route}", content=encode(picture(0, size)), params=params)

        def infer(x):
            entry = {"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.ravel().tolist()}
            return server.post("/v2/models/model/infer", json={"inputs": [entry]})

        assert np.shape(post("predict", (13, 9), layers="c").json()["results"][0]["activations"]["c"]) == (
            64,
            4,
            6,
        )
        assert "over the limit of 1 MB" in refusal(post("predict", (80, 80), layers="c"), 413)
        assert post("trace", (15, 9)).json()["steps"][0]["input_shapes"] == [[1, 3, 9, 15]]
        assert np.shape(post("explain", (17, 9)).json()["results"][0]["values"]) == (4, 8)
        assert "height 2 and width 9" in refusal(post("predict", (9, 2)), 400)
        assert "over the limit of 70,000" in refusal(post("predict", (300, 300)), 413)
        x = normal(2, 3, 7, 12)
        expected = original_outputs(path, {"x": x})[0].ravel()
        np.testing.assert_allclose(infer(x).json()["outputs"][0]["data"], expected, atol=1e-5)
        assert "height 1 and width 12" in refusal(infer(x[:, :, :1]), 400)
        assert server.get("/v1/models/model").json()["preprocessing"]["keep_shape"]["max_pixels"] == 70_000


def test_a_gpu_splits_a_batch_until_its_larger_plan_is_made(tmp_path, gpu):
    path = write(tmp_path, None, keep_shape={"inside": 12})
    photo = picture(0, (12, 6))
    with ServerThread(path, device="cuda", max_batch_size=2, no_tune=True) as server:
        assert server.predict(encode(photo), "model").status_code == 200
        with server.model("model").sizes.use(Batch((6, 12), 1, pictures=True)) as sized:
            backend = sized.backend
        growing, files = Gate(backend, "make_plans"), [("file", encode(photo))] * 8
        server.gates.append(growing)

        def predict_several():
            results = server.post("/v1/models/model/predict?top_k=32", files=files).json()["results"]
            np.testing.assert_allclose(
                list(map(scores, results)), [expected_scores(path, photo)] * 8, rtol=2e-2
            )

        wait_until(lambda: predict_several() or growing.calls)
        assert backend.largest_planned(True) == 1
        growing.open()
        wait_until(lambda: backend.largest_planned(True) == 2)
        predict_several()
