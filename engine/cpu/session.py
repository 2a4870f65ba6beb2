"""An onnxruntime session, set up to share its cores and its weights with the rest of the process."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from math import inf
from pathlib import Path
from typing import Any

# onnxruntime sends telemetry unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from convserve.engine import deadline
from convserve.engine.cores import available_cores
from convserve.engine.cpu.onnx_model import Arrays, OnnxModel
from convserve.engine.errors import ModelError, require
from convserve.engine.forking import ForkSafeLock, never_free_in_forks
from convserve.engine.ops import Array

_MOST_INLINE_BYTES = 4096
"""Constants up to this size are embedded in the model, since shape inference must read shapes, axes and scales."""
_MOST_OPTIMIZED_BYTES = 2**31 - 1
"""onnxruntime's optimisers copy the weights that they rewrite through protobuf, whose size limit this is."""
DISABLED_OPTIMIZERS = [
    "Pad_Fusion",  # merges zero padding into a max pool, whose own padding is minus infinity
    "WeightBiasQuantization",  # rounds the weights of a float layer that lies between two quantised tensors
    "DoubleQDQPairsRemover",  # replaces two roundings in a row with one at a third scale
    "QDQPropagationTransformer",  # moves the max pool after a float stem to an integer kernel that is ten times slower
]
"""onnxruntime's optimisers that change a model's answer, or slow it."""
_registering = ForkSafeLock()


def is_embedded(constant: NDArray[Any]) -> bool:
    """Whether a constant is copied into the model. onnxruntime reads the others in place, if NumPy has their type."""
    return (
        constant.nbytes <= _MOST_INLINE_BYTES or constant.dtype.isbuiltin != 1 or constant.dtype.kind == "O"
    )


class Session:
    """Raises ModelError for whatever onnxruntime refuses. With `profile`, it records each node's time there.

    Without `fixed_shapes`, it keeps no memory plan for each shape that it has seen. If the model `may_not_end`, a run
    raises TimeoutError at the caller's `deadline`. A run that needs more than `max_bytes` of working memory fails. No
    library of custom operators is ever registered.

    A forked child has none of onnxruntime's threads, and may have inherited its locks while they were held. So the
    child leaves the parent's session alone, and opens its own when it first runs.
    """

    def __init__(
        self,
        model: OnnxModel,
        profile: Path | None = None,
        threads: int | None = None,
        fuse: bool = True,
        fixed_shapes: bool = True,
        may_not_end: bool = False,
        max_bytes: int | None = None,
    ) -> None:
        self._max_bytes = max_bytes
        self._fuse, self._fixed_shapes, self._may_not_end = fuse, fixed_shapes, may_not_end
        constants = {
            name: np.require(array, requirements=["C", "ALIGNED"]) for name, array in model.constants.items()
        }
        self._model, self._profile, self._threads = OnnxModel(model.proto, constants), profile, threads
        # onnxruntime may read these in place for as long as the session lives.
        self._weights = {
            name: onnxruntime.OrtValue.ortvalue_from_numpy(array)
            for name, array in constants.items()
            if not is_embedded(array)
        }
        self._reopening = ForkSafeLock()
        self._open()

    def _open(self) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._threads or available_cores()
        # Threads that spin, even only within a run, would take the cores from image decoding and other models.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.log_severity_level = 4  # errors reach us as exceptions
        options.enable_mem_pattern = self._fixed_shapes
        if self._profile:
            options.enable_profiling = True
            options.profile_file_prefix = str(self._profile)
        if not self._fuse or any(x.nbytes > _MOST_OPTIMIZED_BYTES for x in self._model.constants.values()):
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_external_initializers(list(self._weights), list(self._weights.values()))
        with _own_arena(options, self._max_bytes) if self._max_bytes else nullcontext(), _as_model_error():
            session = onnxruntime.InferenceSession(
                self._model.serialize(external=self._weights),
                options,
                providers=["CPUExecutionProvider"],
                disabled_optimizers=DISABLED_OPTIMIZERS,
                enable_fallback=False,  # it would print a banner, and try the same again
            )
        for output in session.get_outputs():  # a file need not declare its outputs' types
            require(
                output.type.startswith("tensor"), f"output {output.name} is a {output.type}, not a tensor"
            )
        self._session, self._pid = never_free_in_forks(session), os.getpid()

    def run(self, outputs: Sequence[str] | None, feeds: Arrays) -> list[Array]:
        """The named outputs, or all."""
        if self._pid != os.getpid():
            with self._reopening:
                if self._pid != os.getpid():
                    self._open()
        with _until_the_deadline() if self._may_not_end else nullcontext() as options, _as_model_error():
            arrays: list[Array] = self._session.run(outputs, feeds, options)
        return arrays

    def end_profiling(self) -> Path:
        """Ends profiling, which cannot be restarted, and returns the path of the recorded events."""
        return Path(self._session.end_profiling())


@contextmanager
def _own_arena(options: onnxruntime.SessionOptions, max_bytes: int) -> Iterator[None]:
    """Bounds the memory of the session that is made within the block.

    Only the shared arena can have a limit. A session keeps the one that it finds, so an empty one then replaces it.
    """

    def register() -> None:
        kind, memory = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, onnxruntime.OrtMemType.DEFAULT
        with suppress(Exception):  # a release that cannot replace the arena shares the first among sessions
            onnxruntime.create_and_register_allocator(
                onnxruntime.OrtMemoryInfo("Cpu", kind, 0, memory),
                onnxruntime.OrtArenaCfg({"max_mem": max_bytes}),
            )

    options.add_session_config_entry("session.use_env_allocators", "1")
    with _registering:
        register()
        yield
        register()


@contextmanager
def _until_the_deadline() -> Iterator[onnxruntime.RunOptions]:
    """Options that stop a run before its next node, once the deadline has passed."""
    options, seconds = onnxruntime.RunOptions(), deadline.seconds_left()
    options.log_severity_level = 4
    timer = threading.Timer(seconds, setattr, (options, "terminate", True))
    timer.daemon = True
    if seconds < inf:
        timer.start()
    try:
        yield options
    except ModelError:
        if options.terminate:
            raise TimeoutError("the model was still in a loop at the deadline") from None
        raise
    finally:
        timer.cancel()


@contextmanager
def _as_model_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors have no common base class
        raise ModelError(f"onnxruntime cannot run the model: {' '.join(str(error).split())}") from error
