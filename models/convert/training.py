"""Reads the files that training leaves, and finds the tensors, layers and labels in them."""

import re
import zipfile
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from convserve.engine.errors import require
from convserve.models.convert.original import as_model_error

Tensors = dict[str, torch.Tensor]

_MAX_DEPTH = 32
_LABEL_KEYS = (
    "class_to_idx",
    "label2id",
    "idx_to_class",
    "id2label",
    "classes",
    "class_names",
    "label_names",
)
_AVERAGED = re.compile(r"(?<![a-z])(?<!exp_)(ema|swa|averaged?|avg|shadow)(?![a-z])")
"""Matches the keys of averaged weights. It excludes Adam's `exp_avg`, which averages gradients."""
_CLASS = "pickled class"
"""The attribute in which a stand-in keeps the name of what it stands for."""


@dataclass(frozen=True)
class CheckpointContents:
    """What a checkpoint holds, under the keys that lead to it, joined by dots: `state_dict.module.fc.weight`."""

    tensors: Tensors
    layers: dict[str, str | None] = field(default_factory=dict)
    """The layers that hold no tensors and no other layers, in order, with their classes' full names.

    Only a pickled model has class names. A state dict lists just the layers' keys, so their values are None.
    """
    modules: list[str] = field(default_factory=list)
    """The keys of the state dicts and of the pickled modules that have children, outermost first."""
    attributes: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    """The attributes of every pickled module, such as a convolution's stride."""

    def model_around(self, prefix: str) -> str:
        """The prefix of the outermost module or state dict that holds `prefix`. Keys outside it are not the model's."""
        prefixes = (f"{key}." if key else "" for key in self.modules)
        return next((each for each in prefixes if prefix.startswith(each)), prefix)


class _NumpyValue:
    """Stands in for a NumPy array, scalar or dtype, and keeps what the pickle would have built it from."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def tolist(self) -> Any:
        """An array's elements as a flat list, or a scalar's value."""
        is_scalar = self.state is None
        dtype, data = self.arguments if is_scalar else (self.state[2], self.state[4])
        if isinstance(data, list):  # an array of Python objects
            return data
        byte_order, kind = dtype.state[1], dtype.arguments[0]
        elements = np.frombuffer(data, byte_order + kind).tolist()
        return elements[0] if is_scalar else elements


def _stand_in(name: str) -> type:
    """A harmless replacement for a class or function that a pickle names."""
    if name.startswith("numpy"):
        return _NumpyValue

    class Inert:
        """Constructs an OrderedDict, on which the unpickler can set both items and attributes."""

        def __new__(cls, *arguments: object) -> Any:
            instance: OrderedDict[object, object] = OrderedDict()
            setattr(instance, _CLASS, name)
            return instance

    return Inert


def read_saved(path: Path) -> Any:
    """What a safetensors file or a `torch.save` holds. No class or function that the file names is imported or run."""
    with path.open("rb") as file:
        pointer = file.read(23) == b"version https://git-lfs"
    require(not pointer, f"{path.name} is a Git LFS pointer: fetch the weights with `git lfs pull`")
    if path.suffix.lower() == ".safetensors":
        with as_model_error(f"{path.name} is cut off or is not a safetensors file"):
            return safetensors.torch.load(path.read_bytes())  # copying over a mapped file raises SIGBUS
    with as_model_error(
        f"{path.name} is cut off, or is not a checkpoint that PyTorch reads with weights_only"
    ):
        named = []
        if zipfile.is_zipfile(path):  # PyTorch before 1.6 wrote a stream, whose names cannot be listed
            with zipfile.ZipFile(path) as archive:
                scripted = any(name.endswith("/constants.pkl") for name in archive.namelist())
            require(not scripted, f"{path.name} is TorchScript, which is code: save its state_dict() instead")
            named = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        stand_ins: list[Any] = [(_stand_in(name), name) for name in named]
        with torch.serialization.safe_globals(stand_ins or [Namespace]):
            return torch.load(path, map_location="cpu", weights_only=True)


def is_averaged(key: str) -> bool:
    """Whether a key has a word for a moving average of weights, as `model_ema` and `EMACallback` have."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", key)
    return bool(_AVERAGED.search(words.lower()))


def contents_of(saved: Any) -> CheckpointContents:
    contents = CheckpointContents({})
    for key, value in _walk(saved, (), set()):
        attributes = getattr(value, "__dict__", {})
        if isinstance(value, torch.Tensor):
            contents.tensors[key] = value
        elif "_modules" in attributes:
            contents.attributes[key] = attributes
            if attributes["_modules"]:
                contents.modules.append(key)
            elif not _own_tensors(attributes):
                contents.layers[key] = attributes.get(_CLASS)
        elif any("." in str(name) and isinstance(item, torch.Tensor) for name, item in value.items()):
            contents.modules.append(key)
            if isinstance(listed := attributes.get("_metadata"), Mapping):
                parents = {str(name).rpartition(".")[0] for name in (*listed, *value)}
                contents.layers.update({_joined(key, name): None for name in listed if name not in parents})
    return contents


def _own_tensors(attributes: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The tensors that a pickled module would put in its state dict."""
    unsaved = attributes.get("_non_persistent_buffers_set", ())
    tensors = {**attributes.get("_parameters", {}), **attributes.get("_buffers", {})}
    return {name: tensor for name, tensor in tensors.items() if tensor is not None and name not in unsaved}


def _joined(*keys: str) -> str:
    """Joins keys with dots, leaving out torch.compile's `_orig_mod`."""
    return ".".join(part for key in keys for part in str(key).split(".") if part not in ("", "_orig_mod"))


def _walk(value: Any, keys: tuple[str, ...], above: set[int]) -> Iterator[tuple[str, Any]]:
    """Yields every tensor and dict with its key. `above` holds the ids of its ancestors, to stop at cycles."""
    if id(value) in above or len(keys) > _MAX_DEPTH:
        return
    if isinstance(value, torch.Tensor | Mapping):
        yield _joined(*keys), value
    for key, child in _children(value, keys):
        if isinstance(key, str) and isinstance(child, torch.Tensor | Mapping | list | tuple):
            yield from _walk(child, (*keys, key), above | {id(value)})


def _children(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[object, Any]]:
    if isinstance(value, list | tuple):
        yield from ((str(index), item) for index, item in enumerate(value))
    elif isinstance(value, Mapping):
        yield from value.items()
        attributes = getattr(value, "__dict__", {})
        if "_modules" in attributes:  # a whole model that was pickled
            yield from _own_tensors(attributes).items()
            yield from attributes["_modules"].items()
        elif _CLASS in attributes and is_averaged(_joined(*keys)):  # an object that keeps the averages
            yield from attributes.items()


def script_arguments(saved: Any) -> Mapping[str, Any] | None:
    """The command-line arguments that a training script saved as `args`, in a dictionary or a Namespace."""
    args = saved.get("args") if isinstance(saved, Mapping) else None
    values = getattr(args, "__dict__", args)
    return values if isinstance(values, Mapping) else None


def labels_in(saved: Any) -> tuple[str, Any] | None:
    """The key under which a checkpoint stores its class names, and those names as plain Python values."""
    if not isinstance(saved, Mapping):
        return None
    # Lightning keeps them in hyper_parameters, and a pickled model in its attributes.
    for place in (saved, saved.get("hyper_parameters"), getattr(saved, "__dict__", None)):
        if not isinstance(place, Mapping):
            continue
        for key in _LABEL_KEYS:
            with as_model_error(f"its {key} cannot be read"):
                names = without_numpy(place.get(key))
            if isinstance(names, list | dict) and names:
                return key, names
    return None


def without_numpy(value: Any) -> Any:
    """The value with tuples, arrays, tensors and NumPy scalars turned into plain lists, strings and numbers."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {without_numpy(key): without_numpy(item) for key, item in value.items()}
    return list(map(without_numpy, value)) if isinstance(value, list | tuple) else value
