import json
import pprint

import pytest

from convserve.engine.errors import ModelError
from convserve.models.formats.labels import imagenet_classes, imagenet_labels, read_labels, read_labels_file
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
        "n01440764: {}\nn01443537: {}\nn01484850: {}\n",
        "0 n01440764 {}\n1 n01443537 {}\n2 n01484850 {}\n",
        "{{0: '{}',\n 1: \"{}\",\n 2: '{}'}}",
        "{{'{2}': 2, '{0}': 0, '{1}': 1}}",
        "{{'n01440764': '{}', 'n01443537': '{}', 'n01484850': '{}'}}",
        '{{"0": "{}", "1": "{}", "2": "{}"}}',
        "['{}', '{}', '{}']",
        "[(2, '{2}'), (0, '{0}'), (1, '{1}')]",
        "[('{2}', 2), ('{0}', 0), ('{1}', 1)]",
        "# from train.py\nCLASSES = (\n    '{}',  # the first\n    '{}',\n    '{}',\n)\n",
        "0: '{}',\n1: '{}',\n2: '{}'\n",
        "'{}',\n'{}',\n'{}',\n",
        "“{}”\n“{}”\n“{}”\n",
        "{},\n{},\n{}\n",
        '{}\n"{}"\n{}\n',
        '0 {}\n"1 {}"\n2 {}\n',
        "{2} 2\n{0} 0\n{1} 1\n",
        "{}\t0\n{}\t1\n{}\t2\n",
        "'{}': 0,\n'{}': 1,\n'{}': 2,\n",
        "{} (0)\n{} (1)\n{} (2)\n",
        "[0] {}\n[1] {}\n[2] {}\n",
        "00 - {}\n01 - {}\n02 - {}\n",
        "1. {}\n2. {}\n3. {}\n",
        "1 {}\n2 {}\n3 {}\n",
        "{} 1\n{} 2\n{} 3\n",
        "1: {}\n2: {}\n4: {}\n",
        'id,name\n1,"{}"\n2,"{}"\n5,"{}"\n',
        "1) {}\n2) {}\n3) {}\n",
        "- {}\n- {}\n- {}\n",
        '"id","name"\n"0","{}"\n"1","{}"\n"2","{}"\n',
        "name;index\n{};0\n{};1\n{};2\n",
        'Signs of 2024\n\n,ClassId,SignName,count\n0,2.0,"{2}",7\n1,0.0,"{0}",9\n2,1.0,"{1}",8\n',
        "| id | name |\n|---|---|\n| 0 | {} |\n| 1 | {} |\n| 2 | {} |\n",
        "{{0:\xa0'{}',\n\xa01:\xa0'{}',\n\xa02:\xa0'{}'}}",
        "label\n{}\n{}\n{}\n",
        "# my classes\n{}\n{}\n{}\n",
        '{}, "{}", {}\n',
        "'{}', '{}', '{}'",
    ],
)
def test_a_text_file_is_read_as_people_type_it(text, tmp_path):
    (tmp_path / "labels.txt").write_bytes(text.format(*NAMES).encode())
    assert labels("labels.txt", tmp_path) == NAMES


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels.json", "{'0': 'no', '1': '010', '2': 'cat',}"),
        ("data.yaml", "nc: 3\nnames: [no, 010, cat]\n"),
        ("data.yml", "names:\n  2: cat\n  0: no\n  1: 010\n"),
    ],
)
def test_names_in_other_notations_are_taken_as_written(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    assert labels(name, tmp_path) == ("no", "010", "cat")


@pytest.mark.parametrize(
    "names",
    [
        ("2", "0", "1"),
        ("007", "1.50", "-1"),
        ("0.5", "1.5", "2.5"),
        ("1 star", "2 stars", "3 stars"),
        ("0 mg", "1 mg", "2 mg"),
        ("1 cent", "2 cent", "1 euro"),
        ("grade 0", "grade 1", "grade 2"),
        ("Type 1", "Type 2", "healthy"),
        ("7 Up", "Boeing 747", "3D printer"),
        ("1:1", "4:3", "3:2"),
        ("(0, 2)", "(4, 6)", "(8, 12)"),
        ("[UNK]", "{", "#1 fan"),
        (",", "'", '"'),
        ("label", "potter's wheel", '12" pizza'),
        ("crane", "crane", "cat"),
    ],
)
def test_names_that_look_like_indices_or_syntax_survive(names, tmp_path):
    for form in ("{}\n{}\n{}\n", "0: {}\n1: {}\n2: {}\n"):
        (tmp_path / "labels.txt").write_text(form.format(*names))
        assert labels("labels.txt", tmp_path) == names


def test_numbers_that_repeat_in_order_belong_to_the_names(tmp_path):
    (tmp_path / "labels.txt").write_text("1 door van\n2 door coupe\n2 door sedan\n")
    assert labels("labels.txt", tmp_path) == ("1 door van", "2 door coupe", "2 door sedan")


def test_quotes_keep_the_numbers_of_a_file_that_is_otherwise_in_doubt(tmp_path):
    (tmp_path / "labels.txt").write_text('"1 way"\n"2 door"\n"3 wheeler"\n')
    assert labels("labels.txt", tmp_path) == ("1 way", "2 door", "3 wheeler")


def test_class_to_idx_of_numbered_folders_goes_from_names_to_indices():
    folders = sorted(map(str, range(12)))
    config = Config({"labels": {name: index for index, name in enumerate(folders)}}, "settings")
    assert read_labels(config, "labels", 12) == tuple(folders)


@pytest.mark.parametrize("form", ["dict", "{index}: {label!r},", "{label} {index}", "{id} {label}"])
def test_imagenets_names_survive_with_their_commas_apostrophes_and_repeats(form, tmp_path):
    text = "\n".join(
        form.format(index=index, id=id, label=label) for index, (id, label) in enumerate(imagenet_classes())
    )
    literal = pprint.pformat(dict(enumerate(imagenet_labels())), width=200)
    (tmp_path / "imagenet.txt").write_text(literal if form == "dict" else text)
    assert read_labels_file(tmp_path / "imagenet.txt", 1000) == imagenet_labels()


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
        ("labels.txt", b"2: bee\n1: ant\n3: cat", "line 2 .* classes count from 0"),
        ("labels.txt", b"1 ant\n\n0 bee\n1 cat", "line 4 .* repeats the index of line 1"),
        ("labels.txt", b"1 ant\n0 bee\n3 cat", "line 3 .* skips the index 2"),
        ("labels.csv", b"id,name\n1,ant\n0,bee\n5,cat", "line 4 .* skips the index 2"),
        ("labels.txt", b"2 ant\nbee\n0 cat", "line 2 .* has no index"),
        ("labels.txt", b"my bugs\nant\nbee\ncat", "has 4 labels.* from 'my bugs' to 'cat'"),
        ("labels.txt", b"{0: 'ant',\n 1: 'bee',\n 1: 'cat'}", "line 3 of labels.txt repeats 1"),
        ("labels.txt", b"{1: 'ant',\n 2: 'bee',\n 3: 'cat'}", "'3': 'cat' has no such index"),
        ("labels.txt", b"{0: 'ant',\n 1: 'bee,\n 2: 'cat'}", "line 2: unterminated string"),
        ("labels.txt", b"{0: 'ant',\n 1: bee,\n 2: 'cat'}", "line 2 of labels.txt has something other"),
        ("labels.txt", b"{'ant', 'bee', 'cat'}", "line 1 of labels.txt has something other"),
        ("labels.txt", b"['ant', 'bee']\ncat", "line 2 of labels.txt comes after the end"),
        ("labels.json", b'{"0": "ant",\n"0": "bee",\n"2": "cat"}', "line 2 of labels.json repeats '0'"),
        ("labels.yaml", b"names:\n  0: ant\n  0: bee\n  2: cat", "line 3 of labels.yaml repeats '0'"),
        ("labels.yaml", b"names: [ant, bee", "is cut off or is not YAML"),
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
