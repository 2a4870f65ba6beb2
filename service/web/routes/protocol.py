"""The Open Inference Protocol: metadata, configuration, statistics and tensors."""

from functools import partial
from importlib.metadata import version as package_version

from fastapi import APIRouter, Depends, Request, Response

from convserve.service.oip import VERSION
from convserve.service.oip.inference import Inference
from convserve.service.scheduling.served import Served
from convserve.service.web.errors import Refusal
from convserve.service.web.jobs import complete, registry_of
from convserve.service.web.routes.health import verdict
from convserve.service.web.schemas import Tensor, json_body
from convserve.service.web.v2 import schemas, wire

router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])
_model = APIRouter()

_EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "statistics",
]


@router.get("")
async def server_metadata() -> schemas.ServerMetadata:
    return schemas.ServerMetadata(
        name="convserve", version=package_version("convserve"), extensions=_EXTENSIONS
    )


@router.get("/models/stats")
async def all_statistics(request: Request) -> schemas.StatsReply:
    return schemas.StatsReply(
        model_stats=[_stats(served) for served in registry_of(request).serving.values()]
    )


@_model.post(
    "/infer",
    response_model=schemas.InferReply,
    responses={200: {"content": {"application/octet-stream": {}}}},
    openapi_extra=json_body(schemas.InferRequest),
)
async def infer(request: Request, name: str) -> Response:
    """Tensors or photos in, tensors out. Binary ones follow the JSON; `Inference-Header-Content-Length` says where."""
    with registry_of(request).get(name) as served:
        job = Inference(
            served, partial(wire.read_request, served.model, request.headers.get(wire.JSON_LENGTH))
        )
        results = await complete(served, job, request)
    accepted = request.headers.get("accept-encoding", "")
    return await job.reply(results, partial(wire.write_reply, served.model, job.request, accepted))


@_model.get("")
async def model_metadata(request: Request, name: str) -> schemas.ModelMetadata:
    model = registry_of(request).get(name).model
    return schemas.ModelMetadata(
        name=name,
        versions=[VERSION],
        platform="convserve",
        inputs=Tensor.each(model.inputs),
        outputs=Tensor.each(model.outputs),
    )


@_model.get("/ready", response_model=schemas.ModelReady)
async def model_ready(request: Request, name: str) -> Response:
    """503 for a model that is loading or has been unloaded, and 404 for a name that is unknown."""
    registry = registry_of(request)
    if name in registry.state.known and name not in registry.serving:
        state = "still loading" if name in registry.state.loading else "not loaded"
        return verdict("ready", f"{name} is {state}", name=name)
    registry.get(name)
    return verdict("ready", registry.state.unready, name=name)


@_model.get("/config")
async def model_config(request: Request, name: str) -> schemas.ModelConfig:
    """The part of Triton's model configuration that its clients read."""
    model = registry_of(request).get(name).model
    return schemas.ModelConfig(
        name=name,
        platform="convserve",
        backend="convserve",
        max_batch_size=model.max_batch_size,
        input=[
            schemas.ConfigInput(
                name=tensor.name,
                dims=tensor.shape[1:],
                format="FORMAT_NCHW" if len(tensor.shape) == 4 else "FORMAT_NONE",
            )
            for tensor in Tensor.each(model.inputs)
        ],
        output=[
            schemas.ConfigOutput(name=tensor.name, dims=tensor.shape[1:])
            for tensor in Tensor.each(model.outputs)
        ],
        dynamic_batching={"max_queue_delay_microseconds": 0},
    )


@_model.get("/stats")
async def model_statistics(request: Request, name: str) -> schemas.StatsReply:
    """Totals since the model was last loaded, over all routes."""
    return schemas.StatsReply(model_stats=[_stats(registry_of(request).get(name))])


def _stats(served: Served) -> schemas.ModelStats:
    statistics = served.statistics()
    return schemas.ModelStats(
        name=served.model.name,
        version=VERSION,
        last_inference=statistics.last_inference_ms,
        inference_count=statistics.rows,
        execution_count=sum(duration.count for duration in statistics.batches.values()),
        inference_stats=statistics.requests,
        batch_stats=[
            schemas.BatchStats(batch_size=size, compute_infer=duration)
            for size, duration in sorted(statistics.batches.items())
        ],
    )


async def _check_version(version: str) -> None:
    if version != VERSION:
        raise Refusal(404, f"there is no version {version!r}: every model has the one version {VERSION}")


router.include_router(_model, prefix="/models/{name}")
router.include_router(
    _model, prefix="/models/{name}/versions/{version}", dependencies=[Depends(_check_version)]
)
