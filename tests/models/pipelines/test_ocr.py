"""Whole pages with PP-OCR's trained weights, against RapidOCR."""

import numpy as np
import pytest

from tests.models.accuracy import loaded
from tests.models.pages import page, photographed
from tests.models.pipelines.tiny import pipeline
from tests.models.wheels import RECOGNIZERS, TEXT_DETECTORS
from tests.service.servers import encode

pytestmark = pytest.mark.oracle

PAGES = {
    "upright": lambda: encode(page(1000, 1300, columns=2)),
    "tilted": lambda: encode(page(1100, 1400, 24, angle=7)),
    "tilted columns": lambda: encode(page(1240, 1750, 24, 2, angle=-4)),
    "photographed": lambda: photographed(page(1500, 2000, 30)),
    "photographed columns": lambda: photographed(page(1600, 2100, 30, 2), seed=1),
}


@pytest.fixture
def readers(fetch, tmp_path):
    """Our pipeline's file, and RapidOCR with the same two networks and without its third, which flips lines."""
    from rapidocr import RapidOCR

    def both(version, settings="", **params):
        detector, recognizer = fetch(*TEXT_DETECTORS[version]), fetch(*RECOGNIZERS[version])
        detector.with_suffix(".convserve.json").write_text(f'{{"layout": "db"{settings}}}')
        recognizer.with_suffix(".convserve.json").write_text('{"task": "text"}')
        params |= {
            "Det.model_path": str(detector),
            "Rec.model_path": str(recognizer),
            "Global.use_cls": False,
        }
        return pipeline(tmp_path, detector, recognizer), RapidOCR(params=params)

    return both


def compare(lines, expected, pixels):
    """Checks the lines' places, order and characters. Returns how many differ in their spaces."""
    np.testing.assert_allclose([each.polygon for each in lines], expected.boxes, atol=pixels)
    texts = [each.then.text for each in lines]
    assert [text.replace(" ", "") for text in texts] == [text.replace(" ", "") for text in expected.txts]
    return sum(ours != theirs for ours, theirs in zip(texts, expected.txts, strict=True))


@pytest.mark.parametrize("name", PAGES)
@pytest.mark.parametrize("version", ["v6", "v4"])
def test_a_page_has_rapidocrs_lines_in_its_order(readers, version, name):
    """A line's spaces can change with its padding, which in RapidOCR depends on the other lines in its batch.

    PP-OCRv4's change so often that RapidOCR differs from itself in one line of nine at another batch size.
    """
    path, rapidocr = readers(version)
    with loaded(path, "cpu") as model:
        (lines,) = model.predict([file := PAGES[name]()])
    assert len(lines) > 25
    # RapidOCR rounds a 12 MP photo's corners to the pixels of a copy of half the size.
    differing = compare(lines, rapidocr(file), pixels=1.5 if "photographed" in name else 0)
    assert version == "v4" or differing <= (name == "tilted columns")


def test_the_kernels_read_a_small_page(readers):
    rule = ', "keep_shape": {"min_shorter": 128, "multiple": 32, "round": "paddle"}'
    path, rapidocr = readers("v6", rule, **{"Det.limit_side_len": 128})
    file = encode(page(288, 160, 18, angle=3), "JPEG", quality=95)
    with loaded(path, "cuda in auto", check=False, jpeg="device") as model:
        (lines,) = model.predict([file])
    assert len(lines) == 3
    assert compare(lines, rapidocr(file), pixels=1) == 0
