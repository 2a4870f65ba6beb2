"""`bit_depth` and `transparency`, for each kind of model and wherever a photo is decoded."""

import io
import json

import numpy as np
import pytest
from PIL import Image

import convserve
from convserve.service.cli import main
from tests.models.checkpoints import save_tiny_resnet
from tests.models.onnx import files
from tests.models.test_sidecar import paddle_export
from tests.service import scenes
from tests.service.servers import ServerThread, encode, png, refusal

LEVELS = np.random.default_rng(0).integers(0, 4096, (40, 48), np.uint16)
SENSOR, NARROWED = encode(Image.fromarray(LEVELS)), Image.fromarray((LEVELS >> 4).astype(np.uint8))
CUT_OUT = Image.fromarray(np.random.default_rng(1).integers(0, 256, (128, 64, 4), np.uint8))


def add(path, settings, section=None):
    document = json.loads(path.read_text()) if path.exists() else {}
    (document[section] if section else document).update(settings)
    path.write_text(json.dumps(document))


def timm_model(folder):
    return save_tiny_resnet(folder), folder / "config.json", "pretrained_cfg"


def onnx_model(folder):
    return scenes.save_vector(folder, "classification"), folder / "classification.convserve.json", None


def paddleclas_model(folder):
    return paddle_export(folder), folder / "inference.convserve.json", None


def optimum_model(folder):
    add(folder / "preprocessor_config.json", {"image_processor_type": "ViTImageProcessor", "size": 8})
    path = files.save(folder, "a = GlobalAveragePool(x) y = Flatten(a)", "float[N,3,8,8] x")
    return path, folder / "model.convserve.json", None


@pytest.mark.parametrize("save", [timm_model, onnx_model, paddleclas_model, optimum_model])
def test_a_refusal_says_where_the_bit_depth_goes_and_there_both_settings_work(save, tmp_path):
    source, file, section = save(tmp_path)
    model = convserve.load(source, "cpu")
    place = f'"{section}" in {file.name}' if section else f"{file.name} beside the model"
    with pytest.raises(convserve.InputError, match=f'Add "bit_depth": 12 to {place}\\. '):
        model.predict([SENSOR])
    expected = model.predict([NARROWED, CUT_OUT.convert("RGB")])
    assert model.predict([CUT_OUT]) != expected[1:]

    add(file, {"bit_depth": 12, "transparency": "drop"}, section)
    model = convserve.load(source, "cpu")
    for cut_out in (encode(CUT_OUT), CUT_OUT, np.asarray(CUT_OUT)):
        assert model.predict([SENSOR, cut_out]) == expected


def test_the_command_skips_a_photo_of_unknown_depth_and_goes_on(tiny, tmp_path, capsys):
    (tmp_path / "a.png").write_bytes(SENSOR)
    (tmp_path / "b.png").write_bytes(png())
    assert main(["predict", str(tiny), str(tmp_path), "--json", "--device=cpu"]) == 1
    out, err = capsys.readouterr()
    assert json.loads(out)["file"] == str(tmp_path / "b.png")
    assert "a.png: the image uses only the low 12" in err


def test_a_server_refuses_an_unknown_depth_and_drops_alpha(tmp_path):
    source, file, section = timm_model(tmp_path / "tiny")
    add(file, {"transparency": "drop"}, section)
    with ServerThread(source) as server:
        for route in ("predict", "explain", "preview"):
            reason = refusal(server.post(f"/v1/models/tiny/{route}", content=SENSOR), 400)
            assert 'Add "bit_depth": 12 to "pretrained_cfg" in config.json' in reason
            with_alpha, without = (
                server.post(f"/v1/models/tiny/{route}", content=encode(image))
                for image in (CUT_OUT, CUT_OUT.convert("RGB"))
            )
            if route == "preview":
                assert Image.open(io.BytesIO(with_alpha.content)) == Image.open(io.BytesIO(without.content))
            else:
                assert with_alpha.json()["results"] == without.json()["results"]
        described = server.get("/v1/models/tiny").json()["preprocessing"]
    assert (described["transparency"], "settings_place" in described) == ("drop", False)


@pytest.mark.parametrize("command", ["predict", "explain"])
def test_pictures_are_drawn_on_the_photo_as_the_model_saw_it(command, tmp_path):
    source, file, section = onnx_model(tmp_path)
    add(file, {"transparency": "drop"}, section)
    if command == "predict":
        source = scenes.save_segmenter(tmp_path, transparency="drop")
    (out := tmp_path / "out").mkdir()
    for name, image in {"alpha.png": CUT_OUT, "plain.png": CUT_OUT.convert("RGB")}.items():
        image.save(tmp_path / name)
        flag = f"--draw={out}" if command == "predict" else f"--output={out / name}"
        assert main([command, str(source), str(tmp_path / name), "--device=cpu", flag]) == 0
    assert (out / "alpha.png").read_bytes() == (out / "plain.png").read_bytes()
