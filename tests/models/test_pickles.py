"""A pickled YOLO is recognised without being unpickled, and the message names the way to serve it."""

import zipfile

import pytest

import convserve
from convserve.models.formats import converted
from tests.models.convert.serving import convert


def pickled(folder, module):
    """A file like torch.save's. Unpickling it would make the folder `ran`."""
    steps = f"cos\nmkdir\n(V{folder / 'ran'}\ntRc{module}\nModel\n."
    with zipfile.ZipFile(folder / "best.pt", "w") as archive:
        archive.writestr("best/data.pkl", steps)
    return folder / "best.pt"


@pytest.mark.parametrize(
    ("module", "advice"),
    [
        ("ultralytics.nn.tasks", r"`convserve convert \S+best.pt --output converted`, which unpickles it"),
        ("models.yolo", r"export it to ONNX with export\.py"),
        ("my.models.yolo", "--arch timm/NAME"),
    ],
)
def test_loading_a_pickle_names_the_way_to_convert_it_and_runs_nothing(tmp_path, module, advice):
    with pytest.raises(convserve.ModelError, match=advice):
        convserve.load(pickled(tmp_path, module), "cpu")
    assert not (tmp_path / "ran").exists()


def test_without_ultralytics_convert_asks_for_it_and_not_for_the_extra(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(converted, "find_spec", lambda name: None)
    assert convert(pickled(tmp_path, "ultralytics.nn.tasks"), tmp_path / "out") == 1
    assert capsys.readouterr().err.endswith("needs that library here: pip install ultralytics\n")
    assert not (tmp_path / "ran").exists()
