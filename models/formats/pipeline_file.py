"""Reads a pipeline's YAML file. Each value keeps its line, so that any mistake can be traced to it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml

from convserve.engine.errors import InputError, ModelError, require
from convserve.models.detector import MIN_TILE
from convserve.models.sources.hub_ids import hub_id

SUFFIXES = ".yaml", ".yml"
_KEYS = "detector", "then", "labels", "tile"
_EXAMPLE = "a pipeline has the lines `detector: MODEL` and `then: MODEL`"


@dataclass(frozen=True)
class Entry:
    """One value, as the text that was written: YAML's own typing would turn the label `no` into False."""

    text: str
    line: int

    @contextmanager
    def line_in_errors(self) -> Iterator[None]:
        """Makes an error in the block name this value's line."""
        try:
            yield
        except (ModelError, InputError) as error:
            raise ModelError(f"line {self.line}: {error}") from None


@dataclass(frozen=True)
class PipelineFile:
    detector: Entry
    then: Entry
    """The text of these two is a MODEL argument, whose path no longer depends on the file's folder."""
    labels: tuple[Entry, ...] | None
    tile: int | None


def is_pipeline(source: str | os.PathLike[str]) -> bool:
    path = Path(source)
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


def read_pipeline_file(path: Path) -> PipelineFile:
    """Raises ModelError or OSError."""
    values = _values(_parse(path))
    for key in "detector", "then":
        require(key in values, f"it has no `{key}`: {_EXAMPLE}")
    detector, then = (_model(_entry(values[key], key), path.parent) for key in ("detector", "then"))
    labels = _labels(values["labels"]) if "labels" in values else None
    return PipelineFile(detector, then, labels, _tile(values["tile"]) if "tile" in values else None)


def _parse(path: Path) -> yaml.Node | None:
    try:
        node: yaml.Node | None = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark or error.problem_mark
        raise ModelError(f"line {mark.line + 1 if mark else 1}: it is not YAML ({error.problem})") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ModelError(f"it is not YAML in UTF-8 ({error})") from None
    return node


def _values(document: yaml.Node | None) -> dict[str, yaml.Node]:
    if not isinstance(document, yaml.MappingNode):
        raise ModelError(f"line {_line(document) if document else 1}: {_EXAMPLE}")
    values: dict[str, yaml.Node] = {}
    for key, value in document.value:
        with (name := _entry(key, "a key")).line_in_errors():
            require(name.text in _KEYS, f"a pipeline has no {name.text!r}: there are {', '.join(_KEYS)}")
            require(name.text not in values, f"{name.text} is given twice")
        values[name.text] = value
    return values


def _entry(node: yaml.Node, what: str) -> Entry:
    require(
        isinstance(node, yaml.ScalarNode) and bool(node.value) and "\0" not in node.value,
        f"line {_line(node)}: {what} must be a single value, such as a name",
    )
    return Entry(node.value, _line(node))


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


def _model(entry: Entry, folder: Path) -> Entry:
    """A path starts from the file's folder. Only if nothing is there can it be a hub id."""
    path = folder.absolute() / os.path.expanduser(entry.text)  # noqa: PTH111 (never raises)
    return entry if hub_id(entry.text) and not os.path.lexists(path) else Entry(str(path), entry.line)


def _labels(node: yaml.Node) -> tuple[Entry, ...]:
    listed = node.value if isinstance(node, yaml.SequenceNode) else [node]
    require(bool(listed), f"line {_line(node)}: labels is empty, so no box would go on")
    return tuple(_entry(each, "a label") for each in listed)


def _tile(node: yaml.Node) -> int:
    entry = _entry(node, "tile")
    with entry.line_in_errors():
        side = int(entry.text) if entry.text.isdecimal() and len(entry.text) < 10 else -1
        require(
            side == 0 or side >= MIN_TILE,
            f"tile is {entry.text!r}, not a tile's side in pixels, of at least {MIN_TILE}, or 0 for none",
        )
    return side
