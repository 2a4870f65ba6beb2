"""All of the GPU benchmark that can run without a GPU, so that a real run isn't spent on typos."""

import sys
import time
from contextlib import nullcontext
from unittest.mock import create_autospec

import numpy as np
import pytest

pytestmark = pytest.mark.oracle


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def benchmark(torch):
    from benchmarks import gpu

    return gpu


@pytest.fixture
def torch_without_a_gpu(torch, monkeypatch):
    """torch.cuda's calls do nothing but check their names and signatures. Every replay takes 2 ms."""
    for name in ("Stream", "CUDAGraph", "Event", "current_stream", "stream", "graph", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, create_autospec(getattr(torch.cuda, name)))
    torch.cuda.stream.return_value = nullcontext()
    torch.cuda.graph.return_value.__exit__.return_value = False
    torch.cuda.current_stream.return_value = torch.cuda.Stream.return_value
    torch.cuda.Event.return_value.elapsed_time.return_value = 2.0
    return torch


@pytest.mark.parametrize("name", ["resnet50", "mobilenetv2_100", "efficientnet_b0", "mobilenetv3_large_100"])
def test_the_rival_has_no_batch_norm_left_and_the_same_logits(torch, benchmark, name):
    from benchmarks import pytorch
    from benchmarks.random_weights import random_timm_model

    model, images, cpu = random_timm_model(name), benchmark.random_images(2, 64), torch.device("cpu")
    expected = pytorch.reference(model, images, cpu)
    folded = pytorch.fold_batch_norms(model)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in folded.modules())
    assert benchmark.worst_error(pytorch.reference(folded, images, cpu), expected) < 1e-4
    assert benchmark.worst_error(expected[::-1], expected) > 4 * benchmark.TOLERANCE, "a mix-up would pass"
    for weight in pytorch.at_its_best(model, cpu).parameters():
        assert weight.dtype == torch.float16
        assert weight.ndim != 4 or weight.is_contiguous(memory_format=torch.channels_last)


def test_our_side_is_checked_and_timed_on_the_gpu(torch_without_a_gpu, benchmark, gpu, monkeypatch):
    monkeypatch.setattr(benchmark, "WARM_UP", 1)
    monkeypatch.setattr(benchmark, "REPEATS", 1)
    args = benchmark.parse(["--size", "32", "--batch-sizes", "1", "2", "--no-tune"])
    rows = list(benchmark.compare("mobilenetv2_035", args, torch_without_a_gpu.device("cpu")))
    assert [(row.batch_size, row.correct, row.theirs.ms) for row in rows] == [(1, True, 2), (2, True, 2)]
    assert all(row.ours.ms > 0 for row in rows)
    assert torch_without_a_gpu.cuda.CUDAGraph.return_value.replay.call_count == 4
    assert str(rows[0]).count("|") == benchmark.HEADER.splitlines()[0].count("|")


@pytest.mark.parametrize("fault", [np.nan, np.inf, 1.01])
def test_one_wrong_logit_costs_the_row_its_speed_up(benchmark, fault):
    expected = np.ones((3, 1000), np.float32)
    actual = expected.copy()
    actual[1, 500] = fault
    theirs = benchmark.Side(1e-3, 3.0)
    wrong, right = (
        benchmark.Side(benchmark.worst_error(logits, expected), 2.0) for logits in (actual, expected)
    )
    assert str(benchmark.Row("net", 8, wrong, theirs)).endswith("| WRONG |")
    assert str(benchmark.Row("net", 8, right, theirs)).endswith("| 2.000 | 3.000 | 4,000 | 2,667 | 1.50x |")


def test_a_model_that_hangs_or_crashes_is_reported(benchmark):
    assert benchmark.run_for(60, sys.exit, 0) is None
    assert benchmark.run_for(60, sys.exit, 1) == "failed"
    assert benchmark.run_for(1, time.sleep, 60) == "stopped after its 1 s of the budget"


def test_the_budget_holds_and_every_model_gets_a_turn(torch, benchmark, monkeypatch, capsys):
    turns = []

    def overrun(seconds, *_):
        turns.append(seconds)
        return "stopped"

    monkeypatch.setattr(benchmark, "run_for", overrun)
    monkeypatch.setattr(benchmark, "monotonic", lambda: sum(turns))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Some GPU")
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 9)
    assert benchmark.main([]) == 1
    assert len(turns) == 4
    assert min(turns) > 60
    assert sum(turns) < 8 * 60 - 20  # and the imports before
    output = capsys.readouterr().out
    assert output.startswith("Some GPU")
    assert "Incomplete: resnet50 stopped" in output
