"""Copies a model's files, in their own format, with new moving statistics in its batch norms."""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
import safetensors
import safetensors.numpy
from onnx import numpy_helper

from convserve.engine.ops import Array
from convserve.models.formats import image_processor
from convserve.models.formats.onnx.file import load_onnx
from convserve.models.formats.paddle.binary import parameter_views
from convserve.models.formats.paddle.reader import parse_paddle
from convserve.models.formats.settings.sidecar import SUFFIX
from convserve.models.sources.config import Config
from convserve.models.sources.repository import Repository
from convserve.models.sources.weights import weight_files

Updates = Mapping[tuple[str, ...], Array]
"""By each batch norm's `stored_as`: its means, and in a second row its variances."""

_LIBRARY_SETTINGS = ("config.json", image_processor.FILE)


def copy_with_statistics(origin: Repository | Path, updates: Updates, folder: Path) -> None:
    if isinstance(origin, Repository):
        _write_safetensors(origin, updates, folder)
        companions = [origin.find(name) for name in _LIBRARY_SETTINGS]
    else:
        (_write_onnx if origin.suffix.lower() == ".onnx" else _write_paddle)(origin, updates, folder)
        companions = list(_companions(origin))
    for file in filter(None, companions):
        shutil.copyfile(file, folder / file.name)


def _by_tensor(updates: Updates) -> dict[str, Array]:
    """For the formats whose `stored_as` names the two tensors."""
    return {name: row for names, rows in updates.items() for name, row in zip(names, rows, strict=True)}


def _write_safetensors(repository: Repository, updates: Updates, folder: Path) -> None:
    """Shards become one file. Tensors keep their names, with whatever training put before them."""
    tensors: dict[str, Array] = {}
    metadata: dict[str, str] = {}
    for path in weight_files(repository):
        with safetensors.safe_open(path, "numpy") as stored:
            tensors |= {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118 (not iterable)
            metadata |= stored.metadata() or {}
    for name, row in _by_tensor(updates).items():
        tensors[min((stored for stored in tensors if stored.endswith(name)), key=len)] = row
    safetensors.numpy.save_file(tensors, folder / Repository.weights, metadata)


def _write_onnx(path: Path, updates: Updates, folder: Path) -> None:
    """Each node gets statistics of its own, since others may read the old ones."""
    graph = (model := load_onnx(path)[0]).graph
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    replaced = set()
    for node in graph.node:
        for place, row in enumerate(updates.get(tuple(node.output[:1]), ()), 3):
            dtype = onnx.helper.tensor_dtype_to_np_dtype(types.get(node.input[place], onnx.TensorProto.FLOAT))
            replaced.add(node.input[place])
            node.input[place] += f"/adapted for {node.output[0]}"
            graph.initializer.append(numpy_helper.from_array(row.astype(dtype), node.input[place]))
    unread = replaced.difference(*(node.input for node in graph.node))
    for listing in graph.initializer, graph.input:  # old files list their weights among the inputs too
        for index in reversed(range(len(listing))):
            if listing[index].name in unread:
                del listing[index]
    model.ir_version = max(model.ir_version, 4)  # the first that does not insist on it
    onnx.save(model, folder / path.name, "protobuf")
    tensors = (*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute))
    for name in {entry.value for each in tensors for entry in each.external_data if entry.key == "location"}:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path.parent / name, folder / name)


def _write_paddle(path: Path, updates: Updates, folder: Path) -> None:
    program, weights = parse_paddle(path)[0], path.with_suffix(".pdiparams")
    shapes = {name: program.constants[tensor].shape for tensor, name in program.stored_names.items()}
    views = parameter_views(data := bytearray(weights.read_bytes()), weights, shapes)
    for tensor, row in _by_tensor(updates).items():
        if tensor in program.stored_names:
            np.copyto(views[program.stored_names[tensor]], row)
    (folder / weights.name).write_bytes(data)
    shutil.copyfile(path, folder / path.name)


def _companions(program: Path) -> Iterator[Path]:
    """The files beside an exported model that say how to use it."""
    names = [program.stem + SUFFIX, "inference.yml", *_LIBRARY_SETTINGS]
    if (settings := program.with_name(names[0])).exists():
        labels = Config.read(settings).values.get("labels")
        names += [labels] if isinstance(labels, str) else []
    return filter(Path.is_file, map(program.with_name, names))
