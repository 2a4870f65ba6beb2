"""Parses a Paddle inference model in either of its formats."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from convserve.engine.errors import ModelError
from convserve.models.formats.importer.program import OpCall, Program
from convserve.models.formats.importer.translate import MALFORMED, Dialect
from convserve.models.formats.paddle import json_program, legacy_program
from convserve.models.formats.paddle.folding import FOLDERS
from convserve.models.formats.paddle.operators import CONVERTERS
from convserve.models.sources.changes import unchanged


def parse_paddle(path: Path) -> tuple[Program, Dialect]:
    """Parses a .json or .pdmodel program, and the weights in the .pdiparams file beside it."""
    if path.suffix.lower() == ".json":
        parse = json_program.parse
        names = {name: name for name in (*CONVERTERS, *FOLDERS)}
    else:
        parse = legacy_program.parse
        names = {old: row.paddle3_name for old, row in legacy_program.OPERATORS.items()}
    weights = path.with_suffix(".pdiparams")
    try:
        with unchanged(path, weights):
            return parse(path, weights), _dialect(names)
    except (DecodeError, *MALFORMED) as error:
        raise ModelError(f"{path.name} is cut off or is not a Paddle program ({error!r:.120})") from None


def _dialect(names: Mapping[str, str]) -> Dialect:
    """The converters and constant-folding functions, by the file's own op names. `names` maps those to Paddle 3's."""

    def folder(call: OpCall) -> Callable[..., Any] | None:
        function = FOLDERS.get(names.get(call.type, ""))
        return partial(function, **call.attributes) if function else None

    converters = {old: CONVERTERS[new] for old, new in names.items() if new in CONVERTERS}
    return Dialect(converters, folder, shape_operators=("shape", "shape64"), constants_are_trained=True)
