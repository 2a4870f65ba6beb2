"""Finds out what a MODEL argument names, and hands it to the right reader."""

import os
import re
from pathlib import Path

from convserve.engine.errors import ModelError
from convserve.models.checkpoint import Checkpoint, InputSize
from convserve.models.config import Config
from convserve.models.exported import exported_models, read_exported
from convserve.models.repository import Folder, Repository
from convserve.models.timm_reader import read_timm
from convserve.models.transformers_reader import read_transformers
from convserve.models.weights import PICKLE_REFUSAL, PICKLE_SUFFIXES

__all__ = ["InputSize", "default_name", "read_checkpoint"]

_SUFFIXES = (".safetensors", ".onnx", ".pdmodel", ".pdiparams", ".json", *PICKLE_SUFFIXES)
_NO_SUCH_PATH = "there is no such file or folder (a hub id looks like timm/resnet50.a1_in1k)"
_HUB_ID = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\S+))?", re.ASCII)


def read_checkpoint(source: str | os.PathLike[str], input_size: InputSize | None = None) -> Checkpoint:
    """Reads a hub id (`ID` or `ID@REVISION`), a folder or a file. Raises ModelError, in one line."""
    try:
        if input_size is not None and (len(input_size) != 3 or min(input_size) < 1):
            raise ModelError(f"the input size is {input_size}, not positive channels, height and width")
        if source == "":
            raise ModelError(_NO_SUCH_PATH)
        if hub_id := _hub_id(source):
            from convserve.models.hub import Hub  # slow to import, and local files do not need it

            return _read_repository(Hub(hub_id["id"], hub_id["revision"]), input_size)
        return _read_path(Path(os.path.expanduser(source)), input_size)  # noqa: PTH111 (never raises)
    except (ModelError, OSError) as error:
        raise ModelError(f"cannot load {source}: {' '.join(str(error).split())}") from None


def default_name(source: str | os.PathLike[str]) -> str:
    """The last part of the id or path, without a revision or a model file's suffix."""
    if hub_id := _hub_id(source):
        return hub_id["id"].partition("/")[2]
    path = Path(os.path.abspath(source))  # noqa: PTH100 (resolve() would take the name of a link's target)
    return path.stem if path.suffix.lower() in _SUFFIXES else path.name


def _hub_id(source: str | os.PathLike[str]) -> re.Match[str] | None:
    """`owner/name` is a hub id, unless it exists here or is named like a model file."""
    if not isinstance(source, str) or os.path.lexists(source) or source.lower().endswith(_SUFFIXES):
        return None
    return _HUB_ID.fullmatch(source)


def _read_path(path: Path, input_size: InputSize | None) -> Checkpoint:
    if not path.exists():
        raise ModelError(_NO_SUCH_PATH)
    if exported := exported_models(path):
        return read_exported(exported, input_size)
    if path.is_dir():
        return _read_repository(Folder(path), input_size)
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        return _read_repository(Folder(path.parent, weights=path.name), input_size)
    if path.name == "config.json":
        return _read_repository(Folder(path.parent), input_size)
    if suffix in PICKLE_SUFFIXES:
        raise ModelError(f"it {PICKLE_REFUSAL}")
    raise ModelError("it is not a .safetensors, .onnx, .pdmodel or Paddle .json file")


def _read_repository(repository: Repository, input_size: InputSize | None) -> Checkpoint:
    path = repository.find("config.json")
    if path is None:
        raise ModelError("there is no config.json, in which timm and transformers name the architecture")
    config = Config.read(path)
    if "architecture" in config:
        return read_timm(repository, config, input_size)
    if "model_type" in config:
        return read_transformers(repository, config, input_size)
    raise ModelError("config.json has neither timm's `architecture` nor transformers' `model_type`")
