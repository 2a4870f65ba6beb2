"""What the emulator's own tests share: their kernels, and arrays on the device."""

import functools
from pathlib import Path

import numpy as np
import pytest

cupy = pytest.importorskip("cupy")

PROBLEM = np.dtype([(name, "u8") for name in "abc"] + [(name, "i4") for name in "mnk"], align=True)
GEMM_SHARED_BYTES = 3 * 2 * 64 * 32 * 2


@functools.cache
def kernel(file, name, *options):
    source = (Path(__file__).parent / "kernels" / f"{file}.cu").read_text()
    return cupy.RawKernel(source, name, ("-std=c++17", *options))


def to_device(values):
    """A copy that every stream can see."""
    array = cupy.empty(values.shape, values.dtype)
    array.set(np.ascontiguousarray(values))
    cupy.cuda.get_current_stream().synchronize()
    return array


def launch_ptx(ptx, name, threads, arguments, shared_bytes):
    """Runs one block of a kernel that is already compiled."""
    module, driver = cupy.cuda.Module(), cupy.cuda.driver
    module.load(ptx.encode())
    function = module.get_function(name)
    driver.funcSetAttribute(
        function.ptr, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes
    )
    function((1,), (threads,), arguments, shared_mem=shared_bytes)
    cupy.cuda.get_current_stream().synchronize()


class Gemm:
    def __init__(self, m=100, n=128, k=256, bug="NONE"):
        random = np.random.default_rng(0)
        a, b = (random.standard_normal((rows, k)).astype(np.float16) for rows in (m, n))
        self.expected = a.astype(np.float64) @ b.astype(np.float64).T
        self.a, self.b, self.c = to_device(a), to_device(b), cupy.empty((m, n), np.float16)
        self.problem = np.array([(self.a.data.ptr, self.b.data.ptr, self.c.data.ptr, m, n, k)], PROBLEM)
        self.kernel, self.grid = kernel("gemm", "gemm", f"-DBUG={bug}"), (-(-m // 64), n // 64)

    def launch(self, shared_bytes=GEMM_SHARED_BYTES):
        self.kernel(self.grid, (128,), (self.problem,), shared_mem=shared_bytes)

    def run(self):
        self.launch()
        return self.c.get()

    def is_right(self, result):
        return np.allclose(result, self.expected, rtol=1e-3, atol=1e-3)
