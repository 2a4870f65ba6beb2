"""Images in: classes, embeddings and heat maps out, or a trace."""

from functools import lru_cache
from typing import Any, Literal

import orjson
from fastapi import APIRouter, Request, Response
from pydantic import ValidationError
from starlette.datastructures import QueryParams

from convserve.models.model import Result
from convserve.models.trace import Trace
from convserve.service.errors import Refusal, describe_invalid
from convserve.service.image_jobs import Classification, Tracing
from convserve.service.registry import registry_of
from convserve.service.schemas import IMAGES_BODY, ChromeTrace, PredictQuery, PredictReply, parameters

router = APIRouter(prefix="/v1/models/{name}", tags=["Images"])


@router.post("/predict", response_model=PredictReply, openapi_extra=IMAGES_BODY | parameters(PredictQuery))
async def predict(request: Request) -> Response:
    """The most probable classes of each image."""
    registry, name = registry_of(request), request.path_params["name"]
    query = _read_query(request.scope["query_string"])
    with registry.get(name) as served:
        top_k = query.top_k or min(5, served.model.classes)
        job = Classification(
            served.model, registry.settings, registry.pixels, top_k, query.embedding, query.heatmap
        )
        await served.complete(job, request)
    return _json(
        {
            "model": name,
            "results": [_asked_for(job, result) for result in job.ordered_results()],
            "timing_ms": {
                "decode": round(job.decode_seconds * 1000, 3),
                "queue": round(job.queue_seconds * 1000, 3),
                "inference": round(job.inference_seconds * 1000, 3),
            },
        }
    )


@router.post("/trace", response_model=Trace | ChromeTrace, openapi_extra=IMAGES_BODY)
async def trace(request: Request, name: str, format: Literal["json", "chrome"] = "json") -> Response:
    """One image's run, step by step. `format=chrome` opens in Perfetto."""
    registry = registry_of(request)
    with registry.get(name) as served:
        job = Tracing(served.model, registry.settings, registry.pixels)
        await served.complete(job, request)
    return _json(job.results[0].chrome() if format == "chrome" else job.results[0])


@lru_cache(64)
def _read_query(text: bytes) -> PredictQuery:
    try:
        return PredictQuery.model_validate(dict(QueryParams(text)))
    except ValidationError as error:
        raise Refusal(400, describe_invalid(error.errors())) from None


def _asked_for(job: Classification, result: Result) -> dict[str, Any]:
    entry: dict[str, Any] = {"predictions": result.predictions[: job.top_k]}
    if job.embedding:
        entry["embedding"] = result.embedding
    if job.heatmap:
        entry["heatmap"] = result.heatmap
    return entry


def _json(content: object) -> Response:
    return Response(orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY), media_type="application/json")
