"""The probes and the metrics."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import generate_latest

from convserve.service.registry import registry_of
from convserve.service.v2.schemas import Live, Ready

router = APIRouter(tags=["Health"])


@router.head("/v2/health/live", include_in_schema=False)
@router.get("/v2/health/live", response_model=Live)
async def live(request: Request) -> Response:
    """200 from the start, and 503 once only a restart will help."""
    return verdict("live", registry_of(request).fault)


@router.head("/v2/health/ready", include_in_schema=False)
@router.get("/v2/health/ready", response_model=Ready)
async def ready(request: Request) -> Response:
    """200 from the end of warm-up until a fault or SIGTERM."""
    return verdict("ready", registry_of(request).unready)


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """In Prometheus' text format."""
    registry = registry_of(request)
    registry.update_gauges()
    return Response(generate_latest(registry.metrics.collectors), media_type="text/plain; version=0.0.4")


def verdict(question: str, problem: str | None, **others: str) -> Response:
    if problem:
        return JSONResponse({**others, question: False, "error": problem}, 503, {"Retry-After": "1"})
    return JSONResponse({**others, question: True})
