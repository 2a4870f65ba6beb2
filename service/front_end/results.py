"""A prediction as a client sees it, under /v1 and /v2 alike: its options as text, and its results as JSON."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import cache, partial
from typing import Any, NamedTuple

import orjson
from pydantic import TypeAdapter, ValidationError

from convserve.engine.errors import InputError
from convserve.models.tasks.task import Result
from convserve.service.front_end import queries
from convserve.service.front_end.queries import Query
from convserve.service.shared.state import ModelInfo

dumps = partial(orjson.dumps, option=orjson.OPT_SERIALIZE_NUMPY)
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


class ParsedOptions(NamedTuple):
    query: Query
    warning: str | None
    """Names the options that the task doesn't know, if there are any."""


def parse_options(model: ModelInfo, options: Mapping[str, str], where: str) -> ParsedOptions:
    """What the options ask for. `where` names the part of the request that they came in."""
    task = model.task
    asked, known = dict(options), [field.name for field in fields(task.options_type)]
    layers, warning = asked.pop("layers").split(",") if "layers" in asked else [], None
    if unknown := [name for name in asked if name not in known]:
        names = reprlib.repr(unknown)[1:-1]  # shortened, as every result repeats them
        warning = f"ignored {names} in {where}: {task.name} takes {', '.join(known) or 'no options'}"
    try:
        checked = task.check_options(_adapter(task.options_type).validate_python(asked))
    except ValidationError as error:
        raise InputError(describe_invalid(error.errors())) from None
    if layers:
        return ParsedOptions(queries.prediction_with_layers(model, checked, layers), warning)
    return ParsedOptions(queries.prediction(model, checked), warning)


def result_json(result: Result, warning: str | None = None) -> bytes:
    parts = result.to_json()
    if warning:
        parts["warnings"] = [*parts.get("warnings", ()), warning]
    return dumps(parts)


def describe_invalid(problems: Sequence[Any]) -> str:
    """The first of pydantic's validation errors, as a sentence."""
    where = ".".join(str(step) for step in problems[0]["loc"] if step not in ("query", "path"))
    complaint = problems[0]["msg"].removeprefix("Input ").partition(" or instance of")[0]
    return f"{where or 'the request'}: {complaint[0].lower()}{complaint[1:]}"
