"""Converts a hub id or folder whose architecture isn't built in, once, in a subprocess, and caches the result."""

import hashlib
import logging
import os
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

from convserve.engine.atomic import require_empty
from convserve.engine.cuda.device.cache import root, writable_folder
from convserve.engine.errors import ModelError, require
from convserve.models.checkpoint import InputSize
from convserve.models.formats import image_processor
from convserve.models.formats.output_folder import require_no_other_model
from convserve.models.formats.settings.sidecar import SUFFIX
from convserve.models.formats.transformers_classes import require_convertible
from convserve.models.sources.config import Config
from convserve.models.sources.model_files import ModelFiles, NotBuiltIn
from convserve.models.sources.pickles import pickled_by
from convserve.models.sources.weights import weight_files

log = logging.getLogger(__name__)

EXTRA = ("torch", "torchvision", "timm", "transformers", "onnxscript")
_FOR_ULTRALYTICS = ("torch", "torchvision", "ultralytics")
INSTALL = "pip install 'convserve[convert]'"
MODEL = "model.onnx"
SETTINGS = f"model{SUFFIX}"
_CACHE = "converted"
_VERSION = 2
"""Part of every key in the cache. Raise it when a conversion would write something else."""


def can_convert() -> bool:
    return all(map(find_spec, EXTRA))


def require_ready_to_convert(output: Path, force: bool, source: Path | None = None) -> None:
    """Checks the output folder and the installation, before the slow import of torch."""
    require_empty(output, force)
    require_no_other_model(output, (MODEL, SETTINGS), ("config.json", image_processor.FILE))
    if source and pickled_by(source) == "ultralytics":
        require(
            all(map(find_spec, _FOR_ULTRALYTICS)),
            f"{source} is Ultralytics', so converting it needs that library here: pip install ultralytics",
        )
    else:
        require(can_convert(), f"converting needs PyTorch and its model libraries: {INSTALL}")


def conversion_command(source: str, *flags: str) -> str:
    """Advice for an error message: the command that converts `source` into a folder that loads."""
    command = shlex.join(["convserve", "convert", source, "--output", "converted", *flags])
    return f"run `{command if can_convert() else f'{INSTALL} && {command}'}` and load that folder"


def converted(model_files: ModelFiles, size: InputSize | None, reason: NotBuiltIn, convert: bool) -> Path:
    """The folder of the cached conversion. If there is none, it makes one if `convert` is set, and else raises."""
    config = Config.read(model_files.fetch("config.json"))
    if "architecture" not in config:
        require_convertible(model_files, config, size[1:] if size else None)
    flags = ["--input-size", ",".join(map(str, size))] if size else []
    refusal = ModelError(f"{reason}: {conversion_command(model_files.source, *flags)}")
    convert = convert and can_convert()
    try:
        files = _files(model_files if convert else model_files.as_cached())  # don't download just to fail
    except ModelError as error:
        if convert and not isinstance(error, NotBuiltIn):
            raise
        raise refusal from None
    key = _key(files, size)
    if (folder := root() / _CACHE / key).is_dir():
        return folder
    if not convert:
        raise refusal
    folder = writable_folder(_CACHE) / key
    with FileLock(folder.with_suffix(".lock")):  # replicas may share the cache
        if not folder.is_dir():
            log.info("%s, so %s is being converted, once, into %s", reason, model_files.source, folder)
            weights = files[0].with_name(model_files.weights)
            _convert(weights if weights.exists() else weights.parent, folder, size)
            if _key(files, size) != key:  # it may hold the new weights under the old files' key
                shutil.rmtree(folder)
                raise ModelError("its files changed while it was being converted: load it again")
    return folder


def _key(files: list[Path], size: InputSize | None) -> str:
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(repr((_VERSION, size, stamps)).encode()).hexdigest()[:24]


def _files(model_files: ModelFiles) -> list[Path]:
    """The files that a conversion reads: config.json first, the safetensors, and any image processor."""
    files = [model_files.fetch("config.json"), *weight_files(model_files)]
    return [*files, processor] if (processor := image_processor.find_processor(model_files)) else files


def _convert(source: Path, folder: Path, size: InputSize | None) -> None:
    """Converts in a subprocess, so that this process never imports torch. The folder is written atomically.

    The subprocess gets this process's module path, and runs offline.
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_OFFLINE": "1"}
    arguments = map(str, (source.absolute(), folder, *(size or ())))
    command = [sys.executable, "-P", "-m", "convserve.models.convert", *arguments]
    reading, writing = os.pipe()  # the child exits when this pipe closes, as it does if we die
    with os.fdopen(reading, "rb") as child_stdin, os.fdopen(writing, "wb"):
        done = subprocess.run(command, stdin=child_stdin, capture_output=True, env=environment)
    last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    require(
        done.returncode >= 0,
        f"converting it was ended by signal {-done.returncode}: it may have run out of memory",
    )
    require(done.returncode == 0, f"converting it failed: {last_line}")
