"""Subcommands, flags, variables, exit statuses, and what the commands print and save."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.release.facts import assert_still_offered, json_types
from tests.release.files import LABELS
from tests.release.processes import run

pytestmark = pytest.mark.system  # each test starts several processes

ON_CPU = "--device", "cpu", "--no-tune", "--no-check"


def test_commands_keep_their_flags_and_defaults(folder):
    facts = []
    for command in (
        "serve",
        "predict",
        "summary",
        "plan",
        "check",
        "bench",
        "trace",
        "eval",
        "adapt",
        "convert",
        "explain",
    ):
        for entry in re.split(r"\n +(?=--)", run(folder, command, "--help").stdout)[1:]:
            facts.append(flag := f"{command} {entry.split()[0].rstrip(',')}")
            if default := re.search(r"default: (\S+?)(\.0)?[)\]]", entry.partition("\n\n")[0]):
                facts.append(f"{flag} = {default[1]}")
    assert_still_offered("flags", facts)


# The variables that test_http.py doesn't show at work.
BAD_VALUES = {
    "PORT": "65536", "DEVICE": "abacus", "INPUT_SIZE": "3,x", "NO_TUNE": "maybe", "NO_CHECK": "2",
    "DECODE_THREADS": "0", "MAX_QUEUE": "1.5", "TIMEOUT": "inf", "MAX_INFLIGHT_MB": "0", "GRACE": "-1",
    "MAX_INFLIGHT_PIXELS": "many", "HANG_TIMEOUT": "nan", "LOG_LEVEL": "loud", "MODELS": "'unclosed",
}  # fmt: skip


@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_bad_variable_is_named_and_exits_with_2(folder, name):
    variables = {"PORT": "0", name: BAD_VALUES[name]}
    assert f"CONVSERVE_{name}" in run(folder, "serve", status=2, **variables).stderr


@pytest.mark.parametrize("off", ["0", "False", "no", ""])
def test_a_switch_can_be_spelt_off(folder, off):
    complaint = run(folder, "serve", "--port", "0", "--model-dir", "store", status=2, ALLOW_LOAD=off).stderr
    assert "needs --allow-load" in complaint


def test_the_port_that_kubernetes_sets_is_ignored(folder):
    """The clash of names stops the server once its options are accepted, before it takes the default port."""
    flags = (
        "--device",
        "cuda:1",
        "--input-size",
        "3, 8, 8",
        "--allow-load",
        "--model-dir",
        "store",
        "--api-key",
        "k",
    )
    complaint = run(folder, "serve", "tiny", "tiny", *flags, status=2, PORT="tcp://127.0.0.1:80").stderr
    assert "two models are named tiny" in complaint


@pytest.mark.parametrize(
    ("status", "arguments"),
    [
        (2, ""),
        (2, "serve --port 0 --api-key="),
        (2, "predict tiny photos --top-k 0"),
        (2, "predict tiny photos --embeddings a.jpg"),
        (2, "trace tiny photos/a.png --json --chrome"),
        (1, "summary ./absent.onnx"),
        (1, "serve ./absent.onnx --port 0 --device cpu"),
    ],
)
def test_failures_keep_their_exit_statuses(folder, status, arguments):
    done = run(folder, *arguments.split(), status=status)
    assert done.stderr
    assert not done.stdout


def test_reports_keep_their_json(folder):
    facts = []
    for name, *arguments in (
        ("summary", "--json", "--batch-size", "2", "--input-size", "3,32,32"),
        ("plan", "--json", "--arch", "sm_86", "--batch-size", "2"),
        ("trace", "--json", "photos/a.png", *ON_CPU),
        ("trace", "--chrome", "photos/a.png", *ON_CPU),
    ):
        facts += json_types(
            json.loads(run(folder, name, "tiny", *arguments).stdout), f"{name} {arguments[0]} "
        )
    assert_still_offered("reports", facts)


def test_predict_saves_embeddings_and_goes_on_past_a_bad_file(folder):
    flags = "--json", "--top-k", "6", "--max-batch-size", "1", "--embeddings", "saved.npy", *ON_CPU
    printed = run(folder, "predict", "tiny", "bad.jpg", "photos", *flags, status=1).stdout
    lines = [json.loads(line) for line in printed.splitlines()]
    assert_still_offered("predict", json_types(lines, "lines"))
    files = json.loads((folder / "saved.files.json").read_text())
    assert files == [line["file"] for line in lines] == ["photos/a.png", "photos/inner/b.jpg"]

    embeddings = np.load(folder / "saved.npy")
    assert (embeddings.dtype, embeddings.shape) == (np.float32, (2, 8))
    powers = np.exp(embeddings @ load_file(folder / "tiny/model.safetensors")["fc.weight"].T)
    for line, row in zip(lines, powers, strict=True):
        scores = {p["label"]: p["score"] for p in line["predictions"]}
        assert scores == pytest.approx(dict(zip(LABELS, row / row.sum(), strict=True)), abs=1e-5)
