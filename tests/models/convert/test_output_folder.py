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


def test_force_does_not_put_two_models_in_one_folder(tmp_path, capsys):
    (tmp_path / "birds.onnx").touch()
    assert convert(tmp_path / "absent.pth", tmp_path, "--force") == 1
    assert "holds another model, birds.onnx" in capsys.readouterr().err


def test_export_can_be_imported_without_torch():
    script = "import sys; sys.modules['torch'] = None; from convserve import export; assert callable(export)"
    subprocess.run([sys.executable, "-c", script], check=True)
