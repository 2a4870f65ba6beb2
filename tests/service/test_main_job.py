"""`convserve serve` with timm's ResNet-50 and MobileNetV2 on tuned kernels, against timm's answers for real photos."""

import numpy as np
import pytest
from PIL import Image

from benchmarks.comparison import ERROR_FACTOR
from tests import emulator
from tests.models.accuracy import assert_close
from tests.models.test_reference import REFERENCE
from tests.service import servers
from tests.service.servers import ServerProcess, scores

PHOTOS = REFERENCE / "photos"
pytestmark = pytest.mark.skipif(
    not REFERENCE.is_dir(), reason="the reference photos are not beside the checkout"
)

# The emulator is too slow for the tuner's budget, so it times each layer's likeliest established candidate and
# its likeliest one on trial, once each. Its times are made up, and here they let a verified trial win.
# Whole plans are not run to be timed, and the first launch that is tried without its early start stays so.
BRIEF_TUNING = """
from convserve.engine.cuda.tuning import cache
from convserve.engine.cuda.tuning import planner
from convserve.engine.cuda.tuning import profiler
from convserve.engine.cuda.tuning import tuner
from convserve.engine.cuda.workspace import Workspace
from convserve.service.cli import main

def likeliest(problems, known):
    choices = reversed(tuner.schedule(problems, known))
    return list({(problem, launch.needs_timing): (problem, launch) for problem, launch in choices}.values())

def tune(choices, measure):
    return tuner.tune(choices, lambda problem, x: measure(problem, x) / (1 + x.needs_timing), budget=900)

planner.schedule, planner.tune = likeliest, tune
cache.TimingCache.read, cache.TimingCache.add = lambda _: {}, lambda *_: None
profiler.LAUNCHES_PER_GRAPH = profiler.REPLAYS = profiler.VOTERS = 1
Workspace.time = lambda workspace, graph, plan: 0.5 if plan.serialized else 1.0
raise SystemExit(main())
"""


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(servers, "PATIENCE", 900)


def served_scores(name, files, folder):
    """Every class's score for each photo, from a server whose kernels were chosen by timings."""
    launcher = ("-m", "tests.emulator", "-c", BRIEF_TUNING) if emulator.active() else ("-m", "convserve")
    arguments = f"timm/{name}", "--device", "cuda", "--max-batch-size", 1
    with ServerProcess(folder, *arguments, launcher=launcher) as server:
        plan = server.get(f"/v1/models/{name}/plan").json()
        replies = [server.predict((PHOTOS / file).read_bytes(), name, top_k=1000) for file in files]
    assert plan["chosen_by"] == "timings"
    assert not emulator.active() or any(launch["kernel"] == "resnet_unit_tma" for launch in plan["launches"])
    return np.array([scores(reply.json()["results"][0]) for reply in replies])


def totals(logits):
    """All that a softmax loses of the logits."""
    return np.logaddexp.reduce(logits, axis=1, keepdims=True)


def assert_same_answers(found, logits):
    assert np.abs(found - np.exp(logits - totals(logits))).max() < 0.01
    np.testing.assert_array_equal(found.argmax(1), logits.argmax(1))


@pytest.mark.matrix
def test_resnet50_gives_timms_answers_for_photos_over_http(gpu, tmp_path):
    with np.load(REFERENCE / "logits.npz") as reference:
        files, expected = reference["files"][::6], reference["resnet50.a1_in1k"][::6]
    found = served_scores("resnet50.a1_in1k", files, tmp_path)
    assert_same_answers(found, expected)
    assert_close(np.log(found) + totals(expected), expected, 5e-3)


@pytest.mark.oracle
def test_mobilenet_v2_gives_timms_answers_for_photos_over_http(gpu, tmp_path):
    timm, torch = pytest.importorskip("timm"), pytest.importorskip("torch")
    from benchmarks.pytorch import at_its_best

    name, files = "mobilenetv2_100.ra_in1k", sorted(path.name for path in PHOTOS.iterdir())[::3]
    model = timm.create_model(f"hf-hub:timm/{name}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    batch = torch.stack([transform(Image.open(PHOTOS / file).convert("RGB")) for file in files])
    with torch.no_grad():
        expected, in_fp16 = model(batch).numpy(), at_its_best(model, "cpu")(batch.half()).float().numpy()
    found = served_scores(name, files, tmp_path)
    assert_same_answers(found, expected)

    # Rounding these weights to fp16 moves the logits by up to 1e-2, so the bar is PyTorch's own error on each photo.
    ours, theirs = (np.std(logits - expected, axis=1) for logits in (np.log(found), in_fp16))
    np.testing.assert_array_less(ours, ERROR_FACTOR * theirs)
