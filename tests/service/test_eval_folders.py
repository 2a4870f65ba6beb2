"""How `convserve eval` finds each subfolder's class, with a model that reads its answer from a pixel."""

import json

import numpy as np
import pytest
from PIL import Image

from convserve.models.formats.labels import imagenet_labels
from convserve.service.cli import main
from tests.models.checkpoints import save_tiny_resnet
from tests.models.onnx import files

IMAGENETTE = {"n01440764": 0, "n02102040": 217, "n03000684": 491, "n03888257": 701}
TWELVE = [str(number) for number in range(12)]


def in_order(folders):
    return {folder: index for index, folder in enumerate(folders)}


@pytest.fixture
def evaluate(tmp_path, capsys):
    """Each folder gets a picture for which the model answers the given class. Gives the top-1, or the refusal."""

    def run(answers, labels=None, classes=None):
        classes = classes or len(labels)
        body = "a = Flatten(x) b = Gemm(a, digits) c = Sub(b, indices) d = Abs(c) y = Neg(d)"
        digits = 255 * np.array([[100.0], [1], [0]])
        path = files.save(
            tmp_path, body, "float[N,3,1,1] x", digits=digits, indices=np.arange(float(classes))
        )
        settings = {"mean": 0, "std": 1, "task": "classification", "scores": "softmax", "labels": labels}
        path.with_suffix(".convserve.json").write_text(json.dumps(settings))
        for folder, answer in answers.items():
            (tmp_path / "data" / folder).mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (1, 1), (*divmod(answer, 100), 0)).save(tmp_path / "data" / folder / "a.png")
        status = main(["eval", str(path), str(tmp_path / "data"), "--device=cpu", "--json"])
        out, err = capsys.readouterr()
        return err if status else json.loads(out)["top_1"]

    return run


@pytest.mark.parametrize(
    ("parts", "labels", "advised"),
    [
        (["train", "val"], ["cat", "dog"], "val"),
        (["train", "val"], None, "val"),
        (["seg_train", "seg_test"], None, "seg_test"),
        (["train", "valid", "test"], ["cat", "dog", "train"], "valid"),
        (["train"], ["cat", "dog", "train"], "train"),
        (["day", "night"], ["cat", "dog"], "day"),
    ],
)
def test_the_parts_of_a_data_set_are_not_taken_for_classes(evaluate, parts, labels, advised, tmp_path):
    answers = {f"{part}/{name}": index for part in parts for index, name in enumerate(["cat", "dog"])}
    assert evaluate(answers, labels, len(labels or parts)).endswith(
        f"such as {tmp_path / 'data' / advised}\n"
    )


@pytest.mark.parametrize("labels", [["bus", "train"], None])
def test_a_class_may_be_called_train(evaluate, labels):
    assert evaluate({"bus/2024": 0, "train": 1}, labels, 2) == 1


def test_punctuation_counts_only_where_it_tells_classes_apart(evaluate):
    labels = ["T-shirt/top", "jack-o'-lantern", "St. Bernard", "C", "C#", "C++", "1.5 kg", "15 kg", "A", "A-"]
    folders = ["tshirt_top", "jack_o_lantern", "003.St_Bernard", "c", "c#", "c++", "1_5kg", "15kg", "a", "a-"]
    assert evaluate(in_order(folders), labels) == 1


def test_a_name_that_fits_two_classes_is_refused(evaluate):
    assert "could be any of the classes [0, 1]" in evaluate({"xray": 0}, ["x-ray", "x ray"])


@pytest.mark.parametrize(
    ("labels", "answers"),
    [
        (None, IMAGENETTE),
        (imagenet_labels(), IMAGENETTE | {"n02012849": 134, "n03126707": 517}),  # the two cranes
        (["background", *imagenet_labels()], {id: index + 1 for id, index in IMAGENETTE.items()}),
        (sorted(imagenet_labels()), {"n01440764": sorted(imagenet_labels()).index("tench, Tinca tinca")}),
        (["parachute", "chainsaw", "tench"], {"n01440764": 2, "n03000684": 1, "n03888257": 0}),
        ([["n09999999", "mine"], ["n01440764", "fish"]], {"n01440764-tench": 1, "n09999999": 0}),
    ],
    ids=["unlabelled", "imagenet", "background", "another order", "a few names", "own ids"],
)
def test_wordnet_ids_find_their_classes(evaluate, labels, answers):
    assert evaluate(answers, labels, len(labels or range(1000))) == 1


def test_the_ids_in_a_labels_file_name_folders(evaluate, tmp_path):
    (tmp_path / "labels.txt").write_text("n01484850 shark\nn01514859 bird\nn02119022 fox\n")
    assert evaluate({"n01484850": 0, "n02119022": 2}, "labels.txt", 3) == 1


def test_the_ids_that_timm_describes_name_folders(tmp_path, capsys):
    config = save_tiny_resnet(tmp_path / "model", classes=3) / "config.json"
    names = {"label_names": ["n1", "n2", "n3"], "label_descriptions": {"n3": "cat"}}
    config.write_text(json.dumps(json.loads(config.read_text()) | names))
    (tmp_path / "data/n3").mkdir(parents=True)
    Image.new("RGB", (8, 8)).save(tmp_path / "data/n3/a.png")
    assert main(["eval", str(config.parent), str(tmp_path / "data"), "--device=cpu", "--json"]) == 0
    assert [each["label"] for each in json.loads(capsys.readouterr().out)["classes"]] == ["cat"]


@pytest.mark.parametrize("order", [list, sorted], ids=["by number", "as text"])
@pytest.mark.parametrize(
    "folders",
    [TWELVE, [str(number) for number in range(1, 13)], [f"class{number}" for number in TWELVE]],
    ids=["from 0", "from 1", "prefixed"],
)
def test_the_models_answers_settle_the_order_of_numbered_folders(evaluate, folders, order):
    one_mistake = {folders[5]: 0}
    assert evaluate(in_order(order(folders)) | one_mistake, classes=12) == 11 / 12


def test_a_few_of_the_numbered_folders_may_have_been_sorted_as_text_too(evaluate):
    assert evaluate({"2": 4, "10": 2}, classes=12) == 1


def test_an_order_that_the_answers_leave_open_is_refused_with_a_line_that_settles_it(evaluate):
    answers = dict.fromkeys(TWELVE, 2)
    reason = evaluate(answers, classes=12)
    assert "order is ambiguous" in reason
    labels = json.loads(reason.partition('"labels": ')[2].partition(" in its settings")[0])
    assert labels == sorted(TWELVE)
    assert evaluate(answers, labels) == 1 / 12


def test_numbers_that_are_padded_leave_no_doubt(evaluate):
    assert evaluate({folder.zfill(2): 2 for folder in TWELVE}, classes=12) == 1 / 12


def test_numeric_labels_and_indices_are_not_mixed(evaluate):
    assert "'0' is not a class" in evaluate(in_order("012"), ["1", "2", "3"])


def test_sorted_order_is_refused_if_it_passes_over_the_labels_and_the_answers_disagree(evaluate):
    assert "do not confirm their sorted order" in evaluate({"chat": 1, "chien": 0}, ["dog", "cat"])
