"""What surrounds every route: the request id, the API key, the error reply, the count and the log line."""

import hashlib
import hmac
import json
import logging
import re
import secrets
from time import monotonic

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from convserve.service.errors import Overloaded, Refusal, as_refusal
from convserve.service.limits import Pacer
from convserve.service.registry import Registry

log = logging.getLogger(__name__)

PROBES = frozenset({"/v2/health/live", "/v2/health/ready"})
_PUBLIC = PROBES | {"/", "/docs", "/openapi.json"}
_POLLED = PROBES | {"/metrics"}
_REQUEST_ID = re.compile(r"[\w.:=+/-]{1,128}", re.ASCII)
_LONGEST_MESSAGE = 600  # some quote the client, at whatever length it chose


class Gateway:
    """Pure ASGI middleware: Starlette's convenient kind costs a task and two streams for each request."""

    def __init__(self, app: ASGIApp, registry: Registry) -> None:
        self._app = app
        self._registry = registry
        self._pacer = Pacer()
        key = registry.settings.api_key
        self._key_digest = hashlib.sha256(key.encode()).digest() if key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        began, headers, status = monotonic(), Headers(scope=scope), 0
        request_id = headers.get("x-request-id", "")
        if not _REQUEST_ID.fullmatch(request_id):
            request_id = secrets.token_hex(8)

        async def stamp_and_send(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
                if self._registry.draining:  # so that the client's next request finds another replica
                    message["headers"].append((b"connection", b"close"))
            await send(message)

        complaint = None
        try:
            self._authorize(scope["path"], headers)
            await self._app(scope, receive, stamp_and_send)
        except Exception as error:
            if status:
                raise
            if isinstance(error, Overloaded):
                await self._pacer.wait()
            complaint = await _reply_with(error, request_id, scope, receive, stamp_and_send)
        self._record(scope, status, monotonic() - began, request_id, complaint)

    def _authorize(self, path: str, headers: Headers) -> None:
        if self._key_digest is None or path in _PUBLIC or path.startswith("/static/"):
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        digest = hashlib.sha256(key.strip().encode("latin-1")).digest()  # digests hide the key's length too
        if not hmac.compare_digest(digest, self._key_digest) or scheme.lower() != "bearer":
            message = "the API key is missing or wrong: send the header `Authorization: Bearer KEY`"
            raise Refusal(401, message, {"WWW-Authenticate": "Bearer"})

    def _record(
        self, scope: Scope, status: int, seconds: float, request_id: str, complaint: str | None
    ) -> None:
        route = getattr(scope.get("route"), "name", "other")
        model = scope.get("path_params", {}).get("name")
        self._registry.metrics.requests.labels(
            route, model if model in self._registry.known else "", status
        ).inc()

        level = (
            logging.ERROR if status == 500 else logging.DEBUG if scope["path"] in _POLLED else logging.INFO
        )
        if log.isEnabledFor(level):
            path = scope["raw_path"][:200].decode(
                "ascii", "replace"
            )  # still escaped, so it stays on one line
            ms = round(seconds * 1000, 1)
            fields = {
                "request_id": request_id,
                "method": scope["method"],
                "path": path,
                "status": status,
                "ms": ms,
            }
            line = f"{scope['method']} {path} {status} {ms} ms id={request_id}"
            if complaint:
                fields["error"] = complaint
                line += f" {complaint!r}"
            log.log(level, line, extra={"fields": fields})


async def _reply_with(error: Exception, request_id: str, scope: Scope, receive: Receive, send: Send) -> str:
    refusal = as_refusal(error)
    if refusal is None:
        log.error(
            "request %s failed", request_id, exc_info=error, extra={"fields": {"request_id": request_id}}
        )
        refusal = Refusal(500, f"an internal error occurred: the server's log has it under {request_id}")
    message = str(refusal)[:_LONGEST_MESSAGE]
    reply = Response(json.dumps({"error": message}), refusal.status, refusal.headers, "application/json")
    await reply(scope, receive, send)
    return message
