import pytest


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """The CPU, and then the kernels."""
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param
