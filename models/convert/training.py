"""Reads the files that training leaves, and finds the sets of named tensors in them."""

import zipfile
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from convserve.engine.errors import require
from convserve.models.convert.original import blamed

Tensors = dict[str, torch.Tensor]

_MAX_DEPTH = 32
_LABEL_KEYS = ("class_to_idx", "classes", "class_names", "label_names")


class _Opaque:
    """Stands in for a numpy value, such as a best accuracy, whose state is no dictionary."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _Inert:
    """Stands in for any other class or function of a pickle's. It makes a dictionary, to take items and attributes."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def read_saved(path: Path) -> Any:
    """What a safetensors file or a `torch.save` holds. No class or function that the file names is imported or run."""
    with path.open("rb") as file:
        pointer = file.read(23) == b"version https://git-lfs"
    require(not pointer, f"{path.name} is a Git LFS pointer: fetch the weights with `git lfs pull`")
    if path.suffix.lower() == ".safetensors":
        with blamed(f"{path.name} is cut off or is not a safetensors file"):
            return safetensors.torch.load(path.read_bytes())  # copying over a mapped file raises SIGBUS
    with blamed(f"{path.name} is cut off, or is not a checkpoint that PyTorch reads with weights_only"):
        named = []
        if zipfile.is_zipfile(path):  # PyTorch before 1.6 wrote a stream, whose names cannot be listed
            with zipfile.ZipFile(path) as archive:
                scripted = any(name.endswith("/constants.pkl") for name in archive.namelist())
            require(not scripted, f"{path.name} is TorchScript, which is code: save its state_dict() instead")
            named = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        stand_ins: list[Any] = [(_Opaque if name.startswith("numpy") else _Inert, name) for name in named]
        with torch.serialization.safe_globals(stand_ins or [Namespace]):
            return torch.load(path, map_location="cpu", weights_only=True)


def tensors_in(saved: Any) -> Tensors:
    """Every tensor, under the keys that lead to it, joined by dots: `state_dict.module.fc.weight`."""
    return dict(_walk(saved, (), set()))


def _walk(saved: Any, keys: tuple[str, ...], above: set[int]) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(saved, torch.Tensor):
        yield ".".join(keys), saved
    elif isinstance(saved, Mapping) and id(saved) not in above and len(keys) < _MAX_DEPTH:
        module = getattr(saved, "__dict__", {})  # of a whole model that was pickled
        parts = [saved, *(module.get(part, {}) for part in ("_parameters", "_buffers", "_modules"))]
        for key, value in (item for part in parts for item in part.items()):
            if isinstance(key, str) and key not in module.get("_non_persistent_buffers_set", ()):
                yield from _walk(value, (*keys, key), above | {id(saved)})


def labels_in(saved: Any) -> list[str] | None:
    """The classes' names, if the checkpoint has them under a usual key."""
    for key in _LABEL_KEYS if isinstance(saved, Mapping) else ():
        names = saved.get(key)
        if isinstance(names, Mapping) and all(type(index) is int for index in names.values()):
            names = sorted(names, key=names.__getitem__)
        if isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names):
            return list(names)
    return None
