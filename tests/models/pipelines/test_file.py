"""A pipeline's file: as people save it, and with their mistakes."""

import sys

import pytest

import convserve
from tests.models.pipelines.tiny import blotches, classifier, finder
from tests.models.tasks.tiny import save
from tests.models.tasks.tiny_text import recognizer, text_detector

GOOD = "detector: finder\nthen: kinds.onnx\n"


@pytest.fixture
def load(tmp_path):
    finder(tmp_path, [(2, 3, 14, 12, 0), (16, 1, 31, 20, 1)], settings={"labels": ["no", "010", "größe"]})
    classifier(tmp_path)
    save(tmp_path, "y = Relu(x)", name="tensors")

    def load(text, name="both.yaml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return convserve.load(tmp_path / name, "cpu")

    return load


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1: a pipeline has the lines `detector: MODEL` and `then: MODEL`"),
        ("detector:finder\nthen:kinds.onnx", "line 1: a pipeline has the lines"),
        ("detector: finder", "it has no `then`"),
        ("detector: finder\nthen:", "line 2: then must be a single value"),
        ("detector: finder\nthen: [a, b]", "line 2: then must be a single value"),
        (GOOD + "label: [no]", "line 3: a pipeline has no 'label': there are detector, then, labels, tile"),
        (GOOD + "\nthen: finder", "line 4: then is given twice"),
        (GOOD + "labels: [no\n", "line 3: it is not YAML"),
        (GOOD + "\tlabels: no", "line 3: it is not YAML"),
        (GOOD + "labels: []", "line 3: labels is empty"),
        (GOOD + "labels:\n- no\n- gröse", r"line 5: finder has no label 'gröse': the closest are \['größe'"),
        (GOOD + "tile: 8", "line 3: tile is '8', not a tile's side in pixels, of at least 32"),
        (GOOD + "tile: yes", "line 3: tile is 'yes'"),
        (
            "# birds\ndetector: finder\nthen: kind.onnx",
            "line 3: cannot load .*kind.onnx: there is no such file",
        ),
        ("detector: kinds.onnx\nthen: finder", "line 1: kinds is not a detector: its task is classification"),
        ("detector: finder\nthen: tensors.onnx", "line 2: tensors takes tensors but no images"),
        (
            "detector: finder\nthen: both.yaml",
            "line 2: cannot load .*: a pipeline cannot lead back to itself",
        ),
        ("detector: both.yaml\nthen: finder", "line 1: the detector must be one network"),
        ((GOOD + "labels: größe").encode("cp1252"), "it is not YAML in UTF-8"),
    ],
)
def test_a_mistake_names_its_line(load, text, message):
    with pytest.raises(convserve.ModelError, match=f"^cannot load .*both.yaml: {message}"):
        load(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_is_read(load, encoding):
    model = load(
        (GOOD + "labels: [010, größe]  # only these\n").replace("\n", "\r\n").encode(encoding), "BOTH.YML"
    )
    assert repr(model) == "<convserve.Model 'BOTH' on cpu>"
    assert [bool(each.then) for each in model.predict([blotches()])[0]] == [False, True]


@pytest.mark.parametrize("labels", ["no", "[no]", "[0]"])
def test_a_label_is_its_text_or_an_index(load, labels):
    assert [bool(each.then) for each in load(f"{GOOD}labels: {labels}").predict([blotches()])[0]] == [
        True,
        False,
    ]


def test_paths_start_from_the_files_folder_and_not_from_the_working_one(load, tmp_path, monkeypatch):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    classifier(elsewhere, "other")
    monkeypatch.chdir(elsewhere)
    assert load(GOOD).predict([blotches()])[0][0].then
    with pytest.raises(convserve.ModelError, match=r"line 2: .* no such file"):
        load("detector: finder\nthen: other.onnx")


def test_text_needs_the_extra(load, tmp_path, monkeypatch):
    text_detector(tmp_path), recognizer(tmp_path)
    monkeypatch.setitem(sys.modules, "cv2", None)
    assert load(GOOD).predict([blotches()], tile=64)[0]
    with pytest.raises(convserve.ModelError, match=r"line 1: .*pip install 'convserve\[ocr\]'"):
        load("detector: lines.onnx\nthen: reader.onnx")
