"""Which name stands for which checkpoint. A client picks from these names, and never gives a path."""

from pathlib import Path

from convserve.models.formats.readers import default_name
from convserve.service.settings import Settings, SettingsError

_UNREACHABLE = ("", ".", "..", "stats")  # by URL: /v2/models/stats is the protocol's own route


class Catalog:
    def __init__(self, settings: Settings) -> None:
        self._folder = settings.model_dir
        self.at_start: dict[str, str] = {}
        for argument in settings.models:
            name, equals, source = argument.partition("=")
            if not equals or "/" in name or Path(argument).exists():  # runs/lr=0.1 is a path
                name, source = default_name(argument), argument
            if name in _UNREACHABLE or not name.isprintable():
                raise SettingsError(
                    f"{name!r} cannot be a model's name: give it another, as in NAME={source}"
                )
            if name in self.at_start:
                raise SettingsError(f"two models are named {name}: give one another, as in NAME={source}")
            self.at_start[name] = source

    def sources(self) -> dict[str, str]:
        """Each source by name: those given at start-up, and the model folder's, less links that lead out."""
        found = {}
        if self._folder and self._folder.is_dir():
            for path in sorted(self._folder.iterdir()):
                name = default_name(str(path))
                is_model = path.is_dir() or path.suffix.lower() == ".onnx"
                inside = path.resolve().is_relative_to(self._folder.resolve())
                if is_model and inside and not path.name.startswith(".") and name not in _UNREACHABLE:
                    found[name] = str(path)
        return found | self.at_start
