"""`Accept: image/png` on /predict."""

import base64
import json

import pytest
from PIL import Image

from convserve.models.tasks.image import OutputImage
from convserve.models.tasks.segmentation import Segmented
from tests.models.tasks.tiny import save
from tests.service import scenes
from tests.service.servers import PATIENCE, ServerThread, encode, refusal, wait_until
from tests.service.test_ragged_outputs import paused_at

PHOTO, PNG = scenes.turned_photo(), {"Accept": "image/png"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("png")
    settings = {"task": "image", "mean": 0, "std": 1}
    save(folder, "y = ReduceSum(x, channels)", settings, name="depth", channels=[1])
    save(folder, "y = Relu(x)", settings, name="restored")
    scenes.save_detector(folder)
    scenes.save_segmenter(folder)
    with ServerThread(*folder.glob("*.onnx"), cors_origin=["*"]) as server:
        yield server


def result_headers(reply):
    prefix = "x-result-"
    return {
        name.removeprefix(prefix): json.loads(reply.headers[name]) for name in reply.headers if prefix in name
    }


@pytest.mark.parametrize(("model", "field"), [("mask", "mask"), ("depth", "image"), ("restored", "image")])
def test_the_body_is_the_results_png_and_the_headers_say_how_to_read_it(server, model, field):
    as_json, reply = (
        server.predict(PHOTO, model),
        server.predict(PHOTO, model, PNG | {"Origin": "http://page.test"}),
    )
    (result,) = as_json.json()["results"]
    assert reply.headers["Content-Type"] == "image/png"
    assert reply.content == base64.b64decode(result[field])
    assert reply.headers["X-Model-Fingerprint"] == as_json.headers["X-Model-Fingerprint"]
    wanted = {"mask": {"classes": [0, 1, 2]}, "depth": {"range": result.get("range")}, "restored": {}}
    assert result_headers(reply) == wanted[model]
    assert "X-Result-Range" in reply.headers["Access-Control-Expose-Headers"]


def test_a_warning_stays_text_in_its_header(server):
    odd = {"größe\r\nX-Other: \x7f": 1}
    (result,) = server.predict(PHOTO, "mask", **odd).json()["results"]
    assert result_headers(server.predict(PHOTO, "mask", PNG, **odd))["warnings"] == result["warnings"]


@pytest.mark.parametrize(
    ("accept", "chosen"),
    [
        ("image/*", "image/png"),
        ("IMAGE/PNG, */*", "image/png"),
        ("application/json;q=0.5, image/png;q=0.9", "image/png"),
        ("*/*", "application/json"),
        ("text/plain", "application/json"),
        ("image/png, application/json", "application/json"),
        ("image/png;q=0.5, */*", "application/json"),
        ("image/png; q=0, image/*", "application/json"),
    ],
)
def test_the_preferred_type_is_sent(server, accept, chosen):
    assert server.predict(PHOTO, "mask", {"Accept": accept}).headers["Content-Type"] == chosen


@pytest.mark.parametrize(
    ("path", "photos", "cause"),
    [
        ("boxes/predict", 1, "boxes gives boxes"),
        ("mask/predict", 2, "one image, not of 2"),
        ("mask/predict?layers=y", 1, "layers"),
    ],
)
def test_what_cannot_be_a_png_is_refused_unless_json_will_do(server, path, photos, cause):
    def post(accept):
        return server.post(f"/v1/models/{path}", files=[("file", PHOTO)] * photos, headers={"Accept": accept})

    runs = server.metric("convserve_batch_size_count")
    assert cause in refusal(post("image/png"), 406)
    assert server.metric("convserve_batch_size_count") == runs
    assert len(post("image/png, */*;q=0.1").json()["results"]) == photos
    assert server.metric("convserve_batch_size_count") > runs


@pytest.mark.parametrize(
    ("task", "result_type", "size"),
    [("image", OutputImage, (1100, 1000)), ("segmentation", Segmented, (2200, 2000))],
)
def test_a_large_image_is_made_off_the_event_loop_and_waits_for_the_pixel_budget(
    tmp_path, monkeypatch, task, result_type, size
):
    path = save(tmp_path, "y = Relu(x)", {"task": task, "mean": 0, "std": 1})
    large = encode(Image.new("1", size))
    with ServerThread(path, max_inflight_pixels=2_000_000, workers=1) as server:
        counters = server.server.counters
        with paused_at(result_type, monkeypatch) as reached:
            first = server.predict_later(large, "model")
            assert reached.wait(PATIENCE)
            assert sum(counters.reserved_pixels) == 1_100_000
            second = server.predict_later(large, "model")
            wait_until(lambda: any(counters.waiting_for_pixels_since))
            assert server.predict(PHOTO, "model").status_code == 200
            assert not second.done()
        assert first.result().json()["results"] == second.result().json()["results"]
        assert sum(counters.reserved_pixels) == 0
