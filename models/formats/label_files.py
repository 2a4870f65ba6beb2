"""Parses a labels file: JSON, YAML, a Python literal, or lines of text. `labels.py` puts the names in class order."""

import ast
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from convserve.engine.errors import ModelError
from convserve.models.formats.label_lines import read_lines

_WRAPPERS = (
    "id2label",
    "labels",
    "names",
    "classes",
    "class_names",
    "categories",
    "label2id",
    "class_to_idx",
)
"""The keys under which a file may keep its labels."""

_GAP = r"(?: \s | \#.* )*+"
"""Spaces and comments."""
_OPENS_LITERAL = re.compile(
    rf"""{_GAP} (?: \w+ \s* = \s* )?                   # perhaps `classes =`, and then
        (?: (?: [\[({{] {_GAP} )+ ["'“‘]               # brackets before a quote,
          | \{{ {_GAP} \d+ \s* :                       # a dict from indices,
          | \[ {_GAP} [\[(] \d+ , \s* ["']             # a list of indices with names,
          | \[ \s* \d+ \s* , [\d\s,]*+ \] \s* \Z       # or a list of numbers
        )""",
    re.VERBOSE,
)
"""Matches the start of a JSON or Python literal, but not a first label such as `[UNK]` or the age range `(0, 2)`."""


def read_text(path: Path, newline: str | None = None) -> str:
    """A labels file's text. `newline` is as for `open`."""
    try:
        with path.open(encoding="utf-8-sig", newline=newline) as file:
            return file.read()
    except OSError as error:
        raise ModelError(f"the labels file {path.name} cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise ModelError(f"the labels file {path.name} is not UTF-8: save it in that encoding") from None


def read_names(path: Path, classes: int | None = None) -> Any:
    """The file's list or mapping of names. `classes` is how many the model has, where that is known."""
    text = read_text(path).replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
    if path.suffix.lower() in (".yaml", ".yml"):
        names = _parse_yaml(text, path.name)
    elif path.suffix.lower() == ".json" or _OPENS_LITERAL.match(text):
        names = _parse_json_or_python(text, path.name)
    else:
        return read_lines(text, path.name, classes)
    if isinstance(names, dict):
        names = next((names[key] for key in _WRAPPERS if isinstance(names.get(key), list | dict)), names)
    return names


def _parse_yaml(text: str, file: str) -> Any:
    """Reads every scalar as text. YAML's own typing would turn `010` into 8 and `no` into False."""

    def value_of(node: Any) -> Any:
        if isinstance(node, yaml.MappingNode):
            entries = [(key.value, value_of(value), key.start_mark.line + 1) for key, value in node.value]
            return _mapping(entries, file)
        return list(map(value_of, node.value)) if isinstance(node, yaml.SequenceNode) else node.value

    try:
        # Aliases are refused first, because a few of them can expand to a document of any size.
        if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)):
            raise ModelError(f"{file} uses a YAML alias: write the names out")
        root = yaml.compose(text, yaml.BaseLoader)
        return value_of(root) if root else []
    except (yaml.YAMLError, RecursionError) as error:
        raise ModelError(f"{file} is cut off or is not YAML ({error})") from None


def _parse_json_or_python(text: str, file: str) -> Any:
    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise ValueError(f"{repeated[0]!r:.80} comes twice")  # Python's parser then finds its line
        return dict(pairs)

    try:
        return json.loads(text, object_pairs_hook=mapping)
    except (ValueError, RecursionError) as error:
        reason = str(error)
    try:
        return _parse_python(text, file)
    except SyntaxError as error:
        if not file.lower().endswith(".json"):
            reason = f"line {error.lineno}: {error.msg}"
    except (ValueError, RecursionError, MemoryError):
        pass
    raise ModelError(f"{file} is cut off or is not JSON or a Python literal ({reason})")


def _parse_python(text: str, file: str) -> Any:
    """Parses a Python literal, alone or assigned to a name, into JSON's types. No code is run."""

    def value_of(node: ast.AST | None) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.List(items) | ast.Tuple(items):
                return list(map(value_of, items))
            case ast.Dict(keys, values):
                pairs = zip(keys, values, strict=True)
                return _mapping([(value_of(key), value_of(x), x.lineno) for key, x in pairs], file)
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number) | float(number))):
                return -number
        raise ModelError(
            f"line {getattr(node, 'lineno', 1)} of {file} has something other than a list, a dict, "
            "a number or a name in quotes"
        )

    match ast.parse(text.lstrip(" \t")).body:
        case [ast.Expr(value) | ast.Assign(_, value)]:
            return value_of(value)
        case [_, second, *_]:
            raise ModelError(f"line {second.lineno} of {file} comes after the end of its list or dict")
    raise ValueError("it holds no literal")


def _mapping(entries: list[tuple[Any, Any, int]], file: str) -> dict[str, Any]:
    """Builds a dict from (key, value, line number). It refuses a repeated key, which parsers silently overwrite."""
    mapping: dict[str, Any] = {}
    for key, value, line in entries:
        if str(key) in mapping:
            raise ModelError(f"line {line} of {file} repeats {key!r:.80}: give each class once")
        mapping[str(key)] = value
    return mapping
