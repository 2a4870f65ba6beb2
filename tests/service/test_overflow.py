"""An image or a tensor that overflows fp16 gets the right answer by default, and an error with `--precision fp16`."""

import json

import numpy as np
import pytest
from PIL import Image

import convserve
from convserve.service.cli import main
from tests.models.onnx import files
from tests.models.runners import runner_of
from tests.service.servers import ServerThread, encode, refusal, scores

pytestmark = pytest.mark.usefixtures("gpu")

GREY, WHITE = (Image.new("RGB", (4, 4), (level,) * 3) for level in (51, 255))
TENSORS = np.float32([0.2, 1, 0.2]).reshape(3, 1, 1, 1) * np.ones((3, 4, 4), np.float32)
LOGITS = [0.16, -0.16]
"""For grey."""
WHITE_LOGITS = [0.6, -0.6]
GREY_SCORE, WHITE_SCORE = (1 / (1 + np.exp(-2 * logits[0])) for logits in (LOGITS, WHITE_LOGITS))


@pytest.fixture(scope="module")
def bright(tmp_path_factory):
    """It overflows on a white photo, but on none of the start-up samples."""
    return amplifier(tmp_path_factory.mktemp("models") / "bright.onnx", 8e4)


def amplifier(path, gain):
    """A classifier that makes `gain` of a white pixel, and scales that back to 8 before a ReLU6."""
    body = """
        huge = Conv(x, up)
        positive = Relu(huge)
        small = Conv(positive, down)
        clipped = Clip(small, low, high)
        pooled = GlobalAveragePool(clipped)
        flat = Flatten(pooled)
        y = MatMul(flat, head)
    """
    up, down = np.full((8, 3, 1, 1), gain / 3), np.full((1, 8, 1, 1), 8 / gain)
    down[0, 1:] = 0
    model = files.model(body, "float[N,3,4,4] x", up=up, down=down, low=0.0, high=6.0, head=[[0.1, -0.1]])
    path.write_bytes(model.SerializeToString())
    path.with_suffix(".convserve.json").write_text(json.dumps({"mean": [0] * 3, "std": [1] * 3}))
    return path


def test_by_default_a_server_answers_a_jpeg_and_a_tensor_that_overflow(bright):
    entry = {"name": "x", "datatype": "FP32", "shape": TENSORS.shape, "data": TENSORS.tolist()}
    with ServerThread(bright, device="cuda", no_tune=True, jpeg="device", max_batch_size=4) as server:
        layers = server.get("/v1/models/bright/summary").json()["layers"]
        assert {layer["compute_type"] for layer in layers} == {"fp16"}
        replies = [server.predict_later(encode(image, "JPEG"), "bright") for image in (GREY, WHITE)]
        best = [scores(reply.result().json()["results"][0])[0] for reply in replies]
        assert best == pytest.approx([GREY_SCORE, WHITE_SCORE], 1e-3)
        (output,) = server.post("/v2/models/bright/infer", json={"inputs": [entry]}).json()["outputs"]
        assert output["data"] == pytest.approx(LOGITS + WHITE_LOGITS + LOGITS, 5e-3)


def test_by_default_python_answers_what_overflows(bright):
    with convserve.load(bright, "cuda", max_batch_size=4, tune=False) as model:
        best = [predictions[0].score for predictions in model.predict([GREY, WHITE])]
        assert best == pytest.approx([GREY_SCORE, WHITE_SCORE], 1e-3)
        outputs = model.run({"x": TENSORS}, layers=["huge"])
    np.testing.assert_allclose(outputs["y"], [LOGITS, WHITE_LOGITS, LOGITS], 5e-3)
    np.testing.assert_allclose(outputs["huge"][:, 0, 0, 0], [1.6e4, 8e4, 1.6e4], 5e-3)


def test_the_summary_the_plan_and_the_trace_show_the_layers_that_were_kept_in_fp32(tmp_path, capsys):
    path = amplifier(tmp_path / "brighter.onnx", 1.6e5)
    with convserve.load(path, "cuda", max_batch_size=1, tune=False) as model:
        types = {layer.name: layer.compute_type for layer in model.summary().layers}
        assert (types["huge"], types["small"], types["y"]) == ("fp32", "fp32", "fp16")
        plan = str(runner_of(model).plan())
        np.testing.assert_allclose(model.activations([WHITE], ["positive"])[0]["positive"], 1.6e5, 1e-3)
    WHITE.save(photo := tmp_path / "white.png")
    assert main(["trace", str(path), str(photo), "--device", "cuda", "--no-tune"]) == 0
    for table in plan, capsys.readouterr().out:
        assert " fp32 " in next(line for line in table.splitlines() if "huge" in line)
        assert " fp16 " in next(line for line in table.splitlines() if "pooled" in line)


def test_in_fp16_over_http_it_fails_alone(bright):
    def infer(rows):
        entry = {"name": "x", "datatype": "FP32", "shape": rows.shape, "data": rows.tolist()}
        return server.background.submit(server.post, "/v2/models/bright/infer", json={"inputs": [entry]})

    with ServerThread(bright, device="cuda", precision="fp16", no_tune=True, max_batch_size=4) as server:
        good, bad = (server.predict_later(encode(image), "bright", top_k=2) for image in (GREY, WHITE))
        assert "overflow" in refusal(bad.result(), 500)
        assert scores(good.result().json()["results"][0])[0] == pytest.approx(1 / (1 + np.exp(-0.32)), 1e-3)
        good, bad = infer(TENSORS[:1]), infer(TENSORS[1:2])
        assert "overflow" in refusal(bad.result(), 422)
        assert good.result().json()["outputs"][0]["data"] == pytest.approx(LOGITS, 5e-3)


def test_in_fp16_the_command_names_the_file_and_goes_on(bright, tmp_path, capsys):
    for name, image in zip("abc", (GREY, WHITE, GREY), strict=True):
        image.save(tmp_path / f"{name}.png")
    options = "--json", "--device", "cuda", "--no-tune", "--precision", "fp16"
    assert main(["predict", str(bright), str(tmp_path), *options]) == 1
    out, err = capsys.readouterr()
    assert [json.loads(line)["file"][-5:] for line in out.splitlines()] == ["a.png", "c.png"]
    assert "overflow" in next(line for line in err.splitlines() if "b.png" in line)


def test_in_fp16_python_names_the_image_or_the_sample(bright):
    model = convserve.load(bright, "cuda", max_batch_size=4, tune=False, precision="fp16")
    with pytest.raises(RuntimeError, match=r"^image 1: .*overflow"):
        model.predict([GREY, WHITE, GREY])
    with pytest.raises(RuntimeError, match=r"samples \[1\] .*overflow") as caught:
        model.run({"x": TENSORS})
    np.testing.assert_allclose(caught.value.outputs["y"], [LOGITS, [np.nan] * 2, LOGITS], 5e-3)


def test_a_server_has_room_for_it_in_the_model_that_is_in_fp32(bright):
    models, options = (f"narrow={bright}", f"wide={bright}"), {"wide": {"precision": "fp32"}}
    with ServerThread(
        *models, model_options=options, device="cuda", precision="fp16", no_tune=True, max_batch_size=1
    ) as server:
        assert [each["precision"] for each in server.get("/v1/models").json()["models"]] == ["fp16", "fp32"]
        assert "--precision fp32" in refusal(server.predict(encode(WHITE), "narrow"), 500)
        (result,) = server.predict(encode(WHITE), "wide", top_k=2).json()["results"]
        assert scores(result)[0] == pytest.approx(1 / (1 + np.exp(-1.2)), 1e-5)


def test_the_commands_take_the_precision(bright, tmp_path, capsys):
    WHITE.save(photo := tmp_path / "white.png")
    wide = "--precision", "fp32"
    assert main(["predict", str(bright), str(photo), "--json", "--device", "cuda", "--no-tune", *wide]) == 0
    assert scores(json.loads(capsys.readouterr().out))[0] == pytest.approx(1 / (1 + np.exp(-1.2)), 1e-5)
    assert main(["plan", str(bright), *wide]) == 0
    assert "resnet_unit_fp32" in capsys.readouterr().out
    assert "resnet_unit_fp32" in str(runner_of(convserve.load(bright, "cpu", precision="fp32")).plan())


@pytest.mark.matrix
def test_in_fp32_layers_have_room_too(bright):
    model = convserve.load(bright, "cuda", max_batch_size=1, tune=False, precision="fp32")
    np.testing.assert_allclose(model.activations([WHITE], ["positive"])[0]["positive"], 8e4, 1e-5)


@pytest.mark.matrix
@pytest.mark.parametrize(("precision", "gain"), [("auto", 8e4), ("fp32", 8e4), ("auto", 1.6e5)])
def test_a_photo_that_overflows_has_the_cpus_explanation_and_gradients(tmp_path, precision, gain):
    path, photo = amplifier(tmp_path / "model.onnx", gain), WHITE.copy()
    photo.paste(GREY, (0, 2))
    tensor = np.float32([photo]).transpose(0, 3, 1, 2) / 255
    answers = []
    for device in "cuda", "cpu":
        with convserve.load(path, device, max_batch_size=1, tune=False, precision=precision) as model:
            gradient = model.gradients({"x": tensor}, {"y": [[1, 0]]}, ["x"])["x"]
            answers.append((gradient, model.explain([photo], method="saliency")[0].values))
    for actual, expected in zip(*answers, strict=True):
        assert np.ptp(expected) > 0
        np.testing.assert_allclose(actual, expected, 1e-5)


@pytest.mark.matrix
def test_in_fp16_gradients_name_the_overflow(bright):
    model = convserve.load(bright, "cuda", max_batch_size=1, tune=False, precision="fp16")
    with pytest.raises(RuntimeError, match="overflow of fp16"):
        model.gradients({"x": TENSORS[1:2]}, {"y": [[1, 0]]}, ["x"])


def test_a_nan_in_fp32_is_not_put_down_to_fp16(tmp_path):
    path = files.save(tmp_path, "p = GlobalAveragePool(x) f = Flatten(p) y = Log(f)", "float[N,3,4,4] x")
    path.with_suffix(".convserve.json").write_text(json.dumps({"mean": [0.5] * 3, "std": [1] * 3}))
    with pytest.raises(RuntimeError, match=r"\(NaN or infinity\)$"):
        convserve.load(path, "cuda", tune=False, check=False, precision="fp32").predict([GREY])


def test_run_returns_a_nan_or_infinity_that_is_the_models_own(tmp_path):
    model = convserve.load(
        files.save(tmp_path, "y = Log(x)", "float[N,4] x"), "cuda", tune=False, check=False
    )
    outputs = model.run({"x": [[1, 0, -1, np.inf], [1, 0, -1, 1]]})
    np.testing.assert_array_equal(outputs["y"], [[0, -np.inf, np.nan, np.inf], [0, -np.inf, np.nan, 0]])
