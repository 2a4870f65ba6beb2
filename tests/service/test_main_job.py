"""`convserve serve timm/resnet50.a1_in1k` on tuned kernels, against timm's answers for real photos."""

import numpy as np
import pytest

from tests import emulator
from tests.models.accuracy import assert_close
from tests.models.test_reference import REFERENCE
from tests.service import servers
from tests.service.servers import ServerProcess, scores

NAME = "resnet50.a1_in1k"

# The emulator is too slow for the tuner's budget, so it times each layer's likeliest established candidate and
# its likeliest one on trial, once each. Its times are made up, and here they let a verified trial win.
BRIEF_TUNING = """
from convserve.engine.cuda.tuning import cache
from convserve.engine.cuda.tuning import planner
from convserve.engine.cuda.tuning import testbed
from convserve.engine.cuda.tuning import tuner
from convserve.service.cli import main

def likeliest(problems, known):
    choices = reversed(tuner.schedule(problems, known))
    return list({(problem, launch.needs_timing): (problem, launch) for problem, launch in choices}.values())

def tune(choices, measure):
    return tuner.tune(choices, lambda problem, x: measure(problem, x) / (1 + x.needs_timing), budget=900)

planner.schedule, planner.tune = likeliest, tune
cache.TimingCache.read, cache.TimingCache.add = lambda _: {}, lambda *_: None
testbed.LAUNCHES_PER_GRAPH = testbed.REPLAYS = testbed.JURY = 1
raise SystemExit(main())
"""


@pytest.mark.matrix
@pytest.mark.skipif(not REFERENCE.is_dir(), reason="the reference photos are not beside the checkout")
def test_photos_over_http_get_timms_answers_from_tuned_kernels(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(servers, "PATIENCE", 900)
    with np.load(REFERENCE / "logits.npz") as reference:
        files, expected = reference["files"][::6], reference[NAME][::6]
    launcher = ("-m", "tests.emulator", "-c", BRIEF_TUNING) if emulator.active() else ("-m", "convserve")
    arguments = f"timm/{NAME}", "--device", "cuda", "--max-batch-size", 1
    with ServerProcess(tmp_path, *arguments, launcher=launcher) as server:
        plan = server.get(f"/v1/models/{NAME}/plan").json()
        replies = [
            server.predict((REFERENCE / "photos" / file).read_bytes(), NAME, top_k=1000) for file in files
        ]

    assert plan["chosen_by"] == "timings"
    assert not emulator.active() or any(launch["config"].get("wgmma") for launch in plan["launches"])
    found = np.array([scores(reply.json()["results"][0]) for reply in replies])
    totals = np.logaddexp.reduce(expected, axis=1, keepdims=True)  # all that a softmax loses of the logits
    assert_close(np.log(found) + totals, expected, 5e-3)
    assert np.abs(found - np.exp(expected - totals)).max() < 0.01
    np.testing.assert_array_equal(found.argmax(1), expected.argmax(1))
