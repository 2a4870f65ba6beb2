"""One front end's HTTP server: uvicorn, with our own connection class and without its main loop and signal handling."""

import asyncio
import math
import socket
from email.utils import formatdate
from functools import lru_cache, partial
from time import time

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
        config.load()
        self._uvicorn = uvicorn.Server(config)
        self._uvicorn.lifespan, self._uvicorn.servers = config.lifespan_class(config), []

    async def start(self) -> None:
        await self._uvicorn.startup([self._listener])
        # asyncio uses one number for the backlog and for how many connections it accepts at once.
        self._listener.listen(BACKLOG)

    def tick(self) -> None:
        self._uvicorn.server_state.default_headers = _date_header(int(time()))
        self._slow_clients.tick()

    async def drain(self) -> None:
        for server in self._uvicorn.servers:
            server.close()
        if self._registry.state.draining:
            await asyncio.sleep(_LAST_CALL_SECONDS)
        await self._uvicorn.shutdown([self._listener])


@lru_cache(1)
def _date_header(second: int) -> list[tuple[bytes, bytes]]:
    return [(b"date", formatdate(second, usegmt=True).encode())]
