"""Weights outside the ONNX file, as caches and clusters lay them out, and at sizes that need it."""

import hashlib
import os
import subprocess

import numpy as np
import onnx
import pytest

import convserve
from convserve.models.formats.readers import read_checkpoint
from tests.models.onnx.files import assert_matches_original, model, normal
from tests.models.onnx.test_reader import refusal
from tests.models.runners import runner_of
from tests.mounts import with_own_mounts


@pytest.fixture
def export(tmp_path):
    (folder := tmp_path / "export").mkdir()
    network = model("y = Conv(x, w, b)", w=normal(4, 4, 3, 3), b=normal(4))
    onnx.save(network, folder / "model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    return folder


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))


def cache_as_the_hub_does(export, cache, shared):
    """A snapshot links to its repository's blobs. Those of the `shared` files link on, to the cache's own."""
    repository = cache / "models--acme--tiny"
    snapshot = repository / "snapshots" / ("a" * 40) / "onnx"
    for file in export.iterdir():
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
        stored = blob = repository / "blobs" / digest
        if file.name in shared:
            link(blob, stored := cache / "blobs" / digest[:2] / digest)
        stored.parent.mkdir(parents=True, exist_ok=True)
        stored.write_bytes(file.read_bytes())
        link(snapshot / file.name, blob)
    return snapshot


@pytest.mark.parametrize("shared", [["data"], ["model.onnx"], ["model.onnx", "data"]], ids=" ".join)
def test_data_behind_the_hubs_shared_blobs_loads(export, tmp_path, shared):
    snapshot = cache_as_the_hub_does(export, tmp_path / "hub", shared)
    assert_matches_original(read_checkpoint(snapshot).graph, export / "model.onnx")


def test_a_model_outside_the_hubs_cache_cannot_link_into_it(export, tmp_path):
    snapshot = cache_as_the_hub_does(export, tmp_path / "hub", ["data"])
    (export / "data").unlink()
    link(export / "data", snapshot / "data")
    assert "read only from beside the model" in refusal(export)


def test_a_model_in_the_hubs_cache_cannot_link_out_of_it(export, tmp_path):
    snapshot = cache_as_the_hub_does(export, tmp_path / "hub", ["data"])
    blob = snapshot / (snapshot / "data").readlink()
    blob.unlink()
    blob.symlink_to(export / "data")
    assert "read only from beside the model" in refusal(snapshot)


def test_data_loads_through_a_link_into_another_container(export, tmp_path):
    """KServe's /mnt/models is a link to /proc/PID/root/models, which only the model's own container has."""
    (models := tmp_path / "models").mkdir()
    script = 'mount -t tmpfs none "$1"; cp "$2"/* "$1"; echo ready; read _'
    command = with_own_mounts(script, models, export)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as container:
        assert container.stdout.readline() == b"ready\n"
        (mount := tmp_path / "mnt").symlink_to(f"/proc/{container.pid}/root{models}")
        assert_matches_original(read_checkpoint(mount).graph, export / "model.onnx")
        (mount / "data").unlink()
        (mount / "data").symlink_to(export / "data")
        assert "read only from beside the model" in refusal(mount)


@pytest.mark.system
def test_a_weight_of_over_2_gib_runs_on_the_cpu_and_is_planned_for_a_gpu(tmp_path):
    """Only three filters are not zero, and the last lies past 2 GiB. The test takes 4.3 GB of memory."""
    channels = 7744
    filters = {index: normal(index + 1, 1)[0] * normal(channels, 3, 3) for index in (0, 4000, channels - 1)}
    with (tmp_path / "data").open("wb") as file:
        for index, weights in filters.items():
            file.seek(index * weights.nbytes)
            file.write(weights.tobytes())
        assert file.tell() - weights.nbytes > 2**31
    network = model("y = Conv(x, w)", f"float[N,{channels},3,3] x")
    weight = network.graph.initializer.add(name="w", dims=[channels, channels, 3, 3])
    weight.data_type, weight.data_location = onnx.TensorProto.FLOAT, onnx.TensorProto.EXTERNAL
    weight.external_data.add(key="location", value="data")
    onnx.save(network, tmp_path / "model.onnx")

    x, expected = normal(1, channels, 3, 3), np.zeros(channels)
    for index, weights in filters.items():
        expected[index] = np.vdot(weights.astype(np.float64), x)
    loaded = convserve.load(tmp_path / "model.onnx", "cpu")
    np.testing.assert_allclose(loaded.run({"x": x})["y"].ravel(), expected, rtol=1e-4)
    assert "resnet_unit" in str(runner_of(loaded).plan())
