"""Models whose inputs decide their work: a loop that may never end, and an output that may have any size."""

import numpy as np

from convserve.models.formats.onnx import batch_trial
from convserve.service.engine import operations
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


def test_a_huge_output_fails_its_own_request_in_the_engine(tmp_path, monkeypatch):
    monkeypatch.setattr(operations, "MAX_OUTPUT_VALUES", 100)
    with ServerThread(save(tmp_path, "k = Cast<to=7>(x) y = Expand(x, k)", "float[1] x")) as server:
        refusal, reply = (
            infer(server, "model", {"inputs": [entry("x", np.float32([n]))]}) for n in (101, 100)
        )
    assert (refusal.status_code, outputs(reply)["y"].shape) == (400, (100,))
    assert "101 values, over the limit of 100" in refusal.text
