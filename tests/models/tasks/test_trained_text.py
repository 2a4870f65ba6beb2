"""PP-OCR's trained networks on the kernels, at small sizes, against the CPU."""

import json

import numpy as np
import pytest

from tests.models.accuracy import loaded
from tests.models.pages import line, page
from tests.models.wheels import RECOGNIZERS, TEXT_DETECTORS

pytestmark = [pytest.mark.matrix, pytest.mark.parametrize("version", ["v4", "v6"])]


def on_both(path, settings, photo):
    path.with_suffix(".convserve.json").write_text(json.dumps(settings))
    with loaded(path, "cpu") as cpu, loaded(path, "cuda in auto", max_batch_size=1) as cuda:
        return cuda.predict([photo])[0], cpu.predict([photo])[0]


def test_a_detector_finds_the_same_lines(gpu, fetch, version):
    settings = {"layout": "db", "size": [128, 192]}
    actual, expected = on_both(fetch(*TEXT_DETECTORS[version]), settings, page(192, 128, 14))
    assert len(actual) == len(expected) == 4
    np.testing.assert_allclose([x.polygon for x in actual], [x.polygon for x in expected], atol=1)
    np.testing.assert_allclose([x.score for x in actual], [x.score for x in expected], atol=0.01)


def test_a_recogniser_reads_the_same_text(gpu, fetch, version):
    settings = {"task": "text", "size": [48, 160]}
    actual, expected = on_both(fetch(*RECOGNIZERS[version]), settings, line("Total 3.75"))
    assert actual.text == expected.text == "Total 3.75"
    assert actual.score == pytest.approx(expected.score, abs=0.01)
