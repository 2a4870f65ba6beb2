"""Keypoints and instance masks over HTTP: their replies, their description, and what they may cost the server."""

import numpy as np

from convserve.models.tasks.detected import Detected, Detection
from convserve.service.front_end.http.schemas import PredictReply
from tests.models.tasks.test_detection import SQUARE
from tests.models.tasks.test_instances import POSE, THINGS, assert_masks, instance_segmenter
from tests.models.tasks.tiny import painted, planted
from tests.service.servers import PATIENCE, ServerThread, encode, refusal
from tests.service.test_ragged_outputs import paused_at


def test_a_pose_model_gives_keypoints_describes_its_skeleton_and_counts_them_in_its_reply(tmp_path):
    rows = np.tile(np.r_[16, 16, 8, 8, 0.75, 0, 0, np.arange(51) / 4], (300, 1))
    path = planted(tmp_path, metadata=POSE | {"kpt_shape": [17, 3]}, y=rows.T)
    with ServerThread(path, max_reply_mb=1) as server:
        description = server.get("/v1/models/model").json()
        reply = server.predict(encode(SQUARE), "model", max_detections=100).raise_for_status().json()
        assert "ask for less" in refusal(server.predict(encode(SQUARE), "model"), 413)
    assert (description["keypoints"], description["warnings"]) == (17, [])
    assert set(np.ravel(description["skeleton"])) == set(range(17))
    (found,) = PredictReply.model_validate(reply).results[0].detections
    assert found.keypoints == tuple(map(tuple, rows[0, 7:].reshape(17, 3)))
    assert list(reply["results"][0]["detections"][0]) == ["index", "label", "score", "box", "keypoints"]


def test_masks_are_made_off_the_event_loop_and_counted_in_the_reply(tmp_path, monkeypatch):
    sizes = (203, 178), (95, 131)
    with ServerThread(instance_segmenter(tmp_path), max_reply_mb=0.1) as server:
        with paused_at(Detected, monkeypatch) as reached:
            waiting = server.predict_later(encode(SQUARE), "model")
            assert reached.wait(PATIENCE)
            reply = server.post(
                "/v1/models/model/predict", files=[("image", encode(painted(x))) for x in sizes]
            )
        assert waiting.result().status_code == 200
        assert "ask for less" in refusal(server.predict(encode(painted((3000, 3000))), "model"), 413)
    for result, size in zip(reply.raise_for_status().json()["results"], sizes, strict=True):
        assert_masks([Detection(**each) for each in result["detections"]], THINGS, size)
