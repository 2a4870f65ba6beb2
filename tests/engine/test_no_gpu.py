"""What a machine without a GPU is told."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("cupy")

PROGRAM = """
from convserve.engine.devices import Options, open_backend
from tests.engine.cuda.networks import small_classifier

print(open_backend(small_classifier(), None, Options("auto")).device)
"""


def test_it_is_said_without_a_cuda_error_code():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True)
    assert result.stdout == "cpu\n"
    assert result.stderr == "using the CPU, because this machine has no NVIDIA GPU\n"
