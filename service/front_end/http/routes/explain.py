"""The route that explains a classification, with a Grad-CAM or saliency map for each image."""

import asyncio
from typing import Annotated

import orjson
from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from convserve.models.images.preprocessing import Box
from convserve.models.tasks.explanation import Method, explain_options
from convserve.service.front_end import queries
from convserve.service.front_end.http.requests import Exchange, registry_of
from convserve.service.front_end.http.schemas import FINGERPRINT, IMAGES_BODY

router = APIRouter(prefix="/v1/models/{name}", tags=["Images"])

Target = Annotated[
    str | None, Query(description="A class's index or label. By default, each image's top class.")
]
Layer = Annotated[str | None, Query(description="A layer or a block. By default, the last before the head.")]


class ImageExplanation(BaseModel):
    size: tuple[int, int] = Field(description="The upright photo's width and height.")
    warnings: list[str] | None = Field(None, description="What was assumed or left out, if anything was.")
    index: int
    label: str
    method: Method
    layer: str = Field(description="The layer whose output is mapped or, for saliency, the input.")
    values: list[list[float]] = Field(description="The map over `box`, row by row, from 0 to 1.")
    range: tuple[float, float] = Field(description="The map's own values, for which 0 and 1 stand.")
    box: Box = Field(description="Left, top, right and bottom, as fractions of the upright photo.")


class ExplainReply(BaseModel):
    model: str
    results: list[ImageExplanation] = Field(description="One for each image, in order.")


@router.post("/explain", response_model=ExplainReply, openapi_extra=IMAGES_BODY)
async def explain(
    request: Request, name: str, target: Target = None, layer: Layer = None, method: Method = "gradcam"
) -> Response:
    """Grad-CAM at a layer, or each pixel's saliency, for any class."""
    model = registry_of(request).get(name)
    query = queries.explanation(model.info, explain_options(model.info.task, target, layer, method))
    with Exchange(request, model) as exchange:
        results = await exchange.predict(query)
    # orjson holds the GIL, so the event loop runs between one result and the next.
    written = (orjson.Fragment(orjson.dumps(x.to_json(), option=orjson.OPT_SERIALIZE_NUMPY)) for x in results)
    reply = {"model": name, "results": await asyncio.to_thread(list, written)}
    return Response(orjson.dumps(reply), 200, {FINGERPRINT: model.info.fingerprint}, "application/json")
