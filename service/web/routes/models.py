"""What is loaded, and what it is made of."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from fastapi.responses import PlainTextResponse

from convserve.engine.backend import PlanReport
from convserve.engine.reports.summary import Summary
from convserve.service.scheduling.card import Card
from convserve.service.web.jobs import registry_of
from convserve.service.web.schemas import OR_TEXT, LabelList, ModelInfo, ModelList, Tensor

router = APIRouter(prefix="/v1/models", tags=["Models"])

Format = Annotated[Literal["json", "text"], Query(description="`text` gives a table.")]
BatchSize = Annotated[int, Query(ge=1, le=4096)]


@router.get("")
async def list_models(request: Request) -> ModelList:
    """The models that are serving: none until the server is ready."""
    return ModelList(models=[_describe(served.model) for served in registry_of(request).serving.values()])


@router.get("/{name}")
async def model_info(request: Request, name: str) -> ModelInfo:
    """A model's task, device, tensors and preprocessing."""
    return _describe(registry_of(request).get(name).model)


@router.get("/{name}/labels")
async def labels(request: Request, name: str) -> LabelList:
    """The label of each index that a result can have."""
    return LabelList(labels=registry_of(request).get(name).model.task.labels)


@router.get("/{name}/summary", response_model=Summary, responses=OR_TEXT)
async def summary(request: Request, name: str, batch_size: BatchSize = 1, format: Format = "json") -> object:
    """The layers as their author wrote them, with shapes, parameters and MACs."""
    report = await registry_of(request).report(name, "summary", batch_size)
    return PlainTextResponse(f"{report}\n") if format == "text" else report


@router.get("/{name}/plan", response_model=PlanReport, responses=OR_TEXT)
async def plan(request: Request, name: str, batch_size: BatchSize = 1, format: Format = "json") -> object:
    """The fused launches that run on this GPU, or, from a server on the CPU, that would run on one."""
    report = await registry_of(request).report(name, "plan", batch_size)
    return PlainTextResponse(f"{report}\n") if format == "text" else report


def _describe(model: Card) -> ModelInfo:
    return ModelInfo(
        name=model.name,
        format=model.format,
        architecture=model.architecture,
        device=model.device,
        max_batch_size=model.max_batch_size,
        inputs=Tensor.each(model.inputs),
        outputs=Tensor.each(model.outputs),
        preprocessing=model.preprocessing,
        **model.task.describe(),  # type: ignore[arg-type]  # pydantic checks them
    )
