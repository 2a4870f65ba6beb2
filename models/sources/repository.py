"""The files of one checkpoint, wherever they lie."""

from abc import ABC, abstractmethod
from pathlib import Path

from convserve.engine.errors import ModelError


class NotBuiltIn(ModelError):
    """No reader of ours takes this checkpoint, but `convserve convert` may."""


class Repository(ABC):
    weights = "model.safetensors"
    source: str
    """The hub id or the path, as a command takes it."""

    @abstractmethod
    def find(self, name: str) -> Path | None:
        """The file on this machine, downloaded if need be; None if the checkpoint has no such file."""

    @abstractmethod
    def names(self) -> list[str]:
        """Every file's name."""

    def as_cached(self) -> "Repository":
        """Only those of the files that are already on this machine."""
        return self

    def fetch(self, name: str) -> Path:
        """A file that must exist, at the top of the checkpoint."""
        if Path(name).name == name and (path := self.find(name)):
            return path
        raise ModelError(f"there is no file {name!r}")


class Folder(Repository):
    def __init__(self, path: Path, weights: str = Repository.weights) -> None:
        self.path = path
        self.weights = weights
        self.source = str(path if weights == Repository.weights else path / weights)

    def find(self, name: str) -> Path | None:
        return self.path / name if (self.path / name).is_file() else None

    def names(self) -> list[str]:
        return [path.name for path in self.path.iterdir()]
