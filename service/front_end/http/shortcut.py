"""A fast path that bypasses FastAPI for the busiest route."""

from collections.abc import Callable

from fastapi.routing import APIRoute
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from convserve.service.front_end.http.connection import in_one_write


def shortcut(app: ASGIApp, route: APIRoute, middleware: Callable[[ASGIApp], ASGIApp]) -> ASGIApp:
    """Wraps the app to call one route's endpoint directly. It must take only the request, and return a response.

    FastAPI's layers, routing and dependency injection would double the event loop's work for a prediction. The route
    stays registered, for OpenAPI.
    """

    async def endpoint(scope: Scope, receive: Receive, send: Send) -> None:
        response = await route.endpoint(Request(scope, receive))
        await response(scope, receive, send)

    direct = middleware(endpoint)

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] in (route.methods or ()) and (match := route.path_regex.match(scope["path"])):
            scope["route"], scope["path_params"] = route, match.groupdict()
            await direct(scope, receive, in_one_write(scope, send))
        else:
            await app(scope, receive, send)

    return dispatch
