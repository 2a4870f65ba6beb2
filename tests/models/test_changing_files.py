"""Weights that are copied over while they load."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy

from convserve import ModelError
from convserve.models.formats.readers import read_checkpoint
from convserve.models.sources.safetensors_file import read_safetensors
from tests.models.checkpoints import save_tiny_resnet
from tests.models.onnx.files import model, normal

TRUNCATE_DURING_A_LOAD = """
import os, sys, numpy
from convserve import ModelError, load
isfinite = numpy.isfinite  # which each weight goes through, once it is read
numpy.isfinite = lambda array: (os.truncate(sys.argv[1] + "/model.safetensors", 0), isfinite(array))[1]
try:
    load(sys.argv[1], "cpu")
except ModelError as error:
    print(error)
"""


def test_a_copy_that_begins_during_a_load_is_an_error_and_no_crash(tmp_path):
    command = [sys.executable, "-c", TRUNCATE_DURING_A_LOAD, save_tiny_resnet(tmp_path / "tiny")]
    assert "model.safetensors changed while it was being read" in subprocess.check_output(command, text=True)


def resnet_weights(folder):
    return save_tiny_resnet(folder) / "model.safetensors"


def onnx_weights(folder):
    folder.mkdir()
    network = model("y = Conv(x, w, b)", w=normal(4, 4, 3, 3), b=normal(4))
    onnx.save(network, folder / "model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    return folder / "data"


def paddle_weights(folder):
    with zipfile.ZipFile(Path(__file__).parent / "paddle" / "zoo_json.zip") as archive:
        archive.extractall(folder)
    return next((folder / "shapes").glob("*.pdiparams"))


@pytest.mark.parametrize("save", [resnet_weights, onnx_weights, paddle_weights])
def test_weights_that_are_overwritten_in_place_during_a_load_are_refused(tmp_path, monkeypatch, save):
    weights, open_file = save(tmp_path / "model"), Path.open
    newer = weights.read_bytes()[:-4] + np.float32(0.5).tobytes()
    os.utime(weights, (0, 0))  # or a coarse clock could give both versions one time

    def overwrite_and_open(path, *arguments, **options):
        if path == weights:
            with open_file(weights, "r+b") as file:
                file.write(newer)
        return open_file(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", overwrite_and_open)
        with pytest.raises(ModelError, match=f"{weights.name} changed while it was being read"):
            read_checkpoint(weights.parent)
    assert read_checkpoint(weights.parent).graph.nodes


def test_every_type_and_shape_is_read_as_the_library_wrote_it(tmp_path):
    types = [bool, ml_dtypes.bfloat16, *"f2 f4 f8 i1 i2 i4 i8 u1 u2 u4 u8".split()]  # noqa: SIM905
    tensors = {
        f"é {np.dtype(dtype)} {shape}": np.asarray(np.random.default_rng(0).uniform(0, 100, shape)).astype(
            dtype
        )
        for dtype in types
        for shape in [(), (0, 2), (3,), (2, 3, 5)]
    }
    safetensors.numpy.save_file(tensors, tmp_path / "file", {"format": "pt"})
    stored = read_safetensors(tmp_path / "file")
    assert (stored.metadata, stored.tensors.keys()) == ({"format": "pt"}, tensors.keys())
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(stored.tensors[name], tensor, strict=True)


def test_a_damaged_file_is_refused_exactly_when_the_library_refuses_it(tmp_path):
    whole = safetensors.numpy.save({"a": normal(2, 3), "b": normal(4)})
    cut = [whole[:length] for length in range(len(whole))]
    changed = [
        whole[:at] + bytes([byte]) + whole[at + 1 :] for at in range(len(whole)) for byte in b'\xff19-"['
    ]
    for index, data in enumerate([*cut, whole + b"\0", *changed]):
        (file := tmp_path / str(index)).write_bytes(data)
        try:
            expected = safetensors.numpy.load(data)
        except safetensors.SafetensorError:
            with pytest.raises(ModelError):
                read_safetensors(file)
        else:
            np.testing.assert_equal(read_safetensors(file).tensors, expected)
