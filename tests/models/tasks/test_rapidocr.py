"""PP-OCR's detectors and recognisers, each alone, against RapidOCR with the same weights."""

import json

import numpy as np
import pytest

import convserve
from tests.models.pages import line, page, sentence
from tests.models.wheels import RECOGNIZERS, TEXT_DETECTORS

pytestmark = [pytest.mark.oracle, pytest.mark.parametrize("version", ["v4", "v6"])]


def both(path, settings, part):
    """Our model, and RapidOCR with the same file as its `Det` or its `Rec`."""
    rapidocr = pytest.importorskip("rapidocr")
    path.with_suffix(".convserve.json").write_text(json.dumps(settings))
    options = {f"{part}.model_path": str(path), "Global.log_level": "error"}
    return convserve.load(path, "cpu"), rapidocr.RapidOCR(params=options)


def recognized(rapidocr, photo):
    """The text and score from its recogniser alone. The whole of RapidOCR would first resize a long or a low line."""
    from rapidocr.ch_ppocr_rec import TextRecInput

    result = rapidocr._load_rec_model()(TextRecInput(np.asarray(photo)[..., ::-1].copy()))
    return result.txts[0], result.scores[0]


def test_lines_have_rapidocrs_corners_and_order(fetch, version):
    """They are equal unless RapidOCR resizes or pads the photo first, which gives its network other pixels."""
    ours, theirs = both(fetch(*TEXT_DETECTORS[version]), {"layout": "db"}, "Det")
    cases = {
        "a page": (page(620, 800), 0),
        "slanted columns": (page(900, 500, columns=2, angle=7), 0),
        "a receipt": (page(300, 1300, 16), 0),
        "a word": (line("Total 3.75"), 0),
        "a large photo": (page(2600, 900, 50), 3),
        "a strip": (line(sentence(8)), 2),
        "a thin strip": (line(sentence(30), 16, 3), 2),
        "a tiny photo": (line("Hi", 12, 2), 2),
    }
    with ours:
        for name, (photo, pixels) in cases.items():
            (lines,), expected = ours.predict([photo]), theirs(photo, use_cls=False, use_rec=False)
            assert len(lines) == len(expected.boxes) > 0, name
            np.testing.assert_allclose(
                [each.polygon for each in lines], expected.boxes, 0, pixels, err_msg=name
            )
            if not pixels:  # RapidOCR does not sort its scores along with its boxes
                scores = sorted(each.score for each in lines)
                np.testing.assert_allclose(scores, sorted(expected.scores), atol=1e-4, err_msg=name)


def test_a_line_that_gets_the_same_padding_has_rapidocrs_text_and_score(fetch, version):
    ours, theirs = both(fetch(*RECOGNIZERS[version]), {"task": "text"}, "Rec")
    lines = [line(sentence(1 + seed % 3, seed), 14 + 3 * seed) for seed in range(9)]
    lines += [line(sentence(width // 70, width)).resize((width, 48)) for width in (456, 1104, 3200)]
    with ours:
        for photo, read in zip(lines, ours.predict(lines), strict=True):
            text, score = recognized(theirs, photo)
            assert (read.text, read.score) == (text, pytest.approx(score, abs=2e-3))


def test_with_other_padding_as_many_lines_are_right_as_in_rapidocr(fetch, version):
    """PP-OCRv4's spaces depend on the padding in RapidOCR too, where the other lines of a batch decide it."""
    ours, theirs = both(fetch(*RECOGNIZERS[version]), {"task": "text"}, "Rec")
    texts = [sentence(words, words) for words in range(4, 44)]
    lines = [line(text, 16 + len(text) % 20) for text in texts]
    with ours:
        actual = [each.text for each in ours.predict(lines)]
    expected = [recognized(theirs, photo)[0] for photo in lines]
    if version == "v4":
        actual, expected, texts = ([x.replace(" ", "") for x in each] for each in (actual, expected, texts))
    assert np.equal(actual, texts).sum() >= np.equal(expected, texts).sum() > 35
