"""What `convert` and `export` do before they import torch."""

import subprocess
import sys

import pytest

import convserve
from tests.models.convert.serving import convert


def test_a_folder_that_is_not_empty_is_refused_before_the_source_is_read(tmp_path, capsys):
    (tmp_path / "model.onnx").write_text("mine")
    assert convert(tmp_path / "absent.pth", tmp_path) == 1
    assert "is not empty: name a new folder, or add --force" in capsys.readouterr().err
    with pytest.raises(convserve.InputError, match=r"is not empty.*force=True"):
        convserve.export(None, None, tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    "names",
    [
        ["birds.onnx"],
        ["config.json", "best.safetensors"],
        ["config.json", "pytorch_model.bin"],
        ["inference.json", "inference.pdiparams"],
        ["inference.pdmodel", "inference.pdiparams"],
        ["preprocessor_config.json"],
    ],
    ids=" and ".join,
)
def test_force_does_not_mix_the_model_with_another(tmp_path, capsys, names):
    for name in names:
        (tmp_path / name).write_text("{}")
    assert convert(tmp_path, tmp_path, "--force") == 1
    assert f"{names[0]} is another model's" in capsys.readouterr().err
    with pytest.raises(convserve.InputError, match=f"{names[0]} is another model's"):
        convserve.export(None, None, tmp_path, force=True)


def test_the_package_can_be_explored_without_torch_and_export_says_what_to_install():
    script = """
import pydoc, sys
sys.modules["torch"] = None
from convserve import *
import convserve
assert "export" in dir(convserve)
assert "Writes a live PyTorch model" in pydoc.render_doc(convserve)
try:
    export(None, None, "out")
except ModelError as error:
    print(error)
"""
    said = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "pip install 'convserve[convert]'" in said
