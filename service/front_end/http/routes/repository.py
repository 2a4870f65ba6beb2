"""The protocol's repository calls: list, load, reload, unload."""

from fastapi import APIRouter, Request

from convserve.service.front_end.http.body import read_body
from convserve.service.front_end.http.requests import registry_of
from convserve.service.front_end.http.schemas import json_body
from convserve.service.front_end.http.v2.schemas import Document, IndexEntry, IndexRequest, LoadRequest, parse
from convserve.service.front_end.oip import documents

router = APIRouter(prefix="/v2/repository", tags=["Repository"])

_MAX_BODY_BYTES = 2**16


@router.post("/index", openapi_extra=json_body(IndexRequest, required=False), response_model=list[IndexEntry])
async def repository_index(request: Request) -> list[documents.Document]:
    """The models that are serving, and those that could be loaded."""
    return await documents.repository_index(registry_of(request), (await _read(request, IndexRequest)).ready)


@router.post("/models/{name}/load", openapi_extra=json_body(LoadRequest, required=False))
async def load(request: Request, name: str) -> dict[str, str | bool]:
    """Reads the model from its source again, and swaps it in once it is warm. Needs `--allow-load`."""
    await registry_of(request).load(name, (await _read(request, LoadRequest)).parameters)
    return {"name": name, "load": True}


@router.post("/models/{name}/unload")
async def unload(request: Request, name: str) -> dict[str, str | bool]:
    """Returns when the model's last request is answered and its memory is free. Needs `--allow-load`."""
    await registry_of(request).unload(name)
    return {"name": name, "unload": True}


async def _read(request: Request, kind: type[Document]) -> Document:
    return parse(kind, await read_body(request, _MAX_BODY_BYTES) or b"{}")
