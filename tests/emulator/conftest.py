import pytest


@pytest.fixture
def hopper(gpu):
    """The first device, if it can run wgmma."""
    import cupy

    if cupy.cuda.Device(gpu).compute_capability != "90":
        pytest.skip("wgmma needs compute capability 9.0")
