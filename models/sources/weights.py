"""Reads named tensors from safetensors files, and checks that the network uses every one of them."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import TypeVar

import numpy as np

from convserve.engine.errors import ModelError, require
from convserve.engine.ops import Array
from convserve.models.sources.changes import unchanged
from convserve.models.sources.config import Config
from convserve.models.sources.model_files import ModelFiles, NotBuiltIn
from convserve.models.sources.safetensors_file import DTYPES, read_safetensors

log = logging.getLogger(__name__)

T = TypeVar("T")

PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".tar")
PICKLE_REFUSAL = "is a pickle, which only `convserve convert` reads, as reading one can run code"
ARCH_EXAMPLES = "--arch timm/NAME or --arch torchvision/NAME"
_PICKLE_SIGNATURES = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")  # torch.save's zip, and its older stream
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.|timm_model\.)+")
"""What DistributedDataParallel, torch.compile and transformers' wrapper for timm put before every name."""
_FLOATS = ("F32", "F16", "BF16", "F64")
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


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


def read_weights(model_files: ModelFiles, first: str, heads: Sequence[str]) -> Weights:
    """The tensors, without wrappers' prefixes. `first` names the first layer's weight, and `heads` the classifiers."""
    files = weight_files(model_files)
    with unchanged(*files):
        tensors = dict(chain.from_iterable(map(_float_tensors, files)))
    # A wrapper from training, such as Lightning's `self.model`, prefixes every name.
    prefix = min((name.removesuffix(first) for name in tensors if name.endswith(first)), key=len, default="")
    if all(name.startswith(prefix) for name in tensors):
        tensors = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
    for head in heads:
        tensors = with_plain_head(tensors, head)
    return Weights(tensors)


def with_plain_head(tensors: dict[str, T], head: str, known: Collection[str] = ()) -> dict[str, T]:
    """Renames the one layer that has taken a classifier's place, as in `fc = Sequential(Dropout(), Linear(...))`.

    The `known` names are the network's own.
    """
    places = {head, re.sub(r"(\.\d+)+$", "", head), head.partition(".")[0]}
    layers = {name.rpartition(".")[0] for name in tensors if name not in known}
    found = [layer for layer in layers if re.sub(r"(\.\d+)+$", "", layer) in places]
    if f"{head}.weight" in tensors or len(found) != 1:
        return tensors
    log.info(
        "assumed that %s is the classifier, and that any layers beside it without weights are dropout",
        found[0],
    )
    names = {f"{found[0]}.{part}": f"{head}.{part}" for part in ("weight", "bias")}
    return {names.get(name, name): tensor for name, tensor in tensors.items()}


def weight_files(model_files: ModelFiles) -> list[Path]:
    if path := model_files.find(model_files.weights):
        return [path]
    if index := model_files.find(f"{model_files.weights}.index.json"):
        shards = Config.read(index).section("weight_map")
        return [model_files.fetch(name) for name in sorted({shards.text(key) for key in shards.values})]
    pickles = [name for name in model_files.names() if name.endswith(PICKLE_SUFFIXES)]
    if pickles:
        raise NotBuiltIn(f"there is no {model_files.weights}, and {min(pickles)} {PICKLE_REFUSAL}")
    raise ModelError(f"there is no {model_files.weights}")


def _float_tensors(path: Path) -> Iterator[tuple[str, Array]]:
    with path.open("rb") as file:
        start = file.read(32)
    require(
        not start.startswith(_PICKLE_SIGNATURES),
        f"{path.name} {PICKLE_REFUSAL}; its name should be pytorch_model.bin",
    )
    require(
        not start.startswith(b"version https://git-lfs"),
        f"{path.name} is a Git LFS pointer: fetch the weights with `git lfs pull`",
    )
    stored = read_safetensors(path).tensors
    for name in list(stored):
        tensor = stored.pop(name)  # so that only one is held in two precisions
        if name.endswith(".num_batches_tracked"):  # a counter that only training reads
            continue
        dtype = _DTYPE_NAMES[tensor.dtype]
        require(dtype in _FLOATS, f"the weight {name!r} is {dtype}, not one of {', '.join(_FLOATS)}")
        array = tensor.astype(np.float32, copy=False)
        require(array.size > 0, f"the weight {name!r} is empty")
        require(bool(np.isfinite(array).all()), f"the weight {name!r} holds NaN or infinity")
        yield _WRAPPERS.sub("", name), array
