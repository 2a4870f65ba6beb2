"""One onnxruntime session for a network at all its input sizes, so that its weights and working memory exist once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from convserve.engine.cpu.onnx_model import Arrays, OnnxModel
from convserve.engine.cpu.session import Session
from convserve.engine.forking import ForkSafeLock
from convserve.engine.ops import Array

_OpenShapes = dict[str, list[int | None]]
"""By name, the shapes of the tensors that are fed to the session. None is an axis that varies."""


class SharedSession:
    """Runs the ONNX models that have the nodes of `first`, and differ from it only in input size and constants.

    The constants that differ, such as shapes and anchors, become inputs. When a model differs in a constant that has
    not differed before, the session is opened anew. That is rare, since the second size reveals nearly all of them.
    """

    def __init__(self, first: OnnxModel) -> None:
        self._first = first
        self._varying: _OpenShapes = {}
        self._opened: tuple[Session, list[str]] | None = None
        """The session, and the constants that it takes as inputs."""
        self._lock = ForkSafeLock()

    def can_run(self, model: OnnxModel) -> bool:
        """False if the nodes differ, as when padding depends on the size."""
        return model.proto.graph.node == self._first.proto.graph.node and all(
            array.ndim == self._first.constants[name].ndim for name, array in model.constants.items()
        )

    def add(self, model: OnnxModel) -> Arrays:
        """Makes room for a model that it `can_run`. Returns that model's own constants, for `run`."""
        own = {name: x for name, x in model.constants.items() if not _same(x, self._first.constants[name])}
        first_shapes = _input_shapes(self._first) | {
            name: list(self._first.constants[name].shape) for name in own
        }
        shapes = _input_shapes(model) | {name: list(array.shape) for name, array in own.items()}
        with self._lock:
            varying = dict(self._varying)
            for name, shape in shapes.items():
                known = varying.get(name, first_shapes[name])
                if name in own or shape != known:
                    varying[name] = [a if a == b else None for a, b in zip(known, shape, strict=True)]
            if varying != self._varying:
                if self._opened:  # other threads keep using the old session until this one is ready
                    self._opened = self._open(varying)
                self._varying = varying
        return {name: np.require(array, requirements="C") for name, array in own.items()}

    def open(self) -> None:
        """Call it before `run`, and after adding the sizes that are known in advance."""
        with self._lock:
            self._opened = self._opened or self._open(self._varying)

    def run(self, outputs: Sequence[str], inputs: Arrays, own: Arrays) -> list[Array]:
        assert self._opened, "`open` comes first"
        session, fed = self._opened
        return session.run(outputs, {name: self._first.constants[name] for name in fed} | own | inputs)

    @property
    def weight_bytes(self) -> int:
        """About the size of the copy of the weights that onnxruntime makes."""
        return sum(array.nbytes for array in self._first.constants.values())

    def _open(self, varying: _OpenShapes) -> tuple[Session, list[str]]:
        if not varying:
            return Session(self._first), []
        proto, constants = onnx.ModelProto(), dict(self._first.constants)
        proto.CopyFrom(self._first.proto)
        for declared in proto.graph.input:
            for axis, size in zip(
                declared.type.tensor_type.shape.dim, varying.get(declared.name, ()), strict=False
            ):
                if size is None:
                    axis.ClearField("dim_value")
        fed = [name for name in varying if name in constants]
        for name in fed:
            kind = helper.np_dtype_to_tensor_dtype(constants.pop(name).dtype)
            proto.graph.input.append(helper.make_tensor_value_info(name, kind, varying[name]))
        return Session(OnnxModel(proto, constants), fixed_shapes=False), fed


def _input_shapes(model: OnnxModel) -> _OpenShapes:
    return {
        declared.name: [axis.dim_value or None for axis in declared.type.tensor_type.shape.dim]
        for declared in model.proto.graph.input
    }


def _same(a: NDArray[Any], b: NDArray[Any]) -> bool:
    """Compares addresses first: most weights are views of the same memory, so their values need not be read."""
    return a.__array_interface__ == b.__array_interface__ or np.array_equal(a, b, equal_nan=True)
