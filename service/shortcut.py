"""A way round FastAPI's routing for the busiest route."""

from fastapi.routing import APIRoute
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send


class Shortcut:
    """Calls an endpoint that takes just the request and returns a response.

    Routing and dependency injection would double the event loop's work for a prediction, and the loop is
    the one part of the server that more cores don't speed up. The route stays registered, for OpenAPI.
    """

    def __init__(self, app: ASGIApp, route: APIRoute) -> None:
        self._app = app
        self._route = route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = self._route
        if scope.get("method") in (route.methods or ()) and (match := route.path_regex.match(scope["path"])):
            scope["route"], scope["path_params"] = route, match.groupdict()
            response = await route.endpoint(Request(scope, receive))
            await response(scope, receive, send)
        else:
            await self._app(scope, receive, send)
