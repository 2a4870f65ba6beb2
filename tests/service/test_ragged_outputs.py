"""Crowded photos and scaled logits, whose outputs differ in size from photo to photo, through the server."""

import base64
import io
import json
import threading
from concurrent.futures import wait
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image

from convserve.models.tasks.detection import Detected
from convserve.models.tasks.segmentation import Segmented
from convserve.service.cli import main
from convserve.service.front_end import engine_client
from tests.models.tasks.test_crowds import FOUND, ROWS, WHITE, crowd_in_bright_photos
from tests.models.tasks.test_detection import SQUARE
from tests.models.tasks.test_segmentation import assert_best_classes, bilinear, noise, planted_logits
from tests.models.tasks.tiny import ULTRALYTICS, painted, planted
from tests.service.servers import PATIENCE, ServerThread, encode, refusal, wait_until

LOGITS = noise(21, 9, 14)


def rows(result):
    return [(each["index"], each["score"], *each["box"]) for each in result["detections"]]


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def server(request, tmp_path_factory):
    if request.param == "cuda":
        pytest.importorskip("cupy")
    folder = tmp_path_factory.mktemp("ragged")
    models = crowd_in_bright_photos(folder, "crowd"), planted_logits(folder, LOGITS)
    with ServerThread(*models, device=request.param, no_tune=True, max_batch_size=2) as server:
        yield server


def test_each_photo_of_a_request_gets_all_its_boxes(server):
    photos = [encode(SQUARE), encode(WHITE, "JPEG"), encode(WHITE)]
    reply = server.post("/v1/models/crowd/predict", files=[("image", photo) for photo in photos])
    results = reply.raise_for_status().json()["results"]
    assert [rows(result) for result in results] == [[], FOUND, FOUND]
    assert not any("warnings" in result for result in results)


def test_a_crowd_has_all_its_boxes_beside_a_layers_output(server):
    (result,) = server.predict(encode(WHITE), "crowd", layers="g").raise_for_status().json()["results"]
    assert rows(result) == FOUND


def test_each_photo_of_a_request_gets_a_mask_from_scaled_logits(server):
    sizes = (211, 97), (5, 4), (40, 64)
    files = [("image", encode(painted(size), "JPEG")) for size in sizes]
    results = server.post("/v1/models/model/predict", files=files).raise_for_status().json()["results"]
    for result, size in zip(results, sizes, strict=True):
        mask = np.asarray(Image.open(io.BytesIO(base64.b64decode(result["mask"]))))
        assert_best_classes(mask, bilinear(LOGITS, *size))


def test_the_command_prints_all_the_boxes_of_a_crowd(tmp_path, capsys):
    WHITE.save(photo := tmp_path / "photo.png")
    assert main(["predict", str(crowd_in_bright_photos(tmp_path)), str(photo), "--device=cpu", "--json"]) == 0
    out, err = capsys.readouterr()
    assert rows(json.loads(out)) == FOUND
    assert "candidates" not in err


def test_a_reply_is_counted_with_every_box_that_it_may_have(tmp_path):
    path = planted(tmp_path, metadata=ULTRALYTICS, y=np.tile(ROWS.T, 3))
    with ServerThread(path, max_reply_mb=3) as server:
        assert server.predict(encode(SQUARE), "model", max_detections=2048).status_code == 200
        assert "ask for less" in refusal(server.predict(encode(SQUARE), "model", max_detections=6000), 413)


@contextmanager
def paused_at(result_type, monkeypatch):
    """For the block, whichever thread makes the first such result waits there. Gives an event for when one has."""

    def wait_then_make(result, *arguments, original=result_type.__init__, **fields):
        if not reached.is_set():
            reached.set()
            assert released.wait(PATIENCE)
        original(result, *arguments, **fields)

    reached, released = threading.Event(), threading.Event()
    monkeypatch.setattr(result_type, "__init__", wait_then_make)
    try:
        yield reached
    finally:
        released.set()


def test_the_server_answers_others_while_it_finishes_30000_candidates(tmp_path, monkeypatch):
    """The device ranks only 100 rows of this model, which the event loop would finish itself."""
    settings = {"layout": "detr", "scores": "sigmoid"}
    path = planted(tmp_path, settings, pred_boxes=np.full((100, 4), 0.5), logits=np.ones((100, 300)))
    with ServerThread(path) as server:
        with paused_at(Detected, monkeypatch) as reached:
            reply = server.predict_later(encode(SQUARE), "model", threshold=0, max_detections=30_000)
            assert reached.wait(PATIENCE)
            assert server.predict(encode(SQUARE), "model", threshold=1).status_code == 200
        assert len(reply.result().json()["results"][0]["detections"]) == 30_000


def test_a_request_may_have_photos_whose_logits_together_exceed_a_reply(tmp_path):
    path = planted_logits(tmp_path, np.ones((1, 256, 256)))  # a quarter of a megabyte for each photo
    with ServerThread(path, max_reply_mb=1) as server:
        reply = server.post("/v1/models/model/predict", files=[("image", encode(SQUARE))] * 8)
    assert len(reply.raise_for_status().json()["results"]) == 8


def test_logits_that_wait_to_be_scaled_get_no_other_request_refused(tmp_path, monkeypatch):
    path = planted_logits(tmp_path, noise(150, 64, 64))  # 2 MB of them lie at edges
    with ServerThread(path, max_inflight_mb=1, max_body_mb=1) as server:
        with paused_at(Segmented, monkeypatch) as reached:
            reply = server.predict_later(encode(SQUARE), "model")
            assert reached.wait(PATIENCE)
            assert server.predict(encode(SQUARE), "model").status_code == 200
        assert reply.result().status_code == 200


@pytest.mark.parametrize("options", [{}, {"layers": "g"}], ids=str)
def test_photos_wait_undecoded_while_too_many_logits_wait_to_be_scaled(tmp_path, monkeypatch, options):
    monkeypatch.setattr(engine_client, "WINDOW_BYTES", 2**10)
    with ServerThread(planted_logits(tmp_path, LOGITS), decode_threads=1) as server:
        with paused_at(Segmented, monkeypatch) as reached:
            first = server.predict_later(encode(SQUARE), "model", **options)
            assert reached.wait(PATIENCE)
            second = server.predict_later(encode(SQUARE), "model", **options)
            server.wait_for_queue(1)
            assert not wait([second], timeout=0.2).done
        assert first.result().status_code == second.result().status_code == 200


def test_an_engine_gets_no_more_photos_than_their_logits_have_room_for(tmp_path, monkeypatch):
    monkeypatch.setattr(engine_client, "WINDOW_BYTES", 8 * LOGITS.size)
    with ServerThread(planted_logits(tmp_path, LOGITS), decode_threads=1) as server:
        gate = server.gate("model")
        files = [("image", encode(SQUARE))] * 8
        reply = server.background.submit(server.post, "/v1/models/model/predict", files=files)
        wait_until(lambda: gate.calls)
        wait([reply], timeout=0.3)  # time for the others to gather, if they may
        gate.open()
        assert len(reply.result().json()["results"]) == 8
    assert max(gate.batch_sizes) <= 2


def test_requests_that_time_out_leave_room_for_the_next(tmp_path, monkeypatch):
    """One expires while its mask is made, and the other before it is decoded."""
    monkeypatch.setattr(engine_client, "WINDOW_BYTES", 1)
    with ServerThread(planted_logits(tmp_path, LOGITS), timeout=0.5) as server:
        wait_until(lambda: server.predict(encode(SQUARE), "model").status_code == 200)
        with paused_at(Segmented, monkeypatch):
            for _ in range(2):
                assert server.predict(encode(SQUARE), "model").status_code == 504
        wait_until(lambda: server.predict(encode(SQUARE), "model").status_code == 200)
