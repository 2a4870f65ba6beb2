"""Ultralytics' unmodified Triton client, against its own predictor on the file that is served."""

import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from tests.models.tasks import yolo
from tests.service.servers import ServerThread

pytestmark = pytest.mark.oracle


@pytest.fixture
def with_tritonclient(monkeypatch):
    """tritonclient would hold back the oracles' packages, so it comes from the environment of `make test-system`."""
    clients = Path(sys.prefix).with_name(".venv-clients")
    monkeypatch.setattr(sys, "path", [*sys.path, sysconfig.get_path("purelib", vars={"base": clients})])
    pytest.importorskip("tritonclient")


def test_a_url_gives_what_the_file_gives(with_tritonclient, tmp_path):
    """Keypoints need the most of the metadata: the names, the size and their own shape."""
    pytest.importorskip("ultralytics")
    path, photo = yolo.export(tmp_path, "yolov8n-pose", 96), yolo.photo("zidane")
    (wanted,) = yolo.library().YOLO(path, task="pose")(photo)
    assert len(wanted.boxes) > 1
    with ServerThread(f"m={path}", grpc_port=0) as server:
        for url in (f"{server.url}/m", f"grpc://{server.server.grpc_address}/m"):
            (found,) = yolo.library().YOLO(url, task="pose")(photo)
            assert found.names == dict(enumerate(yolo.NAMES))
            np.testing.assert_allclose(found.boxes.data, wanted.boxes.data, atol=0.01)
            np.testing.assert_allclose(found.keypoints.data, wanted.keypoints.data, atol=0.01)
