"""One front end's HTTP server: uvicorn, with our own connection class and no signal handling."""

import asyncio
import math
import socket
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import uvicorn

from convserve.service.front_end.descriptors import ACCEPTED_AT_ONCE, BACKLOG
from convserve.service.front_end.http.app import create_app
from convserve.service.front_end.http.connection import Connection
from convserve.service.front_end.registry import Registry
from convserve.service.front_end.slow_clients import SlowClientPolicy

_LAST_CALL_SECONDS = 0.25
"""uvicorn closes idle connections in a drain. This lets a request arrive on one that has only just been accepted."""


class HttpServer:
    def __init__(self, registry: Registry, listener: socket.socket, max_connections: int) -> None:
        self._registry, self._listener, settings = registry, listener, registry.settings
        self._slow_clients = SlowClientPolicy(settings.timeout, max_connections)
        config = uvicorn.Config(
            create_app(registry),
            http=partial(Connection, self._slow_clients, settings.max_body_bytes),  # type: ignore[arg-type]
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=ACCEPTED_AT_ONCE,
            timeout_graceful_shutdown=math.ceil(settings.longest_timeout) + 1,
        )
        self._uvicorn = _Uvicorn(config)
        self._serving: asyncio.Task[None] | None = None

    @property
    def failure(self) -> str | None:
        """Why the server has stopped by itself, if it has."""
        error = self._serving.exception() if self._serving and self._serving.done() else None
        return f"its HTTP server has stopped: {error!r}" if error else None

    async def start(self) -> None:
        self._serving = asyncio.create_task(self._uvicorn.serve([self._listener]))
        while not self._uvicorn.started:
            await asyncio.sleep(0.001)
            if self._serving.done():
                self._serving.result()  # raises what has stopped it
        # asyncio uses one number for the backlog and for how many connections it accepts at once.
        self._listener.listen(BACKLOG)

    def tick(self) -> None:
        self._slow_clients.tick()

    def stop_accepting(self) -> None:
        for server in self._uvicorn.servers if self._uvicorn.started else ():
            server.close()

    async def drain(self) -> None:
        if self._registry.state.draining:
            await asyncio.sleep(_LAST_CALL_SECONDS)
        self._uvicorn.should_exit = True
        if self._serving:
            await self._serving


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # they are the supervisor's
