"""A model's own loop, which a file may never leave, under the server's deadline."""

import numpy as np

from convserve.models.formats.onnx import batch_trial
from tests.models.onnx.files import save
from tests.models.onnx.test_cut import IMAGE, LOOP, PIXELS, WEIGHTS
from tests.service.servers import ServerThread
from tests.service.test_protocol import entry, infer, outputs


def test_a_loop_that_never_ends_fails_its_own_request_and_frees_its_lane(tmp_path, monkeypatch):
    monkeypatch.setattr(batch_trial, "TRIAL_SECONDS", 0.02)
    path = save(tmp_path, LOOP, IMAGE, **WEIGHTS, low=0.0)
    with ServerThread(path) as server:
        for _ in range(3):  # more than it has lanes
            endless = {"inputs": [entry("x", PIXELS)], "parameters": {"timeout": 50_000}}
            assert infer(server, "model", endless).status_code == 504
        reply = infer(server, "model", {"inputs": [entry("x", np.zeros_like(PIXELS))]})
        assert outputs(reply)["y"].shape == (3, 4, 6, 5)
