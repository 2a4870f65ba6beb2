"""A model answers alike wherever its JPEGs are decoded, and uses a GPU for that only where it should."""

import gc
import pickle
from contextlib import closing

import pytest

import convserve
from convserve.engine.backend import Options
from convserve.engine.cuda.checking import jpeg as check
from convserve.engine.ops import GLOBAL_AVERAGE
from convserve.engine.tracer import Tracer
from convserve.models.checkpoint import Checkpoint
from convserve.models.images.decoding import ImageError
from convserve.models.model import Model
from convserve.models.runner import Runner
from convserve.models.tasks.classification import ClassOptions
from tests.engine.cuda.jpegs import recipe, turned
from tests.engine.cuda.test_jpeg import GIVEN_UP, NOT_TAKEN, PLAIN, RESTARTING
from tests.models.checkpoints import save_tiny_resnet
from tests.models.runners import classify, runner_of

ABOUT_THE_THREAD = {"getDevice", "ctxGetCurrent"}
"""These only say which device the calling thread has chosen."""
QUEUING_AND_WAITING = {"memcpyAsync", "graphLaunch", "streamWaitEvent", "eventRecord", "eventSynchronize"}


def loaded(jpeg="auto", tune=False):
    tracer = Tracer()
    graph = tracer.graph(
        {"output": tracer.apply("pool", GLOBAL_AVERAGE, tracer.input("input", (1, 3, 8, 8)))}
    )
    checkpoint = Checkpoint(graph, "onnx", preprocessing=recipe((8, 8), (10, 10), "BGR"))
    options = Options("cuda", 4, tune, check=False, buckets="on demand", jpeg=jpeg)
    return closing(Model(Runner("pool", checkpoint, options)))


def test_every_file_gets_the_hosts_answer_or_error(gpu):
    files = [PLAIN, *GIVEN_UP.values(), turned(RESTARTING, 7), NOT_TAKEN["progressive"], b"junk"]
    answers = {}
    for jpeg in ("auto", "host"):
        with loaded(jpeg) as model:
            assert runner_of(model).prepare_source(PLAIN).picture.is_jpeg == (jpeg == "auto")
            answers[jpeg] = list(map(repr, runner_of(model).predict_each(files, ClassOptions())))
            assert (
                pickle.loads(pickle.dumps(runner_of(model).backend.picture_factory))
                == runner_of(model).backend.picture_factory
            )
    assert answers["auto"] == answers["host"]
    assert ["truncated" in answer for answer in answers["auto"][:2]] == [False, True]


def test_a_trace_shows_the_decoding_unless_it_fell_to_the_host(gpu):
    with loaded() as model:
        steps = runner_of(model).trace_source(PLAIN).steps
        assert [step.kernel.startswith("jpeg") for step in steps[:7]] == [True] * 6 + [False]
        assert [step.start_ms for step in steps] == sorted(step.start_ms for step in steps)
        on_host = runner_of(model).trace_source(GIVEN_UP["too many blocks"]).steps
        assert [step.kernel for step in on_host] == [step.kernel for step in steps[6:]]
        with pytest.raises(ImageError, match="truncated"):
            runner_of(model).trace_source(GIVEN_UP["cut off"])


@pytest.mark.parametrize("count", [1, 3])
def test_a_batch_of_a_familiar_shape_makes_at_most_8_driver_calls_and_creates_nothing(
    emulator, tmp_path, count
):
    with closing(
        convserve.load(save_tiny_resnet(tmp_path), "cuda", max_batch_size=4, tune=False, check=False)
    ) as model:
        model.predict([PLAIN] * count)
        batch = [runner_of(model).prepare_source(RESTARTING)] * count
        assert batch[0].picture.is_jpeg
        gc.collect()  # earlier tests' models
        with emulator.listing_calls() as calls:
            classify(model, batch, top_k=5)
    work = [name for name in calls if name not in ABOUT_THE_THREAD]
    assert set(work) == QUEUING_AND_WAITING
    assert len(work) <= 8


def test_a_device_that_decodes_wrongly_is_not_used_even_if_asked_for(emulator, caplog):
    with emulator.inject(corrupt="jpeg_colour"), loaded("device") as model:
        assert not runner_of(model).prepare_source(PLAIN).picture.is_jpeg
    assert "different pixels" in caplog.text


@pytest.mark.parametrize(
    ("jpeg", "host_seconds", "on_device"), [("auto", 1e6, True), ("auto", 0, False), ("device", 0, True)]
)
def test_the_faster_decodes_unless_the_option_says_which(gpu, monkeypatch, jpeg, host_seconds, on_device):
    monkeypatch.setattr(check, "repeat", lambda *_, **__: [host_seconds])
    monkeypatch.setattr(check, "_TYPICAL", check._SMALL)
    monkeypatch.setattr(check, "_CENTRE", check._WHOLE)
    with loaded(jpeg, tune=True) as model:
        assert runner_of(model).prepare_source(PLAIN).picture.is_jpeg == on_device
