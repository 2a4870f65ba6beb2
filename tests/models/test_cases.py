"""Ordinary files of kinds that people have had trouble with, against the libraries that made them."""

import json
from contextlib import closing

import pytest

import convserve
from tests.models.runners import runner_of
from tests.models.test_reference import REFERENCE

CASES = REFERENCE.with_name("cases")
EXPECTED = json.loads((CASES / "expected.json").read_text()) if CASES.is_dir() else {}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_case_gets_its_own_librarys_answer(name):
    case = EXPECTED[name]
    with closing(convserve.load(CASES / name / case["model"], "cpu")) as model:
        if "image" not in case:
            assert runner_of(model).checkpoint.graph.inputs[0].shape == (1, 3, 32, 32)
            return
        best = model.predict([CASES / name / case["image"]])[0][0]
    assert (best.label, best.score) == (case["label"], pytest.approx(case["score"], abs=1e-3))
