"""A text recogniser alone."""

import numpy as np
import pytest
from PIL import Image

import convserve
from convserve.models.formats.readers import read_checkpoint
from convserve.models.size_cache import MAX_SIZES
from convserve.models.tasks.logical_order import logical_order
from convserve.models.tasks.task import OutputError
from tests.models.accuracy import loaded
from tests.models.runners import runner_of
from tests.models.tasks.tiny_text import recognizer, stripes

SURE = 1 / (1 + np.exp(-4) + 3 * np.exp(-16))
"""The probability of a pure colour's class."""


def read(path, *images, **options):
    with convserve.load(path, "cpu", **options) as model:
        return model.predict(list(images))


def test_repeats_are_merged_and_then_blanks_dropped(tmp_path, device):
    with loaded(recognizer(tmp_path), device, max_batch_size=2) as model:
        short, empty, long = model.predict([stripes("rr-rgg  b-"), stripes("---"), stripes("rgb" * 15, 96)])
    assert (short.text, empty.text, long.text) == ("rrg b", "", "rgb" * 15)
    assert [short.score, empty.score, long.score] == pytest.approx([SURE, 0, SURE], abs=1e-3)
    assert short.to_json() == {"size": (80, 48), "text": "rrg b", "score": short.score}
    assert short.to_table() == (("text", "score"), [("rrg b", short.score)])
    assert short.to_text() == [f"{short.score:8.2%}  rrg b"]


@pytest.mark.parametrize("ending", ["y = Identity(logits)", "y = LogSoftmax<axis=2>(logits)"])
def test_logits_get_a_softmax(tmp_path, ending):
    (line,) = read(recognizer(tmp_path, ending=ending), stripes("gb"))
    assert (line.text, line.score) == ("gb", pytest.approx(SURE))


@pytest.mark.parametrize("ending", ["y = Log(logits)", "z = Log(logits) y = Softmax<axis=2>(z)"])
def test_an_output_that_is_not_finite_is_an_error(tmp_path, ending):
    with pytest.raises(OutputError, match="non-finite"):
        read(recognizer(tmp_path, {"scores": "none"}, ending=ending), stripes("r"))


def test_widths_fall_on_a_short_ladder_with_little_padding(tmp_path):
    recipe = read_checkpoint(recognizer(tmp_path)).preprocessing
    crops = {width: recipe.crop(48, width) for width in range(1, 20_000, 3)}
    assert len({crop.size for crop in crops.values()}) <= MAX_SIZES + 1
    assert all(crop.size[1] <= 1.2 * width for width, crop in crops.items() if 320 <= width <= 3200)
    crop = recipe.crop(31, 100)
    assert (crop.resized, crop.corner, crop.size, crop.fill) == ((48, 155), (0, 0), (48, 320), (128,) * 3)


def test_a_line_of_any_proportions_is_read(tmp_path):
    very_long, upright = Image.new("RGB", (30_000, 2), "red"), Image.new("RGB", (1, 3000), "red")
    squeezed, narrow = read(recognizer(tmp_path), very_long, upright)
    assert (squeezed.text, narrow.text, narrow.warnings) == ("r", "", None)
    assert "75.0 times narrower" in squeezed.warnings[0]


@pytest.mark.parametrize(
    ("sides", "settings", "options", "widths"),
    [
        ("48,W", {}, {}, [320, 544]),
        ("48,640", {}, {}, [640, 640]),
        ("H,W", {"size": [48, 800]}, {}, [800, 800]),
        ("H,W", {}, {"input_size": (3, 48, 800)}, [800, 800]),
        ("H,W", {"sizes": [[48, 800], [48, 160]]}, {}, [160, 800]),
        ("H,W", {"keep_shape": {"widths": [64, 1024]}}, {}, [64, 1024]),
    ],
)
def test_a_line_keeps_its_proportions_at_fixed_sizes_too(tmp_path, sides, settings, options, widths):
    lines = stripes("rgb"), stripes("rgb" * 20)
    with convserve.load(recognizer(tmp_path, settings, sides=sides), "cpu", **options) as model:
        assert [each.text for each in model.predict(list(lines))] == ["rgb", "rgb" * 20]
        recipe = runner_of(model).checkpoint.preprocessing
    assert [recipe.geometry(line).crop.size for line in lines] == [(48, width) for width in widths]


@pytest.mark.parametrize(
    ("labels", "file", "text"),
    [
        (["x", "y", "z"], None, "xyz "),
        (["x", "y", "z", "_"], None, "xyz_"),
        (["blank", "x", "y", "z", "_"], None, "xyz_"),
        ("keys.txt", "\u3000\n\u2028\n\xa0\n", "\u3000\u2028\xa0 "),
        ("keys.txt", "\ufeff[\r\n'\r\n#", "['# "),
    ],
)
def test_labels_give_the_alphabet_and_are_never_stripped(tmp_path, labels, file, text):
    (tmp_path / "keys.txt").write_bytes((file or "").encode())
    (line,) = read(recognizer(tmp_path, {"labels": labels}), stripes("rgb "))
    assert line.text == text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"alphabet": None},
            'alphabet is missing: in reader.convserve.json, set "labels" .* 3 or 4 characters',
        ),
        ({"alphabet": "a\nb"}, "its metadata lists 2 characters, but the model's 5 classes need 4"),
        ({"settings": {"labels": [1, 2, 3]}}, "not a list of characters in quotes"),
        ({"settings": {"labels": "keys.txt"}}, "keys.txt cannot be read"),
        ({"settings": {"sizes": [[48, 320], [96, 320]]}}, "the same height"),
        ({"ending": "y = Identity(scores)"}, r"a text recogniser's is \[batch, steps, classes\]"),
    ],
)
def test_a_recogniser_that_cannot_be_read_says_why(tmp_path, options, message):
    with pytest.raises(convserve.ModelError, match=message):
        read_checkpoint(recognizer(tmp_path, **options))


def test_a_file_with_an_alphabet_and_no_settings_says_what_to_add(tmp_path):
    with pytest.raises(convserve.InputError, match=r'put {"task": "text"} in reader\.convserve\.json'):
        read(recognizer(tmp_path, None), stripes("r"))


def test_the_threshold_is_only_for_a_pipeline(tmp_path):
    with convserve.load(recognizer(tmp_path, {"threshold": 0.99}), "cpu") as model:
        assert runner_of(model).task.threshold == 0.99
        assert model.predict([stripes("r")])[0].text == "r"


def test_arabic_is_given_in_logical_order(tmp_path):
    (line,) = read(recognizer(tmp_path, alphabet="\u0628\n\u062a\n7"), stripes("b rg"))
    assert line.text == "\u062a\u0628 7"


@pytest.mark.parametrize(
    ("as_seen", "as_typed"),
    [
        ("plain (text) 1.5", "plain (text) 1.5"),
        ("FED CBA", "ABC DEF"),
        ("FED 1,250.75 CBA", "ABC 1,250.75 DEF"),
        ("34 12 CBA", "ABC 12 34"),
        (".(FED) CBA", "ABC (DEF)."),
        ("HGFED new york 7 CBA", "ABC new york 7 DEFGH"),
        ("it says FED 12 CBA in arabic", "it says ABC 12 DEF in arabic"),
    ],
)
def test_numbers_and_latin_words_keep_their_direction(as_seen, as_typed):
    """Capitals stand for Arabic letters."""
    arabic = {ord("A") + index: 0x62A + index for index in range(8)}
    assert logical_order(as_seen.translate(arabic)) == as_typed.translate(arabic)
