"""What is loaded, and what it is made of."""

import asyncio
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from fastapi.responses import PlainTextResponse

from convserve.engine.cuda.report import PlanReport
from convserve.engine.errors import InputError
from convserve.engine.summary import Summary
from convserve.models.model import Model
from convserve.service.registry import registry_of
from convserve.service.schemas import OR_TEXT, ModelInfo, ModelList, Tensor

router = APIRouter(prefix="/v1/models", tags=["Models"])

Format = Annotated[Literal["json", "text"], Query(description="`text` gives a table.")]
BatchSize = Annotated[int, Query(ge=1, le=4096)]


@router.get("")
async def list_models(request: Request) -> ModelList:
    """The models that are serving: none until the server is ready."""
    return ModelList(models=[_describe(served.model) for served in registry_of(request).serving.values()])


@router.get("/{name}")
async def model_info(request: Request, name: str) -> ModelInfo:
    """A model's device, tensors and preprocessing."""
    return _describe(registry_of(request).get(name).model)


@router.get("/{name}/summary", response_model=Summary, responses=OR_TEXT)
async def summary(request: Request, name: str, batch_size: BatchSize = 1, format: Format = "json") -> object:
    """The layers as their author wrote them, with shapes, parameters and MACs."""
    with registry_of(request).get(name) as served:
        report = await asyncio.to_thread(served.model.summary, batch_size)
    return PlainTextResponse(f"{report}\n") if format == "text" else report


@router.get("/{name}/plan", response_model=PlanReport, responses=OR_TEXT)
async def plan(request: Request, name: str, batch_size: BatchSize = 1, format: Format = "json") -> object:
    """The fused launches that run on this GPU, or, from a server on the CPU, that would run on one."""
    with registry_of(request).get(name) as served:
        report = await asyncio.to_thread(served.model.plan, batch_size)
    return PlainTextResponse(f"{report}\n") if format == "text" else report


def _describe(model: Model) -> ModelInfo:
    checkpoint = model.checkpoint
    return ModelInfo(
        name=model.name,
        format=checkpoint.format,
        architecture=checkpoint.architecture,
        device=model.device,
        max_batch_size=model.backend.max_batch_size,
        inputs=Tensor.inputs(checkpoint.graph),
        outputs=Tensor.outputs(checkpoint.graph),
        preprocessing=checkpoint.preprocessing,
        classes=model.classes,
        embedding=_gives(model, embedding=True),
        heatmap=_gives(model, heatmap=True),
    )


def _gives(model: Model, *, embedding: bool = False, heatmap: bool = False) -> bool:
    try:
        model.require(embedding=embedding, heatmap=heatmap)
    except InputError:
        return False
    return True
