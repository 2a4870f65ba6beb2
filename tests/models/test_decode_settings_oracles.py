"""`bit_depth` and `transparency` in the files that timm and transformers save, built in or converted."""

import pytest

import convserve
from tests.service.test_decode_settings import CUT_OUT, NARROWED, SENSOR, add

pytestmark = pytest.mark.oracle
timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")

from benchmarks.random_weights import random_timm_model, randomize, save  # noqa: E402
from tests.models.runners import runner_of  # noqa: E402

SETTINGS = {"bit_depth": 12, "transparency": "drop"}


def assert_settings_apply(folder):
    model = convserve.load(folder, "cpu")
    assert model.predict([SENSOR, CUT_OUT]) == model.predict([NARROWED, CUT_OUT.convert("RGB")])
    return model


def test_a_built_in_transformers_model_takes_them_in_its_processors_file(tmp_path):
    config = transformers.ResNetConfig(depths=[1, 1], hidden_sizes=[16, 32], num_labels=3)
    randomize(transformers.ResNetForImageClassification(config)).save_pretrained(tmp_path)
    transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}).save_pretrained(tmp_path)
    with pytest.raises(convserve.InputError, match=r'Add "bit_depth": 12 to preprocessor_config\.json\. '):
        convserve.load(tmp_path, "cpu").predict([SENSOR])
    add(tmp_path / "preprocessor_config.json", SETTINGS)
    assert_settings_apply(tmp_path)


def test_a_timm_model_that_is_converted_on_loading_takes_them_in_its_own_config(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = save(random_timm_model("test_byobnet", num_classes=3), tmp_path / "model")
    add(folder / "config.json", SETTINGS, "pretrained_cfg")
    model = assert_settings_apply(folder)
    assert runner_of(model).checkpoint.format == "onnx"
    with pytest.raises(convserve.InputError, match=r'"bit_depth": 16 in "pretrained_cfg" in config\.json$'):
        model.predict([NARROWED.convert("I").point(lambda level: level * 257).convert("I;16")])
