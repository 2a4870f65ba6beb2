"""Compiles kernels with NVRTC, to code that a given driver can load on a given GPU. It never touches the GPU.

CuPy's own compiler is not used. It cannot target sm_90a, it loads what it compiles in the same call, and it takes the
newest NVRTC that it finds, such as torch's, even if the driver is too old for it.
"""

import ctypes
import hashlib
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from cuda import pathfinder
from filelock import FileLock

from convserve.engine.cuda.device.cache import replace_file, writable_folder
from convserve.engine.cuda.source import COMPILER_OPTIONS, Kernel
from convserve.engine.cuda.targets import instruction_set
from convserve.engine.errors import ModelError
from convserve.engine.forking import ForkSafeLock

FOLDER = writable_folder(os.environ.get("CUPY_CACHE_DIR") or "kernels")
LONGEST_WAIT_SECONDS = 30


class Nvrtc:
    """One installation of the compiler, with the CUDA headers that go with it."""

    def __init__(self, library: str, headers: str) -> None:
        self._api, self._headers = ctypes.CDLL(library), headers
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        self._api.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        self._api.nvrtcGetNumSupportedArchs(ctypes.byref(count))
        self._api.nvrtcGetSupportedArchs(sms := (ctypes.c_int * count.value)())
        self.version, self.sms = (major.value, minor.value), list(sms)

    def compile(self, source: str, arch: str) -> bytes:
        """Compiles to machine code for an `arch` such as sm_86, or to PTX for one such as compute_86."""
        options = [os.fsencode(text) for text in (*COMPILER_OPTIONS, f"-arch={arch}", f"-I{self._headers}")]
        argv = (ctypes.c_char_p * len(options))(*options)
        program, size = ctypes.c_void_p(), ctypes.c_size_t()

        def get(what: str) -> bytes:
            self._api[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
            self._api[f"nvrtcGet{what}"](program, data := ctypes.create_string_buffer(size.value))
            return data.raw

        self._api.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
        try:
            if self._api.nvrtcCompileProgram(program, len(options), argv):
                raise ModelError(" ".join(get("ProgramLog")[:-1].decode(errors="replace").split()))
            return get("CUBIN") if arch.startswith("sm_") else get("PTX")[:-1]
        finally:
            self._api.nvrtcDestroyProgram(ctypes.byref(program))


@cache
def installed() -> list[Nvrtc]:
    """The usable NVRTCs, best first: the wheel that convserve is tested with, then what NVIDIA's search finds."""
    found = []
    # Search first: if the wheel's library were already loaded, the search would just return that.
    with suppress(RuntimeError):  # which it raises for a library that is missing or does not load
        library = pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path
        if library and (headers := pathfinder.find_nvidia_header_directory("cudart")):
            found.append(Nvrtc(library, headers))
    with suppress(metadata.PackageNotFoundError, OSError):
        library = _in_wheel("nvidia-cuda-nvrtc-cu12", "nvidia/cuda_nvrtc/lib/libnvrtc.so.12")
        found.insert(0, Nvrtc(library, _in_wheel("nvidia-cuda-runtime-cu12", "nvidia/cuda_runtime/include")))
    return found


def _in_wheel(wheel: str, path: str) -> str:
    return str(metadata.distribution(wheel).locate_file(path))


class Compiler:
    """The best NVRTC for a GPU and its driver, behind a cache in memory and on disk. It is thread-safe."""

    def __init__(self, sm: int, driver: tuple[int, int]) -> None:
        # A driver loads machine code from any NVRTC of its major version or before, but no PTX newer than itself.
        native = [n for n in installed() if sm in n.sms and n.version[0] <= driver[0]]
        by_ptx = [n for n in installed() if n.version <= driver]
        choices = [(n, f"sm_{instruction_set(sm)}") for n in native]
        choices += [(n, f"compute_{max(s for s in n.sms if s <= sm)}") for n in by_ptx]
        if not choices:
            versions = ["{}.{}".format(*version) for version in sorted(n.version for n in installed())]
            advice = "pip install 'nvidia-cuda-nvrtc-cu12>=12.8' nvidia-cuda-runtime-cu12"
            if versions:
                update = f"update the driver to one for CUDA {versions[0]} or later"
                advice = update if versions[0].startswith("12") else f"{advice}, or {update}"
            raise ModelError(
                f"no installed NVRTC can compile for sm_{sm} under a CUDA {driver[0]}.{driver[1]} driver: {advice}"
            )
        self.nvrtc, self.arch = choices[0]
        self.sm = int(self.arch.partition("_")[2].rstrip("a"))
        """The architecture that kernels are compiled for. It is older than the GPU's if NVRTC doesn't know the GPU."""
        self._locks: dict[Kernel, ForkSafeLock] = {}
        self._results: dict[Kernel, bytes | str] = {}

    def __str__(self) -> str:
        return "NVRTC {}.{} for {}".format(*self.nvrtc.version, self.arch)

    def code(self, kernel: Kernel) -> bytes:
        """The kernel's compiled code. Each is compiled once: other threads wait, and a failure is remembered."""
        with self._locks.setdefault(kernel, ForkSafeLock()):
            if kernel not in self._results:
                try:
                    self._results[kernel] = self._cached(kernel.source)
                except ModelError as error:
                    self._results[kernel] = f"{kernel} does not compile with {self}: {error}"
        if isinstance(result := self._results[kernel], str):
            raise ModelError(result)
        return result

    def _cached(self, source: str) -> bytes:
        path = FOLDER / hashlib.sha256(f"{self} {COMPILER_OPTIONS} {source}".encode()).hexdigest()
        with _compile_lock(path):
            # Compressed for zlib's checksum, since damaged code could crash the driver.
            with suppress(OSError, zlib.error):
                return zlib.decompress(path.read_bytes())
            code = self.nvrtc.compile(source, self.arch)
            with suppress(OSError):
                replace_file(path, zlib.compress(code))
        return code


@contextmanager
def _compile_lock(path: Path) -> Iterator[None]:
    """Has processes that lack the same kernel take turns, so that only the first compiles it."""
    lock = FileLock(path.with_suffix(".lock"), timeout=LONGEST_WAIT_SECONDS)
    if not path.exists():
        with suppress(OSError):  # a timeout too: compiling again does no harm
            lock.acquire()
    try:
        yield
    finally:
        if lock.is_locked:
            lock.release()
            with suppress(OSError):  # whoever still waits for it will find the kernel
                Path(lock.lock_file).unlink()
