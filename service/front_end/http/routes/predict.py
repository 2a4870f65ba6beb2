"""The routes that take images, for the result of the model's task, a trace or a preview."""

import asyncio
import reprlib
from collections.abc import Callable
from dataclasses import fields
from functools import cache, partial
from typing import Any, Literal

import orjson
from fastapi import APIRouter, Request, Response
from pydantic import TypeAdapter, ValidationError
from starlette.datastructures import QueryParams

from convserve.models.tasks.task import Result
from convserve.models.trace import Trace
from convserve.service.front_end import queries
from convserve.service.front_end.http.errors import Refusal, describe_invalid
from convserve.service.front_end.http.requests import Exchange, registry_of
from convserve.service.front_end.http.schemas import (
    A_JPEG,
    FINGERPRINT,
    IMAGES_BODY,
    PREDICT_PARAMETERS,
    ChromeTrace,
    PredictReply,
)
from convserve.service.front_end.queries import Query
from convserve.service.shared.state import ModelInfo

router = APIRouter(prefix="/v1/models/{name}", tags=["Images"])
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)
_dumps = partial(orjson.dumps, option=orjson.OPT_SERIALIZE_NUMPY)
_LARGE_REPLY_BYTES = 2**21


@router.post("/predict", response_model=PredictReply, openapi_extra=IMAGES_BODY | PREDICT_PARAMETERS)
async def predict(request: Request) -> Response:
    """The model's answer for each image: classes, values, boxes, a mask or an embedding, depending on its task."""
    name = request.path_params["name"]
    model = registry_of(request).get(name)
    query, warning = model.cached(_read_query_string, request.scope["query_string"])
    with Exchange(request, model) as exchange:
        results = await exchange.predict(query)
    written = (orjson.Fragment(_dumps(_to_json(result, warning))) for result in results)
    # orjson holds the GIL, so a large reply is written one result at a time, and the event loop runs in between.
    is_large = exchange.request.reply_bytes > _LARGE_REPLY_BYTES
    fragments = await asyncio.to_thread(list, written) if is_large else list(written)
    reply = {
        "model": name,
        "results": fragments,
        "batch_size": max([run.batch_size for run in exchange.request.runs]),
        "timing_ms": {stage: round(seconds * 1000, 3) for stage, seconds in exchange.request.seconds.items()},
    }
    return _json(model.info, reply)


@router.post("/trace", response_model=Trace | ChromeTrace, openapi_extra=IMAGES_BODY)
async def trace(request: Request, name: str, format: Literal["json", "chrome"] = "json") -> Response:
    """One image's run, step by step. `format=chrome` opens in Perfetto."""
    model = registry_of(request).get(name)
    with Exchange(request, model) as exchange:
        (steps,) = await exchange.predict(queries.trace(model.info), only_one_for="a trace")
    return _json(model.info, steps.chrome() if format == "chrome" else steps)


@router.post("/preview", response_class=Response, responses=A_JPEG, openapi_extra=IMAGES_BODY)
async def preview(request: Request, name: str) -> Response:
    """One image as a small, upright JPEG, on which its boxes, mask or heat map can be drawn."""
    model = registry_of(request).get(name)
    with Exchange(request, model) as exchange:
        (jpeg,) = await exchange.predict(queries.preview(model.info), only_one_for="a preview")
    return Response(jpeg, 200, {FINGERPRINT: model.info.fingerprint}, "image/jpeg")


def _read_query_string(model: ModelInfo, text: bytes) -> tuple[Query, str | None]:
    """What the query string asks for, and a warning if it has parameters that the task doesn't know."""
    task = model.task
    asked, known = dict(QueryParams(text)), [field.name for field in fields(task.options_type)]
    layers, warning = asked.pop("layers").split(",") if "layers" in asked else [], None
    if unknown := [name for name in asked if name not in known]:
        names = reprlib.repr(unknown)[1:-1]  # shortened, as every result repeats them
        warning = f"ignored {names} in the query: {task.name} takes {', '.join(known)}"
    try:
        options = task.check_options(_adapter(task.options_type).validate_python(asked))
    except ValidationError as error:
        raise Refusal(400, describe_invalid(error.errors())) from None
    if layers:
        return queries.prediction_with_layers(model, options, layers), warning
    return queries.prediction(model, options), warning


def _to_json(result: Result, warning: str | None) -> dict[str, Any]:
    parts = result.to_json()
    if warning:
        parts["warnings"] = [*parts.get("warnings", ()), warning]
    return parts


def _json(model: ModelInfo, content: object) -> Response:
    return Response(_dumps(content), 200, {FINGERPRINT: model.fingerprint}, "application/json")
