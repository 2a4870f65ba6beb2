"""The files of one timm or transformers model, whether in a folder or on the hub."""

from abc import ABC, abstractmethod
from pathlib import Path

from convserve.engine.errors import ModelError


class NotBuiltIn(ModelError):
    """This checkpoint's architecture or format isn't built in, but `convserve convert` may handle it."""


class ModelFiles(ABC):
    weights = "model.safetensors"
    source: str
    """The hub id or the path, as a command takes it."""

    @abstractmethod
    def find(self, name: str) -> Path | None:
        """The file on this machine, downloaded if need be; None if the checkpoint has no such file."""

    @abstractmethod
    def names(self) -> list[str]:
        """Every file's name."""

    def as_cached(self) -> "ModelFiles":
        """Only those of the files that are already on this machine."""
        return self

    def fetch(self, name: str) -> Path:
        """Like `find`, but raises ModelError if the file is missing or is not at the top level."""
        if Path(name).name == name and (path := self.find(name)):
            return path
        raise ModelError(f"there is no file {name!r}")


class Folder(ModelFiles):
    def __init__(self, path: Path, weights: str = ModelFiles.weights) -> None:
        self.path = path
        self.weights = weights
        self.source = str(path if weights == ModelFiles.weights else path / weights)

    def find(self, name: str) -> Path | None:
        return self.path / name if (self.path / name).is_file() else None

    def names(self) -> list[str]:
        return [path.name for path in self.path.iterdir()]
