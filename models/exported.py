"""Finds the ONNX or Paddle model that a path names."""

from pathlib import Path

from convserve.engine.ops import require
from convserve.models.checkpoint import Checkpoint, InputSize
from convserve.models.onnx.reader import read_onnx
from convserve.models.paddle.reader import read_paddle
from convserve.models.sidecar import SUFFIX


def exported_models(path: Path) -> list[Path]:
    """The file itself, the program of a .pdiparams file, or those in a folder that is no hub checkpoint."""
    if not path.is_dir():
        require(not path.name.endswith(SUFFIX), "it holds a model's settings: name the model beside it")
        if path.suffix.lower() == ".pdiparams":
            programs = [
                file for suffix in (".json", ".pdmodel") if (file := path.with_suffix(suffix)).is_file()
            ]
            require(bool(programs), f"neither {path.stem}.json nor {path.stem}.pdmodel is beside it")
            return programs[:1]
        named = path.suffix.lower() in (".onnx", ".pdmodel", ".json") and path.name != "config.json"
        return [path] if named else []
    files = sorted(file for file in path.iterdir() if not file.name.startswith("."))
    if path / "config.json" in files and any(file.suffix == ".safetensors" for file in files):
        return []
    # Where a Paddle model was saved in both formats, the newer stands for it.
    newer = [file for file in files if file.suffix == ".json" and file.with_suffix(".pdiparams") in files]
    older = [file for file in files if file.suffix == ".pdmodel" and file.with_suffix(".json") not in newer]
    return newer + older + [file for file in files if file.suffix.lower() == ".onnx"]


def read_exported(files: list[Path], input_size: InputSize | None) -> Checkpoint:
    require(len(files) == 1, f"it holds several models: name one of {', '.join(file.name for file in files)}")
    reader = read_onnx if files[0].suffix.lower() == ".onnx" else read_paddle
    return reader(files[0], input_size)
