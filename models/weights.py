"""Named tensors from safetensors files. Each must be used, or the network is not the one that was saved."""

import re
from collections.abc import Mapping
from pathlib import Path

import ml_dtypes  # noqa: F401 (teaches numpy bfloat16)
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
_PICKLE_SIGNATURES = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")  # torch.save's zip, and its older stream
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.|timm_model\.)+")
"""What DistributedDataParallel, torch.compile and transformers' wrapper for timm put before every name."""
_FLOATS = ("F32", "F16", "BF16", "F64")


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
    with path.open("rb") as file:
        start = file.read(32)
    require(not start.startswith(_PICKLE_SIGNATURES), f"{path.name} {PICKLE_REFUSAL}")
    require(
        not start.startswith(b"version https://git-lfs"),
        f"{path.name} is a Git LFS pointer: fetch the weights with `git lfs pull`",
    )
    tensors = {}
    try:
        with safetensors.safe_open(path, "numpy") as stored:
            for name in stored.keys():  # noqa: SIM118 (not iterable)
                if name.endswith(".num_batches_tracked"):  # a counter that only training reads
                    continue
                dtype = stored.get_slice(name).get_dtype()
                require(dtype in _FLOATS, f"the weight {name!r} is {dtype}, not one of {', '.join(_FLOATS)}")
                array = stored.get_tensor(name).astype(np.float32, copy=False)
                require(array.size > 0, f"the weight {name!r} is empty")
                require(bool(np.isfinite(array).all()), f"the weight {name!r} holds NaN or infinity")
                tensors[_WRAPPERS.sub("", name)] = array
    except safetensors.SafetensorError as error:
        raise ModelError(f"{path.name} is cut off or is not a safetensors file ({error})") from None
    return tensors
