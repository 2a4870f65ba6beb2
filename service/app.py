"""The routes, put together."""

from importlib.metadata import version
from typing import NoReturn

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from convserve.service.errors import Refusal, describe_invalid
from convserve.service.gateway import PROBES, Gateway
from convserve.service.registry import Registry
from convserve.service.routes import health, models, page, predict, protocol, repository
from convserve.service.schemas import Error
from convserve.service.shortcut import Shortcut


def create_app(registry: Registry) -> FastAPI:
    app = FastAPI(
        title="convserve",
        version=version("convserve"),
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": {"model": Error}, "5XX": {"model": Error}},
    )
    app.state.registry = registry
    for topic in (predict, models, health, protocol, repository, page):
        app.include_router(topic.router)
    (busiest,) = (
        route for route in predict.router.routes if isinstance(route, APIRoute) and route.name == "predict"
    )
    app.add_middleware(Shortcut, route=busiest)
    app.add_middleware(Gateway, registry=registry)

    # FastAPI's own errors go on to the gateway, which gives all of them one shape.
    @app.exception_handler(RequestValidationError)
    async def refuse_parameter(request: Request, error: RequestValidationError) -> NoReturn:
        raise Refusal(400, describe_invalid(error.errors()))

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> NoReturn:
        message = f"{request.method} {request.scope['path']}: {error.detail.lower()}; /docs lists the routes"
        raise Refusal(error.status_code, message, dict(error.headers or {}))

    if registry.settings.api_key:
        _document_key(app)
    return app


def _document_key(app: FastAPI) -> None:
    """The gateway checks the key, so FastAPI does not know of it. This gives /docs its Authorize button."""
    document = app.openapi()
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            operation["security"] = [] if path in PROBES else [{"key": []}]
