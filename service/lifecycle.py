"""The server process: live at once, ready after warm-up, and drained before it exits."""

import asyncio
import gc
import ipaddress
import logging
import math
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from types import FrameType

import uvicorn

from convserve.engine.cores import available_cores
from convserve.engine.errors import DeviceError, ModelError
from convserve.service.app import create_app
from convserve.service.connection import Connection
from convserve.service.logs import configure_logs
from convserve.service.registry import Registry
from convserve.service.settings import Settings, SettingsError

log = logging.getLogger(__name__)

_KEEP_ALIVE_SECONDS = 75
"""Longer than the 60 s of common proxies, which would otherwise send requests down a closing connection."""
_LAST_CALL_SECONDS = 0.25


def run(settings: Settings) -> int:
    configure_logs(settings.log_format, settings.log_level)
    server = Server(settings)
    gc.freeze()  # or each full collection would stall the event loop to look through every imported module
    with asyncio.Runner(loop_factory=server.config.get_loop_factory()) as runner:
        runner.run(server.serve([server.listener]))
        if server.abandoned_work:
            os._exit(server.status)  # closing the loop would wait for a download, tuning or a hung thread
    return server.status


class Server(uvicorn.Server):
    def __init__(self, settings: Settings) -> None:
        self.registry = Registry(settings)
        self.listener = _listen(settings.host, settings.port)
        host, port = self.listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        if not (settings.api_key or ipaddress.ip_address(host).is_loopback):
            log.warning("there is no API key, so anyone who can reach %s can use the models", self.url)
        self.status = 0
        self.abandoned_work = False
        self._stop_at = math.inf
        config = uvicorn.Config(
            create_app(self.registry),
            loop="asyncio",
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=math.ceil(settings.timeout) + 1,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(available_cores() + 1))
        await super().startup(sockets)
        log.info("listening on %s", self.url)
        self._loading = asyncio.create_task(self._load())

    async def _load(self) -> None:
        try:
            await self.registry.start()
        except Exception as error:
            log.error("%s", error, exc_info=not isinstance(error, ModelError | DeviceError))
            self.status, self.should_exit = 1, True
        else:
            log.info("ready on %s", self.url)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Ctrl-C stops at once. SIGTERM turns unready, and serves on while the load balancer notices."""
        if sig == signal.SIGINT:
            os._exit(0)
        if not self.registry.draining:
            in_service = self.registry.unready is None
            self._stop_at = monotonic() + (self.registry.settings.grace if in_service else 0)
            self.registry.draining = True

    async def on_tick(self, counter: int) -> bool:
        """uvicorn calls this ten times a second, and shuts down when it says so."""
        self.registry.check_workers()
        return await super().on_tick(counter) or monotonic() >= self._stop_at

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for server in self.servers:
            server.close()
        if self.registry.draining:
            log.info("stopping once the admitted requests are answered")
            # uvicorn closes idle connections, which includes one just accepted whose request is on its way.
            await asyncio.sleep(_LAST_CALL_SECONDS)
        await super().shutdown(sockets)
        if self.registry.fault:
            self.status = 1
        self.abandoned_work = bool(self.registry.fault) or self.registry.busy
        if not self.abandoned_work:
            await self.registry.close()


def _listen(host: str, port: int) -> socket.socket:
    """Before anything slow, so that a port in use is reported at once."""
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        listener = socket.create_server(address, family=family, dualstack_ipv6=host == "::")
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"cannot listen on {host} port {port}: {error}") from None
    # Connections inherit this. Without it, a reply's body waits 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
