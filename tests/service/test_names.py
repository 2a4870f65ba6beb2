"""Odd names and sizes in a model's files harm neither the server's replies nor its log."""

import json
import logging
import os
import shutil

import numpy as np
import pytest

import convserve
from convserve.service.shared.logs import TextFormatter
from tests.models.onnx.files import save
from tests.models.runners import runner_of
from tests.service.scenes import save_vector
from tests.service.servers import ServerThread, png, refusal

LATIN_1 = os.fsdecode(b"caf\xe9")
FORGED = "a\n2026-01-01 00:00:00,000 ERROR forged\x1b[2J"


def test_what_cannot_be_a_model_in_the_folder_is_left_out(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path / "good")
    for name in (LATIN_1, FORGED):
        shutil.copytree(tiny, tmp_path / name)
    for link, target in {"loop.onnx": "loop.onnx", "a": "b", "b": "a", "gone.onnx": "nothing"}.items():
        (tmp_path / link).symlink_to(target)
    with ServerThread(tiny, model_dir=tmp_path, allow_load=True) as server:
        assert [entry["name"] for entry in server.post("/v2/repository/index").json()] == ["good", "tiny"]
        assert server.post("/v2/repository/models/good/load").status_code == 200
        assert "not in the model folder" in refusal(server.post("/v2/repository/models/loop/load"), 404)


def test_text_that_utf8_cannot_carry_is_escaped_in_replies(tmp_path):
    path = save_vector(tmp_path, "regression").rename(tmp_path / f"{LATIN_1}.onnx")
    bare = shutil.copy(path, tmp_path / f"{LATIN_1}2.onnx")
    path.with_suffix(".convserve.json").write_text(
        json.dumps({"mean": 0, "std": 1, "labels": ["\ud83d", "b"]})
    )
    with ServerThread(f"odd={path}", f"bare={bare}") as server:
        (result,) = server.predict(png(), "odd").json()["results"]
        assert {each["label"] for each in result["predictions"]} == {r"\ud83d", "b"}
        assert r"caf\udce9" in refusal(server.predict(png(), "bare"), 400)
        for route in ("", "/odd", "/odd/labels", "/odd/summary", "/bare"):
            assert server.get(f"/v1/models{route}").status_code == 200


def test_a_name_cannot_forge_a_line_of_the_log():
    error = ValueError(FORGED)
    record = logging.LogRecord(
        "convserve", logging.INFO, "", 0, "loading %s", (FORGED,), (ValueError, error, None)
    )
    first, *others = TextFormatter().format(record).split("\n")
    assert first.endswith(r"loading a\n2026-01-01 00:00:00,000 ERROR forged\x1b[2J")
    assert others == ["  ValueError: a", r"  2026-01-01 00:00:00,000 ERROR forged\x1b[2J"]


ROW, COLUMN = np.ones((1, 1, 31623)), np.ones((1, 31623, 1))
HUGE = {
    "an input": ("y = Relu(x)", "float[N,1000000000] x", {}),
    "copies": ("y = Expand(x, shape)", "float[N,1] x", {"shape": [1, 10**9]}),
    "padding": ("y = Pad(x, pads)", "float[N,1] x", {"pads": [0, 0, 0, 10**9]}),
    "a constant": ("c = ConstantOfShape(shape) y = Add(x, c)", "float[N,1] x", {"shape": [1, 10**9]}),
    "broadcasts": ("a = Add(x, r) y = Add(a, c)", "float[N,1,1] x", {"r": ROW, "c": COLUMN}),
    "broadcast constants": ("a = Add(r, c) y = Add(x, a)", "float[N,1,1] x", {"r": ROW, "c": COLUMN}),
}


@pytest.mark.parametrize(("body", "inputs", "constants"), HUGE.values(), ids=HUGE)
def test_a_small_file_with_a_billion_outputs_is_refused(tmp_path, body, inputs, constants):
    with pytest.raises(convserve.ModelError, match="268,435,456"):
        convserve.load(save(tmp_path, body, inputs, **constants), "cpu")


def test_millions_of_outputs_are_not_named_one_by_one(tmp_path):
    assert runner_of(convserve.load(save(tmp_path, "y = Relu(x)", "float[N,5000000] x"), "cpu")).classes == 0
