"""Reads the weights that an ONNX model keeps in other files. Paths outside the model's folder are refused."""

import re
from math import prod
from pathlib import Path

import numpy as np
from google.protobuf.message import Message
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from convserve.engine.errors import require
from convserve.models.formats.importer.operands import bounded
from convserve.models.formats.importer.program import Constant
from convserve.models.sources.changes import Watch

_HUB_BLOB = re.compile(r"(?P<cache>.*)/(models--[^/]+/blobs|blobs/[0-9a-f]{2})/[0-9a-f]+")
"""A file in the hub's cache: among one repository's blobs, or among those that all of them share."""


class ExternalData:
    """The data files that one model refers to. `watch` is called on each before it is read."""

    def __init__(self, model: Path, watch: Watch) -> None:
        self._model, self._watch = model, watch
        self._files: dict[str, Path] = {}

    def array(self, tensor: TensorProto) -> Constant:
        """A tensor's values, whether they are stored in the model or in a data file."""
        if tensor.data_location != TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        data = self._read({entry.key: entry.value for entry in tensor.external_data})
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        if len(data) == prod(tensor.dims) * dtype.itemsize:
            return np.frombuffer(data, dtype).reshape(tensor.dims)
        # Several values in a byte, or a wrong length. This way copies the data twice.
        return numpy_helper.to_array(TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data))

    def dense(self, sparse: SparseTensorProto) -> Constant:
        """A sparse tensor's values, with its zeros."""
        values, indices = self.array(sparse.values), self.array(sparse.indices)
        array = np.zeros(bounded(sparse.dims), values.dtype)
        array.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape)] = (
            values
        )
        return array

    def embed(self, message: Message) -> None:
        """Puts into a part of the model all the data that it refers to, so that onnxruntime has no file to open."""
        if isinstance(message, TensorProto):
            if message.data_location == TensorProto.EXTERNAL:
                message.CopyFrom(numpy_helper.from_array(self.array(message), message.name))
            return
        for field, value in message.ListFields():
            if field.message_type:
                for child in [value] if isinstance(value, Message) else value:
                    self.embed(child)

    def _read(self, where: dict[str, str]) -> bytes:
        location = where["location"]
        if location not in self._files:
            self._files[location] = data_file(self._model, location)
            self._watch(self._files[location])
        file = self._files[location]
        size, offset = file.stat().st_size, int(where.get("offset", 0))
        length = int(where.get("length", size - offset))
        require(0 <= offset <= offset + length <= size, f"{location!r}, which holds its weights, is cut off")
        with file.open("rb") as stream:
            stream.seek(offset)
            return stream.read(length)


def data_file(model: Path, location: str) -> Path:
    """The path of a data file that the model names. Raises ModelError if it is missing or outside the model."""
    file = model.parent / location
    require(
        not Path(location).is_absolute() and ".." not in Path(location).parts and _belongs_to(model, file),
        f"its weights are in {location!r}, but external data is read only from beside the model",
    )
    require(file.is_file(), f"its weights are in {location!r}, which is not beside it")
    return file


def _belongs_to(model: Path, file: Path) -> bool:
    """Whether a file is in the model's folder, or is a link into the same place as the model's own link."""
    real_file, real_model = _resolved(file), _resolved(model)
    if real_file.is_relative_to(_resolved(model.parent)) or real_file.parent == real_model.parent:
        return True
    file_blob, model_blob = (_HUB_BLOB.fullmatch(path.as_posix()) for path in (real_file, real_model))
    return bool(file_blob and model_blob and file_blob["cache"] == model_blob["cache"])


def _resolved(path: Path) -> Path:
    """Like `Path.resolve`, but keeps /proc/PID/root, which reads as "/" and leads into another container.

    KServe's /mnt/models is a link through there.
    """
    path = path.absolute()
    if path.parent == path:
        return path
    parent = _resolved(path.parent)
    path = parent.parent if path.name == ".." else parent / path.name
    if path.is_symlink() and path.exists() and not path.match("/proc/*/root"):  # a loop does not exist
        return _resolved(parent / path.readlink())
    return path
