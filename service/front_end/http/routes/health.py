"""The probes and the metrics."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import generate_latest

from convserve.service.front_end.http.requests import registry_of
from convserve.service.front_end.http.v2.schemas import Live, Ready
from convserve.service.front_end.telemetry.metrics import Scrape

router = APIRouter(tags=["Health"])


@router.head("/v2/health/live", include_in_schema=False)
@router.get("/v2/health/live", response_model=Live)
async def live(request: Request) -> Response:
    """200 from the start, and 503 while an engine or a worker keeps failing."""
    return verdict("live", registry_of(request).state.fault)


@router.head("/v2/health/ready", include_in_schema=False)
@router.get("/v2/health/ready", response_model=Ready)
async def ready(request: Request) -> Response:
    """200 once the models have loaded, and 503 after SIGTERM or while every engine is down."""
    return verdict("ready", registry_of(request).state.unready)


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """In Prometheus' text format."""
    registry = registry_of(request)
    text = generate_latest(Scrape(registry.counters, registry.state))
    return Response(text, media_type="text/plain; version=0.0.4")


def verdict(question: str, problem: str | None, **others: str) -> Response:
    if problem:
        return JSONResponse({**others, question: False, "error": problem}, 503, {"Retry-After": "1"})
    return JSONResponse({**others, question: True})
