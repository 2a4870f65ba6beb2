import pytest

from tests.conftest import GPUS
from tests.engine.cuda.harness import open_gpu


@pytest.fixture(
    params=[0, *(pytest.param(i, marks=pytest.mark.matrix) for i in range(1, GPUS))], ids="gpu{}".format
)
def device(request, gpu):
    """The first GPU's index, and in the matrix tier every other's."""
    return request.param


@pytest.fixture
def hopper(gpu):
    """The first GPU's index, if it has wgmma and the copy engine."""
    with open_gpu(gpu) as card:
        if card.compiler.arch != "sm_90a":
            pytest.skip("needs compute capability 9.0")
    return gpu


@pytest.fixture
def cache(tmp_path, monkeypatch, gpu):
    """An empty cache of timings. Compiled kernels stay where they are."""
    monkeypatch.setattr("convserve.engine.cuda.tuning.cache.root", lambda: tmp_path)
    return tmp_path / "timings"


@pytest.fixture
def no_earlier_choices(tmp_path, monkeypatch):
    """An empty cache of the layers that `auto` keeps in fp32."""
    monkeypatch.setattr("convserve.engine.cuda.device.cache.root", lambda: tmp_path)
