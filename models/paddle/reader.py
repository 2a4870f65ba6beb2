"""A Paddle inference model as a checkpoint."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from convserve.engine.errors import ModelError
from convserve.models.checkpoint import Checkpoint, InputSize
from convserve.models.importer.program import Call
from convserve.models.importer.translate import MALFORMED, Dialect, translate
from convserve.models.paddle import json_program, legacy_program
from convserve.models.paddle.folding import FOLDERS
from convserve.models.paddle.operators import CONVERTERS
from convserve.models.sidecar import Sidecar


def read_paddle(path: Path, input_size: InputSize | None = None) -> Checkpoint:
    """`path` is the program, a .json or a .pdmodel file. Its weights lie beside it, in a .pdiparams file."""
    if path.suffix.lower() == ".json":
        parse = json_program.parse
        names = {name: name for name in (*CONVERTERS, *FOLDERS)}
    else:
        parse = legacy_program.parse
        names = {old: row.successor for old, row in legacy_program.OPERATORS.items()}
    try:
        program = parse(path, path.with_suffix(".pdiparams"))
    except (DecodeError, *MALFORMED) as error:
        raise ModelError(f"{path.name} is cut off or is not a Paddle program ({error!r:.120})") from None
    sidecar = Sidecar(path, "paddle", input_size)
    shapes = program.input_shapes(input_size, sidecar.input_size)
    graph = translate(program, _dialect(names), shapes, trained=program.constants.values())
    return sidecar.checkpoint(graph)


def _dialect(names: Mapping[str, str]) -> Dialect:
    """`names` leads from the file's name for an op to Paddle 3's."""

    def folder(call: Call) -> Callable[..., Any] | None:
        function = FOLDERS.get(names.get(call.type, ""))
        return partial(function, **call.attributes) if function else None

    converters = {old: CONVERTERS[new] for old, new in names.items() if new in CONVERTERS}
    return Dialect(converters, folder, shape_operators=("shape", "shape64"))
