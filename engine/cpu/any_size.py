"""One onnxruntime session for a network at all its input sizes, so that its weights and working memory exist once."""

from collections.abc import Sequence
from functools import cached_property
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
_PAD_VALUES = {"Conv": 0, "MaxPool": -np.inf}
"""The layers whose padding a Pad node can do for them, and what they pad with."""


class SharedSession:
    """Runs the ONNX models that differ from `first` only in their input's size, their constants and their padding.

    What differs, such as shapes and anchors, becomes an input. When a model differs in something that has not differed
    before, the session is opened anew. That is rare, since the second size reveals nearly all of it.
    """

    def __init__(self, first: OnnxModel) -> None:
        self._first = first
        self._varying: _OpenShapes = {}
        self._opened: tuple[Session, Arrays] | None = None
        """The session, and the first model's values for the constants that it takes as inputs."""
        self._lock = ForkSafeLock()

    @cached_property
    def _first_constants(self) -> Arrays:
        return self._first.constants | _paddings(self._first)

    def can_run(self, model: OnnxModel) -> bool:
        """False if the nodes differ, as when a resize is a whole multiple at only one of the sizes."""
        first = self._first

        def matches(ours: onnx.NodeProto, theirs: onnx.NodeProto) -> bool:
            return ours == theirs or (
                _has_padding(ours, model)
                and _has_padding(theirs, first)
                and _unpadded(ours) == _unpadded(theirs)
            )

        return (
            len(model.proto.graph.node) == len(first.proto.graph.node)
            and all(map(matches, model.proto.graph.node, first.proto.graph.node))
            and all(array.ndim == first.constants[name].ndim for name, array in model.constants.items())
        )

    def add(self, model: OnnxModel) -> Arrays:
        """Makes room for a model that it `can_run`. Returns that model's own constants, for `run`."""
        first = self._first_constants
        own = {
            name: x for name, x in (model.constants | _paddings(model)).items() if not _same(x, first[name])
        }
        first_shapes = _input_shapes(self._first) | {name: list(first[name].shape) for name in own}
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
        session, constants = self._opened
        return session.run(outputs, constants | own | inputs)

    @property
    def weight_bytes(self) -> int:
        """About the size of the copy of the weights that onnxruntime makes."""
        return sum(array.nbytes for array in self._first.constants.values())

    def _open(self, varying: _OpenShapes) -> tuple[Session, Arrays]:
        if not varying:
            return Session(self._first), {}
        fed = {name: x for name, x in self._first_constants.items() if name in varying}
        model = OnnxModel(
            onnx.ModelProto(), {name: x for name, x in self._first.constants.items() if name not in fed}
        )
        model.proto.CopyFrom(self._first.proto)
        graph = model.proto.graph
        for declared in graph.input:
            axes = declared.type.tensor_type.shape.dim
            for axis, size in zip(axes, varying.get(declared.name, ()), strict=False):
                if size is None:
                    axis.ClearField("dim_value")
        for name, array in fed.items():
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            graph.input.append(helper.make_tensor_value_info(name, kind, varying[name]))
        for index, node in reversed(list(enumerate(graph.node))):
            if (pads := _pads_name(node)) in fed:
                value, padded = f"{pads}/value", f"{pads}/padded"
                model.constants[value] = np.array(_PAD_VALUES[node.op_type], np.float32)
                pad = helper.make_node("Pad", [node.input[0], pads, value], [padded], padded)
                node.CopyFrom(_unpadded(node))
                node.input[0] = padded
                graph.node.insert(index, pad)
        return Session(model, fixed_shapes=False), fed


def _has_padding(node: onnx.NodeProto, model: OnnxModel) -> bool:
    """Whether a Pad node can do this one's padding. It would keep a quantised convolution from running on integers."""
    return (
        node.op_type in _PAD_VALUES
        and any(each.name == "pads" for each in node.attribute)
        and all(name in model.constants for name in node.input[1:])
    )


def _paddings(model: OnnxModel) -> Arrays:
    """Each layer's padding, as the input of a Pad node."""
    paddings = {}
    for node in model.proto.graph.node:
        if _has_padding(node, model):
            top, left, bottom, right = helper.get_node_attr_value(node, "pads")
            paddings[_pads_name(node)] = np.array([0, 0, top, left, 0, 0, bottom, right], np.int64)
    return paddings


def _pads_name(node: onnx.NodeProto) -> str:
    return f"{node.name}/pads"


def _unpadded(node: onnx.NodeProto) -> onnx.NodeProto:
    copy = helper.make_node(node.op_type, node.input, node.output, node.name)
    copy.attribute.extend(each for each in node.attribute if each.name != "pads")
    return copy


def _input_shapes(model: OnnxModel) -> _OpenShapes:
    return {
        declared.name: [axis.dim_value or None for axis in declared.type.tensor_type.shape.dim]
        for declared in model.proto.graph.input
    }


def _same(a: NDArray[Any], b: NDArray[Any]) -> bool:
    """Compares addresses first: most weights are views of the same memory, so their values need not be read."""
    return a.__array_interface__ == b.__array_interface__ or np.array_equal(a, b, equal_nan=True)
