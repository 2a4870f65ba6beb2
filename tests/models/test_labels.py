import json

import pytest

from convserve.engine.errors import ModelError
from convserve.models.formats.labels import read_labels
from convserve.models.formats.readers import read_checkpoint
from convserve.models.sources.config import Config
from tests.models.checkpoints import save_tiny_resnet

NAMES = ("ant", "bee, honey bee", "café")


def labels(value, folder=None):
    return read_labels(Config({"labels": value}, "settings"), "labels", 3, folder)


@pytest.mark.parametrize(
    "value",
    [
        list(NAMES),
        {"2": NAMES[2], "0": NAMES[0], "1": NAMES[1]},
        {NAMES[2]: 2, NAMES[0]: 0, NAMES[1]: 1},
        {str(index): [f"n0{index}", name] for index, name in enumerate(NAMES)},
        [{"id": index, "name": NAMES[index]} for index in (1, 2, 0)],
    ],
)
def test_the_usual_shapes_mean_the_same_in_the_settings_and_in_a_file(value, tmp_path):
    assert labels(value) == NAMES
    for document in (value, {"classes": value, "version": 1}):
        (tmp_path / "names.JSON").write_text(json.dumps(document))
        assert labels("names.JSON", tmp_path) == NAMES


@pytest.mark.parametrize(
    "text",
    [
        "{}\n{}\n{}",
        "\ufeff{} \r\n{}\r\n\r\n{}\r\n\r\n",
        "0 {}\n1 {}\n2 {}\n",
        "2: {2}\n0: {0}\n1: {1}\n",
        "n01440764 {}\nn01443537 {}\nn01484850 {}\n",
    ],
)
def test_a_text_file_has_a_name_on_each_line(text, tmp_path):
    (tmp_path / "labels.txt").write_bytes(text.format(*NAMES).encode())
    assert labels("labels.txt", tmp_path) == NAMES


def test_numbers_that_are_not_the_indices_belong_to_the_names(tmp_path):
    (tmp_path / "labels.txt").write_text("20 km/h\n30 km/h\n50 km/h\n")
    assert labels("labels.txt", tmp_path) == ("20 km/h", "30 km/h", "50 km/h")
    assert labels({"7": 0, "8": 1, "9": 2}) == ("7", "8", "9")


@pytest.mark.parametrize(
    ("name", "contents", "complaint"),
    [
        ("labels.txt", b"\n", "has 0 labels, and the model has 3 classes"),
        ("labels.txt", b"ant\nbee\n", "has 2 labels, and the model has 3 classes"),
        ("labels.txt", "\n".join(NAMES).encode("utf-16"), "is not UTF-8"),
        ("labels.json", b'{"1": "ant", "2": "bee", "3": "cat"}', "does not name the classes 0 to 2"),
        ("labels.json", b'{"ant": 0, "bee": 0, "cat": 1}', "does not name the classes 0 to 2"),
        ("labels.json", b'["ant", ', "is cut off or is not JSON"),
        ("missing.txt", None, "cannot be read: No such file"),
        ("../labels.txt", None, "must name a file beside it"),
    ],
)
def test_a_refusal_names_its_cause(name, contents, complaint, tmp_path):
    if contents:
        (tmp_path / name).write_bytes(contents)
    with pytest.raises(ModelError, match=complaint):
        labels(name, tmp_path)


def test_half_a_surrogate_pair_becomes_text_that_can_be_sent():
    assert labels(["a", "b\ud83d", "c"])[1] == "b\\ud83d"


def test_timms_descriptions_replace_its_ids(tmp_path):
    config = save_tiny_resnet(tmp_path / "model", classes=3) / "config.json"
    names = {"label_names": ["n1", "n2", "n3"], "label_descriptions": {"n3": "cat", "n1": "ant"}}
    config.write_text(json.dumps(json.loads(config.read_text()) | names))
    assert read_checkpoint(config.parent).labels == ("ant", "n2", "cat")
