"""`convserve adapt`, on each format. tests/models/test_adaptation.py compares whole networks with PyTorch."""

import json
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import convserve
from convserve.engine.batch_statistics import batch_norms
from convserve.engine.cpu.backend import CpuBackend
from convserve.models.formats.readers import read_checkpoint
from convserve.models.formats.statistics import copy_with_statistics
from convserve.service.cli import main
from tests.models.checkpoints import save_tiny_resnet
from tests.models.onnx import files

PIXELS = np.random.default_rng(0).integers(0, 200, (7, 4, 4, 3), np.uint8)
NORM = "y = BatchNormalization(x, ones, zeros, zeros, ones)"
SHARED = {"ones": np.ones(3), "zeros": np.zeros(3)}
"""As PyTorch's exporter leaves equal weights."""


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    for number, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(tmp_path / "photos" / f"{number}.png")
    return tmp_path / "photos"


@pytest.fixture
def adapt(tmp_path, photos, capsys):
    def run(model, *flags, output=tmp_path / "adapted"):
        status = main(["adapt", str(model), str(photos), "--device=cpu", f"--output={output}", *flags])
        return status, *capsys.readouterr()

    return run


def exported(tmp_path, body=NORM, **constants):
    (folder := tmp_path / "source").mkdir()
    (folder / "model.convserve.json").write_text('{"mean": 0, "std": 1, "labels": "names.txt"}')
    (folder / "names.txt").write_text("red\ngreen\nblue\n")
    body += "\n z = GlobalAveragePool(y)"
    return files.save(folder, body, "float[N,3,4,4] x", "z", **constants or SHARED)


def statistics(model):
    return {name: np.array(op.statistics) for name, op in batch_norms(read_checkpoint(model).graph).items()}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("external", [False, True])
def test_an_onnx_file_gets_the_moving_averages_and_keeps_all_else(adapt, tmp_path, external):
    source = exported(tmp_path)
    if external:
        onnx.save(onnx.load(source), source, save_as_external_data=True, location="data", size_threshold=0)
    before = contents(source.parent)
    assert adapt(source, "--batch-size=3", "--momentum=0.8")[0] == 0
    assert contents(source.parent) == before

    moving = np.array([np.zeros(3), np.ones(3)])
    for batch in np.split(PIXELS / 255, [3, 6]):
        moving = 0.8 * moving + 0.2 * np.array([batch.mean((0, 1, 2)), batch.var((0, 1, 2), ddof=1)])
    x = files.normal(2, 3, 4, 4)
    expected = (x.mean((2, 3)) - moving[0]) / np.sqrt(moving[1] + 1e-5)
    (output,) = files.original_outputs(tmp_path / "adapted" / "model.onnx", {"x": x})
    np.testing.assert_allclose(output[..., 0, 0], expected, rtol=1e-5)
    assert read_checkpoint(tmp_path / "adapted").labels == ("red", "green", "blue")


def test_a_dry_run_reports_the_drift_and_writes_nothing(adapt, tmp_path):
    source = exported(tmp_path)
    status, out, _ = adapt(source, "--dry-run", "--json")
    (layer,) = json.loads(out)["layers"]
    mean, deviation = (PIXELS / 255).mean((0, 1, 2)), (PIXELS / 255).std((0, 1, 2), ddof=1)
    assert (status, layer["layer"], layer["channels"]) == (0, "y", 3)
    assert layer["mean_shift"] == pytest.approx(mean.mean(), 1e-4)
    assert layer["spread_factor"] == pytest.approx(np.prod(1 / deviation) ** (1 / 3), 1e-3)
    assert f"{mean.mean():.2f}σ" in adapt(source, "--dry-run")[1]
    assert not (tmp_path / "adapted").exists()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_timm_checkpoint_changes_only_in_its_statistics(request, adapt, tmp_path, photos, device):
    if device == "cuda":
        request.getfixturevalue("gpu")
    source = save_tiny_resnet(tmp_path / "source", size=64)
    own = {f"module.model.{k}": v for k, v in load_file(source / "model.safetensors").items()}
    save_file(own, source / "model.safetensors")
    assert adapt(source, output=tmp_path / "reference")[0] == 0
    assert adapt(source, f"--device={device}", "--no-tune")[0] == 0
    new, reference = (load_file(tmp_path / name / "model.safetensors") for name in ("adapted", "reference"))
    assert new.keys() == own.keys()
    for name, tensor in own.items():
        assert np.array_equal(new[name], tensor) != ("running_" in name), name
        np.testing.assert_allclose(new[name], reference[name], 5e-3, 1e-4, equal_nan=False)
    assert len(convserve.load(tmp_path / "adapted", "cpu").predict(photos / "0.png")[0]) == 5


@pytest.mark.parametrize("format", ["json", "pdmodel"])
def test_a_paddle_model_changes_only_in_its_statistics(tmp_path, format):
    with zipfile.ZipFile(Path(__file__).parents[1] / "models" / "paddle" / f"zoo_{format}.zip") as archive:
        archive.extractall(tmp_path)
    checkpoint = read_checkpoint(tmp_path / "shapes")
    norms = batch_norms(checkpoint.graph)
    new = {name: np.abs(files.normal(2, len(op.mean))) for name, op in norms.items()}
    assert len(new) == 2
    (folder := tmp_path / "adapted").mkdir()
    copy_with_statistics(checkpoint.origin, {norms[name].stored_as: new[name] for name in new}, folder)
    np.testing.assert_equal(statistics(folder), new)
    for before, after in zip(checkpoint.graph.nodes, read_checkpoint(folder).graph.nodes, strict=True):
        np.testing.assert_equal(before.op.parameters, after.op.parameters)


def test_a_bad_photo_is_skipped_and_changes_nothing(adapt, tmp_path, photos):
    source = exported(tmp_path)
    adapt(source, "--batch-size=3", output=tmp_path / "clean")
    (photos / "1a.png").write_text("not a picture")
    status, _, err = adapt(source, "--batch-size=3")
    assert status == 1
    assert "1a.png" in err
    np.testing.assert_equal(statistics(tmp_path / "adapted"), statistics(tmp_path / "clean"))


def test_a_layer_with_one_value_for_each_photo_needs_two_photos(adapt, tmp_path):
    source = exported(tmp_path, "p = GlobalAveragePool(x)\n" + NORM.replace("(x", "(p"))
    assert "batches of two or more" in adapt(source, "--batch-size=1")[2]
    status, out, err = adapt(source, "--batch-size=3")
    assert (status, "Images: 6." in out, "left out the last photo" in err) == (0, True, True)


def test_a_model_whose_batch_norms_were_folded_is_refused(adapt, tmp_path):
    status, _, err = adapt(exported(tmp_path, "y = Conv(x, w)", w=files.normal(3, 3, 1, 1)))
    assert (status, "folded into its convolutions at export" in err) == (1, True)
    assert not (tmp_path / "adapted").exists()


@pytest.mark.parametrize("flags", [[], ["--force"]])
def test_the_source_cannot_be_the_output(adapt, tmp_path, flags):
    source = exported(tmp_path)
    before = contents(source.parent)
    (tmp_path / "link").symlink_to(source.parent)
    for output in source.parent, tmp_path / "link":
        status, _, err = adapt(source, *flags, output=output)
        assert (status, "holds the model that is being adapted" in err) == (1, True)
    assert "is a file, not a folder" in adapt(source, *flags, output=source)[2]
    assert contents(source.parent) == before


def test_force_spares_a_folder_that_the_sources_files_link_to(adapt, tmp_path):
    real = exported(tmp_path).parent
    before = contents(real)
    (links := tmp_path / "links").mkdir()
    for file in real.iterdir():
        (links / file.name).symlink_to(file)
    status, out, err = adapt(links, "--force", output=real)
    assert (status, out, "belongs to the model that is being adapted" in err) == (1, "", True)
    assert contents(real) == before


def test_only_force_replaces_an_earlier_model_and_it_keeps_other_files(adapt, tmp_path):
    source, output = exported(tmp_path), tmp_path / "adapted"
    adapt(source, "--momentum=0.5", output=tmp_path / "expected")
    adapt(source)
    (output / "notes.txt").write_text("mine")
    before = contents(output)
    status, _, err = adapt(source, "--momentum=0.5")
    assert (status, "--force" in err, contents(output)) == (1, True, before)
    assert adapt(source, "--momentum=0.5", "--force")[0] == 0
    assert contents(output) == contents(tmp_path / "expected") | {"notes.txt": b"mine"} != before


def test_force_does_not_leave_the_new_model_behind_one_of_another_format(adapt, tmp_path):
    before = contents(output := save_tiny_resnet(tmp_path / "adapted"))
    status, _, err = adapt(exported(tmp_path), "--force")
    assert (status, "model.safetensors is another model's" in err, contents(output)) == (1, True, before)


def test_adapted_weights_are_as_readable_as_any_new_file(adapt, tmp_path, photos):
    assert adapt(save_tiny_resnet(tmp_path / "source", size=64))[0] == 0
    modes = {file.stat().st_mode for file in (tmp_path / "adapted").iterdir()}
    assert modes == {(photos / "0.png").stat().st_mode}


def test_a_source_that_is_replaced_meanwhile_is_not_given_the_old_ones_statistics(
    adapt, tmp_path, monkeypatch
):
    source, run_pictures = save_tiny_resnet(tmp_path / "source", size=64), CpuBackend.run_pictures
    retrained = (save_tiny_resnet(tmp_path / "retrained", size=64, seed=1) / "model.safetensors").read_bytes()

    def replace_source_and_run(*arguments):
        (source / "model.safetensors").write_bytes(retrained)
        return run_pictures(*arguments)

    monkeypatch.setattr(CpuBackend, "run_pictures", replace_source_and_run)
    status, _, err = adapt(source)
    assert (status, "changed while it was being adapted" in err) == (1, True)
    assert not (tmp_path / "adapted").exists()
