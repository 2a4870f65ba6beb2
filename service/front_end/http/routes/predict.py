"""The routes that take images, for the result of the model's task, an explanation, a trace or a preview."""

import asyncio
import reprlib
from collections.abc import Callable
from dataclasses import fields
from functools import cache, partial
from typing import Annotated, Any, Literal

import orjson
from fastapi import APIRouter, Request, Response
from fastapi import Query as Parameter
from pydantic import TypeAdapter, ValidationError
from starlette.datastructures import QueryParams

from convserve.models.tasks.explanation import Method, explain_options
from convserve.models.tasks.task import Result
from convserve.models.trace import Trace
from convserve.service.front_end import queries
from convserve.service.front_end.http.requests import predict_images, registry_of
from convserve.service.front_end.http.schemas import (
    A_JPEG,
    FINGERPRINT,
    IMAGES_BODY,
    PREDICT_PARAMETERS,
    ChromeTrace,
    ExplainReply,
    PredictReply,
    describe_invalid,
)
from convserve.service.front_end.queries import Query
from convserve.service.shared.errors import Refusal
from convserve.service.shared.state import ModelInfo

router = APIRouter(prefix="/v1/models/{name}", tags=["Images"])
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)
_dumps = partial(orjson.dumps, option=orjson.OPT_SERIALIZE_NUMPY)
_LARGE_REPLY_BYTES = 2**21
Target = Annotated[
    str | None, Parameter(description="A class's index or label. By default, each image's top class.")
]
Layer = Annotated[
    str | None, Parameter(description="A layer or a block. By default, the last before the head.")
]


@router.post("/predict", response_model=PredictReply, openapi_extra=IMAGES_BODY | PREDICT_PARAMETERS)
async def predict(request: Request) -> Response:
    """The model's answer for each image: classes, values, boxes, a mask or an embedding, depending on its task."""
    name = request.path_params["name"]
    model = registry_of(request).get(name)
    query, warning = model.cached(_read_query_string, request.scope["query_string"])
    results = await predict_images(request, model, query)
    record = request.scope["request"]
    reply = {
        "model": name,
        "results": await _serialized(results, record.reply_bytes, warning),
        "batch_size": max([run.batch_size for run in record.runs]),
        "timing_ms": {stage: round(seconds * 1000, 3) for stage, seconds in record.seconds.items()},
    }
    return _json(model.info, reply)


@router.post("/explain", response_model=ExplainReply, openapi_extra=IMAGES_BODY)
async def explain(
    request: Request, name: str, target: Target = None, layer: Layer = None, method: Method = "gradcam"
) -> Response:
    """Grad-CAM at a layer, or each pixel's saliency, for any class."""
    model = registry_of(request).get(name)
    query = queries.explanation(model.info, explain_options(model.info.task, target, layer, method))
    results = await predict_images(request, model, query)
    return _json(
        model.info,
        {"model": name, "results": await _serialized(results, request.scope["request"].reply_bytes)},
    )


@router.post("/trace", response_model=Trace | ChromeTrace, openapi_extra=IMAGES_BODY)
async def trace(request: Request, name: str, format: Literal["json", "chrome"] = "json") -> Response:
    """One image's run, step by step. `format=chrome` opens in Perfetto."""
    model = registry_of(request).get(name)
    (steps,) = await predict_images(request, model, queries.trace(model.info), only_one_for="a trace")
    return _json(model.info, steps.chrome() if format == "chrome" else steps)


@router.post("/preview", response_class=Response, responses=A_JPEG, openapi_extra=IMAGES_BODY)
async def preview(request: Request, name: str) -> Response:
    """One image as a small, upright JPEG, on which its boxes, mask or heat map can be drawn."""
    model = registry_of(request).get(name)
    (jpeg,) = await predict_images(request, model, queries.preview(model.info), only_one_for="a preview")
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


async def _serialized(
    results: list[Any], reply_bytes: int, warning: str | None = None
) -> list[orjson.Fragment]:
    """orjson holds the GIL, so a large reply is written on a thread, and the event loop runs between its results."""
    written = (orjson.Fragment(_dumps(_to_json(result, warning))) for result in results)
    return await asyncio.to_thread(list, written) if reply_bytes > _LARGE_REPLY_BYTES else list(written)


def _to_json(result: Result, warning: str | None) -> dict[str, Any]:
    parts = result.to_json()
    if warning:
        parts["warnings"] = [*parts.get("warnings", ()), warning]
    return parts


def _json(model: ModelInfo, content: object) -> Response:
    return Response(_dumps(content), 200, {FINGERPRINT: model.fingerprint}, "application/json")
