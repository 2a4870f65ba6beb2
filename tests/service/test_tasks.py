"""Each task over HTTP and on the command line."""

import base64
import io
import json

import numpy as np
import onnx
import pytest
from PIL import Image

from convserve.service.cli import main
from tests.models.onnx.files import model as onnx_model
from tests.models.tasks.test_detection import ANCHORS, CORNERS, END_TO_END, SPLIT, TAIL
from tests.models.tasks.test_purpose import NORMALIZE, PLAIN, POOL
from tests.models.tasks.tiny import ULTRALYTICS, colour_finder, painted, planted, save, turned
from tests.service.servers import ServerThread, refusal

PHOTO = painted((128, 64), green=(96, 32, 128, 64))
FILE = turned(PHOTO)
BOX = {"index": 1, "label": "green", "score": pytest.approx(1), "box": [96, 32, 128, 64]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    colour_finder(folder, name="boxes")
    save(folder, "y = Relu(x)", PLAIN | {"task": "segmentation", "interpolation": "nearest"}, name="masks")
    save(folder, "y = Relu(x)", PLAIN, name="unclear")
    onnx.save(onnx_model("y = Relu(x)", "float[1,32,32,3] x"), folder / "keras.onnx")
    save(
        folder,
        f"{POOL} {NORMALIZE}",
        PLAIN | {"task": "embedding", "crop": "squash"},
        name="vectors",
        tiny=1e-9,
    )
    save(folder, f"{POOL} y = Neg(f)", PLAIN | {"task": "regression", "crop": "squash"}, name="values")
    planted(folder, None, ULTRALYTICS, f"{SPLIT} {END_TO_END}", TAIL, b=CORNERS.T, s=ANCHORS[:, 4:].T)
    (folder / "photo.png").write_bytes(FILE)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with ServerThread(*folder.glob("*.onnx")) as server:
        yield server


def result(server, model, **query):
    (only,) = server.predict(FILE, model, **query).raise_for_status().json()["results"]
    assert only.pop("size") == [128, 64]
    return only


def test_a_detector_answers_with_boxes_and_describes_its_defaults(server):
    assert result(server, "boxes") == {"detections": [BOX]}
    assert result(server, "boxes", threshold=1) == {"detections": []}
    for bad in ({"threshold": 2}, {"iou": "nan"}, {"max_detections": 0}):
        assert next(iter(bad)) in refusal(server.predict(FILE, "boxes", **bad), 400)
    info = server.get("/v1/models/boxes").json()
    assert [info[key] for key in ("task", "threshold", "iou", "max_detections")] == [
        "detection",
        0.25,
        0.7,
        300,
    ]
    assert server.get("/v1/models/boxes/labels").json() == {"labels": ["red", "green", "blue"]}


def test_a_mask_is_a_palette_png_of_the_photos_size(server):
    found = result(server, "masks")
    mask = Image.open(io.BytesIO(base64.b64decode(found["mask"])))
    assert (mask.format, mask.mode) == ("PNG", "P")
    np.testing.assert_array_equal(mask, np.argmax(PHOTO, 2))
    assert found["segments"][1] == {"index": 1, "label": "1", "fraction": 0.125}
    assert "warnings" not in found


def test_an_embedder_and_a_regression_give_their_own_values(server):
    assert result(server, "vectors") == result(server, "vectors", embedding=True) == {"embedding": [0, 1, 0]}
    values = [each["score"] for each in result(server, "values")["predictions"]]
    assert values == pytest.approx([0, -0.125, 0], abs=1e-3)


def test_tensors_get_the_files_own_choice_of_boxes(server):
    assert server.get("/v2/models/model").json()["outputs"][0]["shape"] == [-1, 4, 6]
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 3, 32, 32], "data": [0] * 3072}
    (output,) = server.post("/v2/models/model/infer", json={"inputs": [tensor]}).json()["outputs"]
    assert (output["shape"], output["data"][:6]) == ([1, 4, 6], pytest.approx([5, 5, 15, 15, 0.9, 0]))


def test_a_map_of_unknown_meaning_is_refused_with_the_line_to_add(server):
    message = refusal(server.predict(FILE, "unclear"), 400)
    assert 'in unclear.convserve.json, add "task": "segmentation"' in message


def test_a_channels_last_input_is_declared_so(server):
    (declared,) = server.get("/v2/models/keras/config").json()["input"]
    assert (declared["format"], declared["dims"]) == ("FORMAT_NHWC", [32, 32, 3])


def test_the_command_prints_each_tasks_answer(folder, tmp_path, capsys):
    def predict(model, *flags):
        assert main(["predict", f"{folder}/{model}.onnx", f"{folder}/photo.png", "--device=cpu", *flags]) == 0
        return capsys.readouterr()

    assert json.loads(predict("boxes", "--json").out) == {
        "file": f"{folder}/photo.png",
        "size": [128, 64],
        "detections": [BOX],
    }
    assert "100.00%  green  [96, 32, 128, 64]" in predict("boxes").out
    assert "nothing found" in predict("boxes", "--threshold=1").out
    assert "12.50%  1" in predict("masks").out
    assert "-0.12" in predict("values").out
    predict("vectors", f"--embeddings={tmp_path}/vectors.npy")
    assert np.load(tmp_path / "vectors.npy").tolist() == [[0, 1, 0]]
