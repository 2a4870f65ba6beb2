"""Images in, and out the answer of the model's task, a trace or a preview."""

import asyncio
import reprlib
from collections.abc import Callable
from dataclasses import fields
from functools import cache, lru_cache, partial
from typing import Any, Literal

import orjson
from fastapi import APIRouter, Request, Response
from pydantic import TypeAdapter, ValidationError
from starlette.datastructures import QueryParams

from convserve.models.tasks.task import Result, Task
from convserve.models.trace import Trace
from convserve.service.front_end.http.errors import Refusal, describe_invalid
from convserve.service.front_end.http.jobs import complete, registry_of
from convserve.service.front_end.http.schemas import (
    A_JPEG,
    FINGERPRINT,
    IMAGES_BODY,
    PREDICT_PARAMETERS,
    ChromeTrace,
    PredictReply,
)
from convserve.service.front_end.http.uploads import read_uploads
from convserve.service.scheduling.inspection import LayersJob
from convserve.service.scheduling.photos import PhotoJob, PreviewJob, TraceJob
from convserve.service.shared.model_info import ModelInfo

router = APIRouter(prefix="/v1/models/{name}", tags=["Images"])
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)
_dumps = partial(orjson.dumps, option=orjson.OPT_SERIALIZE_NUMPY)
_LARGE_REPLY_BYTES = 2**21


@router.post("/predict", response_model=PredictReply, openapi_extra=IMAGES_BODY | PREDICT_PARAMETERS)
async def predict(request: Request) -> Response:
    """The model's answer for each image: classes, values, boxes, a mask or an embedding, as its task is."""
    name = request.path_params["name"]
    with registry_of(request).get(name) as served:
        options, layers, warning = _read_query(served.model.task, request.scope["query_string"])
        job = (
            LayersJob(served, read_uploads, options, layers)
            if layers
            else PhotoJob(served, read_uploads, options)
        )
        results = await complete(served, job, request)
    written = (orjson.Fragment(_dumps(_parts(result, warning))) for result in results)
    # orjson holds the GIL, so a large reply is written one result at a time, and the event loop runs in between.
    parts = await asyncio.to_thread(list, written) if job.reply_bytes > _LARGE_REPLY_BYTES else list(written)
    return _json(
        served.model,
        {
            "model": name,
            "results": parts,
            "batch_size": max([rows for _, _, rows in job.runs]),
            "timing_ms": {stage: round(seconds * 1000, 3) for stage, seconds in job.seconds.items()},
        },
    )


@router.post("/trace", response_model=Trace | ChromeTrace, openapi_extra=IMAGES_BODY)
async def trace(request: Request, name: str, format: Literal["json", "chrome"] = "json") -> Response:
    """One image's run, step by step. `format=chrome` opens in Perfetto."""
    with registry_of(request).get(name) as served:
        (steps,) = await complete(served, TraceJob(served, read_uploads), request)
    return _json(served.model, steps.chrome() if format == "chrome" else steps)


@router.post("/preview", response_class=Response, responses=A_JPEG, openapi_extra=IMAGES_BODY)
async def preview(request: Request, name: str) -> Response:
    """One image as a small, upright JPEG, on which its boxes, mask or heat map can be drawn."""
    with registry_of(request).get(name) as served:
        (jpeg,) = await complete(served, PreviewJob(served, read_uploads), request)
    return Response(jpeg, 200, {FINGERPRINT: served.model.fingerprint}, "image/jpeg")


@lru_cache(64)
def _read_query(task: Task[Any, Any], text: bytes) -> tuple[object, list[str], str | None]:
    """The task's options, the layers that are asked for, and a warning if the query has others."""
    query, known = dict(QueryParams(text)), [field.name for field in fields(task.options_type)]
    layers, warning = query.pop("layers").split(",") if "layers" in query else [], None
    if unknown := [name for name in query if name not in known]:
        names = reprlib.repr(unknown)[1:-1]  # shortened, as every result repeats them
        warning = f"ignored {names} in the query: {task.name} takes {', '.join(known)}"
    try:
        return task.check_options(_adapter(task.options_type).validate_python(query)), layers, warning
    except ValidationError as error:
        raise Refusal(400, describe_invalid(error.errors())) from None


def _parts(result: Result, warning: str | None) -> dict[str, Any]:
    parts = result.to_json()
    if warning:
        parts["warnings"] = [*parts.get("warnings", ()), warning]
    return parts


def _json(model: ModelInfo, content: object) -> Response:
    return Response(_dumps(content), 200, {FINGERPRINT: model.fingerprint}, "application/json")
