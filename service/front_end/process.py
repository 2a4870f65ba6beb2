"""A process that speaks HTTP and gRPC: it admits requests, decodes what the device will not, and writes the replies."""

import asyncio
import math
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

import uvicorn

from convserve.engine.cores import available_cores
from convserve.service.front_end.descriptors import ACCEPTED_AT_ONCE, BACKLOG, most_connections
from convserve.service.front_end.engine_client import Outbox
from convserve.service.front_end.http.app import create_app
from convserve.service.front_end.http.connection import Connection
from convserve.service.front_end.registry import Registry
from convserve.service.front_end.slow_clients import SlowClientPolicy
from convserve.service.settings import Settings
from convserve.service.shared.catalog import Catalog
from convserve.service.shared.counters import SharedCounters
from convserve.service.shared.rpc import Peer
from convserve.service.shared.state import State

if TYPE_CHECKING:
    from convserve.service.front_end.grpc.server import GrpcServer

_LAST_CALL_SECONDS = 0.25
_FILES_WITH_GRPC = 4
"""The descriptors of one HTTP connection and one gRPC connection, which has three as it is relayed."""


class FrontEnd:
    """`ends` are its links to the engines. The supervisor calls the methods after `run`."""

    def __init__(
        self,
        index: int,
        settings: Settings,
        catalog: Catalog,
        board: SharedCounters,
        listener: socket.socket,
        grpc_listener: socket.socket | None,
        ends: Sequence[socket.socket],
    ) -> None:
        self._index, self._settings, self._catalog, self._board = index, settings, catalog, board
        self._listener, self._outbox = listener, Outbox(index, board, ends)
        self._grpc_listener = grpc_listener
        self.sockets = [listener, *ends, *filter(None, [grpc_listener])]
        self._grpc: GrpcServer | None = None
        self._serving: asyncio.Task[None] | None = None

    async def run(self, control: socket.socket, orphaned: Callable[[], object]) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(available_cores() + 1))
        supervisor = Peer(control, self)
        self.registry = Registry(
            self._index, self._settings, self._catalog, self._board, self._outbox, supervisor
        )
        files = _FILES_WITH_GRPC if self._grpc_listener else 1
        connections = most_connections(files * self._settings.max_connections) // files
        if self._grpc_listener:
            from convserve.service.front_end.grpc.server import (
                GrpcServer,  # only a server that uses grpcio loads it
            )

            self._grpc = GrpcServer(self.registry, self._grpc_listener, connections)
        self._server = _Server(self.registry, connections)
        self._decoders_ready = asyncio.create_task(asyncio.to_thread(self.registry.host.warm_up))
        await self._outbox.listen()
        await supervisor.listen(orphaned)
        while not supervisor.gone.is_set():
            self.registry.tick()
            self._server.patience.tick()
            if self._grpc:
                self._grpc.tick()
            await asyncio.sleep(0.1)
        self._outbox.close()

    async def update(self, state: State) -> None:
        """The first call starts the servers, which thus never answer from an empty registry."""
        self.registry.update(state)
        self._serving = self._serving or asyncio.create_task(self._serve())
        if state.serving:
            await self._decoders_ready  # so that the server is not ready before they are

    def open_slots(self) -> None:
        self._outbox.open_slots()

    async def close_replaced(self) -> None:
        await self.registry.close_replaced()

    def ping(self) -> None:
        pass

    async def stop_accepting(self) -> None:
        while not self._server.started:
            await asyncio.sleep(0.01)
        for server in self._server.servers:
            server.close()
        if self._grpc:
            self._grpc.stop_accepting()

    async def drain(self) -> None:
        """Returns once the admitted requests are answered."""
        await asyncio.gather(self._drain_http(), *([self._grpc.drain()] if self._grpc else []))
        await self.registry.close()

    async def _serve(self) -> None:
        if self._grpc:
            await self._grpc.start()
        await self._server.serve([self._listener])

    async def _drain_http(self) -> None:
        if self.registry.state.draining:
            # uvicorn closes idle connections, which includes one just accepted whose request is on its way.
            await asyncio.sleep(_LAST_CALL_SECONDS)
        self._server.should_exit = True
        if self._serving:
            await self._serving


class _Server(uvicorn.Server):
    def __init__(self, registry: Registry, connections: int) -> None:
        settings = registry.settings
        self.patience = SlowClientPolicy(settings.timeout, connections)
        config = uvicorn.Config(
            create_app(registry),
            http=partial(Connection, self.patience, settings.max_body_bytes),  # type: ignore[arg-type]
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=ACCEPTED_AT_ONCE,
            timeout_graceful_shutdown=math.ceil(settings.longest_timeout) + 1,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # asyncio has one number for the backlog and for how many it accepts at once.
        for listener in sockets or ():
            listener.listen(BACKLOG)

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # they are the supervisor's
