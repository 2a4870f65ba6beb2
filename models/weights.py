"""Named tensors from safetensors files. Each must be used, or the network is not the one that was saved."""

import re
from collections.abc import Mapping
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors

from convserve.engine.errors import ModelError
from convserve.engine.ops import Array, require
from convserve.models.config import Config
from convserve.models.repository import Repository

PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".tar")
PICKLE_REFUSAL = (
    "is a pickle, which can run code when it is read: save the weights as model.safetensors, with "
    "timm.models.save_for_hf(model, folder, safe_serialization=True) or transformers' save_pretrained(folder)"
)
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")
"""What DistributedDataParallel and torch.compile put before every name."""
_FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


class Weights:
    def __init__(self, tensors: Mapping[str, Array]) -> None:
        self._tensors = tensors
        self._unused = set(tensors)

    def __getitem__(self, name: str) -> Array:
        require(name in self._tensors, f"the weight {name} is missing")
        self._unused.discard(name)
        return self._tensors[name]

    def require_all_used(self, architecture: str) -> None:
        if self._unused:
            others = f" or {len(self._unused) - 1} more" if len(self._unused) > 1 else ""
            raise ModelError(f"{architecture} does not use the weight {min(self._unused)!r}{others}")


def read_weights(repository: Repository) -> Weights:
    tensors = {}
    for path in _weight_files(repository):
        tensors.update(_read_safetensors(path))
    return Weights(tensors)


def _weight_files(repository: Repository) -> list[Path]:
    if path := repository.find(repository.weights):
        return [path]
    if index := repository.find(f"{repository.weights}.index.json"):
        shards = Config.read(index).section("weight_map")
        return [repository.fetch(name) for name in sorted({shards.text(key) for key in shards.values})]
    pickles = [name for name in repository.names() if name.endswith(PICKLE_SUFFIXES)]
    if pickles:
        raise ModelError(f"there is no {repository.weights}, and {min(pickles)} {PICKLE_REFUSAL}")
    raise ModelError(f"there is no {repository.weights}")


def _read_safetensors(path: Path) -> dict[str, Array]:
    content = path.read_bytes()
    try:
        stored = safetensors.deserialize(content)  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        require(not content.startswith((b"PK\x03\x04", b"\x80\x02\x8a")), f"{path.name} {PICKLE_REFUSAL}")
        require(
            not content.startswith(b"version https://git-lfs"),
            f"{path.name} is a Git LFS pointer: fetch the weights with `git lfs pull`",
        )
        raise ModelError(f"{path.name} is cut off or is not a safetensors file ({error})") from None
    tensors = {}
    for name, tensor in stored:
        if name.endswith(".num_batches_tracked"):  # a counter that only training reads
            continue
        require(
            tensor["dtype"] in _FLOATS, f"the weight {name!r} is {tensor['dtype']}, not 16- to 64-bit floats"
        )
        array = np.frombuffer(tensor["data"], _FLOATS[tensor["dtype"]]).astype(np.float32, copy=False)
        require(array.size > 0, f"the weight {name!r} is empty")
        require(bool(np.isfinite(array).all()), f"the weight {name!r} holds NaN or infinity")
        tensors[_WRAPPERS.sub("", name)] = array.reshape(tensor["shape"])
    return tensors
