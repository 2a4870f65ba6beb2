"""The Open Inference Protocol: metadata, configuration, statistics and tensors."""

from functools import partial

from fastapi import APIRouter, Depends, Request, Response

from convserve.service.front_end.http.requests import Exchange, registry_of
from convserve.service.front_end.http.routes.health import verdict
from convserve.service.front_end.http.schemas import json_body
from convserve.service.front_end.http.v2 import schemas, wire
from convserve.service.front_end.oip import documents, inference
from convserve.service.front_end.oip.documents import Document

router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])
_model = APIRouter()


@router.get("", response_model=schemas.ServerMetadata)
async def server_metadata() -> Document:
    return documents.server_metadata()


@router.get("/models/stats", response_model=schemas.StatsReply)
async def all_statistics(request: Request) -> Document:
    return documents.statistics(registry_of(request))


@_model.post(
    "/infer",
    response_model=schemas.InferReply,
    responses={200: {"content": {"application/octet-stream": {}}}},
    openapi_extra=json_body(schemas.InferRequest),
)
async def infer(request: Request, name: str) -> Response:
    """Tensors or photos in, tensors out. Binary ones follow the JSON; `Inference-Header-Content-Length` says where."""
    model, headers = registry_of(request).get(name), request.headers
    read = partial(wire.read_request, model.info, headers.get(wire.JSON_LENGTH))
    write = partial(wire.write_reply, model.info, headers.get("accept-encoding", ""))
    with Exchange(request, model) as exchange:
        return await inference.infer(model, exchange.request, exchange.read_body, read, write)


@_model.get("", response_model=schemas.ModelMetadata)
async def model_metadata(request: Request, name: str) -> Document:
    return documents.model_metadata(registry_of(request).get(name).info)


@_model.get("/ready", response_model=schemas.ModelReady)
async def model_ready(request: Request, name: str) -> Response:
    """503 for a model that is loading or has been unloaded, and 404 for a name that is unknown."""
    return verdict("ready", documents.why_not_ready(registry_of(request), name), name=name)


@_model.get("/config", response_model=schemas.ModelConfig)
async def model_config(request: Request, name: str) -> Document:
    """The part of Triton's model configuration that its clients read."""
    return documents.model_config(registry_of(request).get(name).info)


@_model.get("/stats", response_model=schemas.StatsReply)
async def model_statistics(request: Request, name: str) -> Document:
    """Totals since the model was last loaded, over all routes."""
    return documents.statistics(registry_of(request), name)


async def _check_version(version: str) -> None:
    documents.check_version(version)


router.include_router(_model, prefix="/models/{name}")
router.include_router(
    _model, prefix="/models/{name}/versions/{version}", dependencies=[Depends(_check_version)]
)
