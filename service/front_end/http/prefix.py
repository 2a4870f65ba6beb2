"""Serves the app under an ingress's path prefix (`--root-path`)."""

import re

from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

_ROUTE = r"/(v1|v2|docs|metrics|static|openapi\.json)?(/|$)"


def under(prefix: str, app: ASGIApp) -> ASGIApp:
    """The app, with or without `prefix` before its routes: some ingresses strip it, and probes never have it.

    The prefix is dropped only where a route follows it, so that `/v1/models` means the same under a prefix of `/v1`.
    """
    prefixed = re.compile(re.escape(prefix) + _ROUTE)
    to_page = RedirectResponse(f"{prefix}/")  # the page's links are relative

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == prefix and not re.fullmatch(_ROUTE, prefix):
            await to_page(scope, receive, send)
            return
        if prefixed.match(scope["path"]):
            scope["path"] = scope["path"].removeprefix(prefix)
        await app(scope, receive, send)

    return dispatch
