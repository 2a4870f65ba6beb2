"""The supervisor: it starts the front ends and the engines, tells them what to serve, and drains them before it exits.

No request for a prediction passes through it.
"""

import asyncio
import gc
import ipaddress
import logging
import os
import signal
import socket
from collections.abc import Coroutine
from contextlib import suppress
from time import monotonic
from typing import Any

from convserve.engine.cores import available_cores
from convserve.engine.devices import gpu_count
from convserve.engine.errors import DeviceError, ModelError
from convserve.models.images.decoding import open_image
from convserve.service.engine.process import Engine
from convserve.service.front_end.process import FrontEnd
from convserve.service.front_end.telemetry.metrics import ENDED_CPU
from convserve.service.settings import Settings, SettingsError
from convserve.service.shared.catalog import Catalog
from convserve.service.shared.counters import SharedCounters
from convserve.service.shared.logs import configure_logs
from convserve.service.shared.rpc import Peer, PeerGone
from convserve.service.supervisor.children import CAN_FORK, Child, aside, private, reap_orphans, socket_pair
from convserve.service.supervisor.listeners import address_of, listen, share
from convserve.service.supervisor.repository import Repository

log = logging.getLogger(__name__)

_WARM_UP_IMAGE = b"GIF89a\1\0\1\0\0\0\0,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"  # one pixel
_RESTART_SECONDS = 1
"""The least time between two starts of the same front end."""
_LEAST_SILENCE_SECONDS = 30
"""A child that answers no call for the hang timeout, or for this long if that is less, is killed."""


def run(settings: Settings) -> int:
    configure_logs(settings.log_format, settings.log_level)
    if not CAN_FORK and (settings.workers or 1) > 1:
        raise SettingsError("--workers above 1 needs Linux")
    server = Server(settings, fork=CAN_FORK)
    open_image(
        _WARM_UP_IMAGE
    )  # imports the decoders, which would otherwise delay each front end's first request
    gc.freeze()  # or each full collection would look through every imported module, and unshare its pages

    async def main() -> None:
        loop = asyncio.get_running_loop()
        signal.signal(signal.SIGINT, lambda *_: loop.call_soon_threadsafe(server.interrupt))
        signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(server.terminate))
        await server.serve()
        if server.abandoned_work:
            os._exit(server.status)  # where the parts are threads, exiting would wait for them

    asyncio.run(main())
    return server.status


def default_workers(gpus: int, cores: int) -> int:
    """A GPU is fed by HTTP alone, which takes a process for each core. On the CPU, threads do most of the work."""
    return max(1, min(cores - gpus, 16 * gpus) if gpus else cores // 4)


class Server:
    """With `fork` its parts are processes, and otherwise threads."""

    def __init__(self, settings: Settings, fork: bool) -> None:
        self.settings, self._fork, self._catalog = settings, fork, Catalog(settings)
        listener = listen(settings.host, settings.port)
        grpc_listener = None if settings.grpc_port is None else listen(settings.host, settings.grpc_port)
        host = listener.getsockname()[0]
        self.url = f"http://{address_of(listener)}"
        self.grpc_address = address_of(grpc_listener) if grpc_listener else None
        if not (settings.api_key or ipaddress.ip_address(host).is_loopback):
            log.warning("there is no API key, so anyone who can reach %s can use the models", self.url)
        self._devices, gpus = self._choose_devices()
        workers = settings.workers or (default_workers(gpus, available_cores()) if fork else 1)
        self._listeners = [private(listener) for listener in share(listener, workers)]
        self._grpc_listeners = list(map(private, share(grpc_listener, workers))) if grpc_listener else []
        self._board = SharedCounters(workers, len(self._devices))
        self.front_ends: dict[int, Child] = {}
        self.engines: list[Child] = []
        self._engine_peers: list[Peer] = []
        self._doors: list[socket.socket] = []
        self._repository = Repository(settings, self._board, self._engine_peers, self._broadcast)
        self._repository.expect(list(self._catalog.at_start))
        self.state = self._repository.state
        self.status = 0
        self.abandoned_work = False
        self.stopping = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    async def serve(self) -> None:
        """Live at once, ready after warm-up, and drained before it returns."""
        try:
            await self._start_children()
            if self.grpc_address:
                log.info("listening for gRPC on %s", self.grpc_address)
            log.info("listening on %s", self.url)
            self._spawn(self._load())
            if self._fork:
                self._spawn(reap_orphans())
            await self.stopping.wait()
            await self._drain()
        finally:
            for task in self._tasks:
                task.cancel()
            for child in self._children():
                child.kill()
            await asyncio.wait([asyncio.create_task(child.ended()) for child in self._children()], timeout=5)
            for end in (*self._doors, *self._listeners, *self._grpc_listeners):
                end.close()

    def terminate(self) -> None:
        """Turns unready, and serves on while the load balancer notices."""
        if not self.state.draining:
            grace = 0 if self.state.unready else self.settings.grace
            self.state.draining = True
            self._spawn(self._repository.publish())
            asyncio.get_running_loop().call_later(grace, self.stopping.set)

    def interrupt(self) -> None:
        """Stops at once."""

        async def stop() -> None:
            for child in self._children():
                child.kill()
            await asyncio.wait([asyncio.create_task(child.ended()) for child in self._children()], timeout=1)
            os._exit(0)

        for task in self._tasks:
            task.cancel()
        self._spawn(stop())

    def _choose_devices(self) -> tuple[list[str], int]:
        """A device for each engine, and how many of them are GPUs."""
        device = self.settings.device
        if device not in ("auto", "cuda:all"):
            return device.split(","), device.count("cuda")
        found = aside(gpu_count) if self._fork else gpu_count()
        if device == "auto":
            return [device], min(found, 1)
        return [f"cuda:{index}" for index in range(max(found, 1))], found  # with none, the load says why

    async def _start_children(self) -> None:
        board = self._board
        links = [[socket_pair() for _ in self._devices] for _ in self._listeners]
        for index, device in enumerate(self._devices):
            door, theirs = socket_pair()
            ends = [row[index][1] for row in links]
            engine = Engine(board.front_ends + index, device, self.settings, board, ends, theirs, self._fork)
            self.engines.append(await self._start_child(f"engine {device}", engine, engine.sockets))
            self._engine_peers.append(self.engines[-1].peer)
            self._doors.append(door)
            self._spawn(self._watch_engine(self.engines[-1], device))
            self._spawn(self._fail_if_silent(self.engines[-1], device))
        for index, row in enumerate(links):
            await self._start_front_end(index, [pair[0] for pair in row])
            self.front_ends[index].peer.tell("open_slots")
            self._spawn(self._keep_front_end(index))
        await self._announce_children()

    async def _start_front_end(self, index: int, ends: list[socket.socket]) -> None:
        # The listeners stay open here too, so connections wait in them while a front end is being replaced.
        grpc_listener = self._grpc_listeners[index] if self._grpc_listeners else None
        part = FrontEnd(
            index, self.settings, self._catalog, self._board, self._listeners[index], grpc_listener, ends
        )
        self.front_ends[index] = await self._start_child(f"front end {index}", part, ends)

    async def _start_child(self, name: str, part: Engine | FrontEnd, given: list[socket.socket]) -> Child:
        child = Child(name, part, self._repository, self._fork)
        if self._fork:
            for end in given:
                end.close()
        await child.peer.listen()
        log.debug("%s is process %d", name, child.pid)
        return child

    async def _announce_children(self) -> None:
        self.state.pids = {os.getpid(), *(child.pid for child in self._children())}
        await self._repository.publish()

    def _children(self) -> list[Child]:
        return [*self.front_ends.values(), *self.engines]

    async def _broadcast(self, method: str, *arguments: object) -> None:
        """Calls every front end. One that dies meanwhile has no more use for the call."""

        async def call(child: Child) -> None:
            with suppress(PeerGone):
                await child.peer.call(method, *arguments)

        await asyncio.gather(*map(call, self.front_ends.values()))

    async def _load(self) -> None:
        try:
            await self._repository.start(self._catalog.at_start)
        except Exception as error:
            log.error("%s", error, exc_info=not isinstance(error, ModelError | DeviceError))
            self.status = 1
            self.stopping.set()
        else:
            log.info("ready on %s", self.url)

    async def _watch_engine(self, engine: Child, device: str) -> None:
        status = await self._ended(engine)
        if not self.stopping.is_set():
            await self._repository.fail(f"the engine of {device} has ended with status {status}")

    async def _fail_if_silent(self, engine: Child, device: str) -> None:
        """An engine reports its own hung runs, but not while a native call keeps the GIL."""
        if await self._falls_silent(engine):
            await self._repository.fail(f"the engine of {device} has been silent for too long")
            engine.kill()

    async def _keep_front_end(self, index: int) -> None:
        """Replaces the front end whenever it dies or stops answering."""
        while True:
            child, started = self.front_ends[index], monotonic()
            self._spawn(self._kill_if_silent(child))
            status = await self._ended(child)
            self._board.release(index)
            if self.stopping.is_set() or not self._fork:
                return
            log.error("front end %d has ended with status %d, and is being replaced", index, status)
            await asyncio.sleep(started + _RESTART_SECONDS - monotonic())
            if self.stopping.is_set():
                return
            links = [socket_pair() for _ in self._doors]
            for door, (_, theirs) in zip(self._doors, links, strict=True):
                with theirs, suppress(OSError):  # an engine that has died is reported elsewhere
                    socket.send_fds(door, [b"\0"], [theirs.fileno()])
            reconnected = asyncio.gather(*(engine.peer.call("reconnect", index) for engine in self.engines))
            try:
                await self._start_front_end(index, [ours for ours, _ in links])
            except OSError as error:  # what killed the last one may be a lack of memory
                log.error("cannot start front end %d: %s", index, error)
                continue
            self._spawn(self._open_slots(self.front_ends[index], reconnected))
            self._spawn(self._announce_children())

    async def _open_slots(self, front_end: Child, reconnected: asyncio.Future[Any]) -> None:
        with suppress(PeerGone):
            await reconnected
            front_end.peer.tell("open_slots")

    async def _kill_if_silent(self, front_end: Child) -> None:
        await self._falls_silent(front_end)
        front_end.kill()

    async def _falls_silent(self, child: Child) -> bool:
        """True once the child leaves a call unanswered, and False once it has closed its socket."""
        try:
            while True:
                # Not wait_for, which swallows a cancellation that comes together with the answer.
                async with asyncio.timeout(max(self.settings.hang_timeout, _LEAST_SILENCE_SECONDS)):
                    await child.peer.call("ping")
                await asyncio.sleep(1)
        except (TimeoutError, PeerGone) as error:
            return isinstance(error, TimeoutError)

    async def _ended(self, child: Child) -> int:
        status, times = await child.ended(), os.times()
        self._board.pages[self._board.supervisor].cells(ENDED_CPU)[0] = (
            times.children_user + times.children_system
        )
        return status

    async def _drain(self) -> None:
        await self._broadcast("stop_accepting")
        for listener in (*self._listeners, *self._grpc_listeners):
            listener.close()
        if self.state.draining:
            log.info("stopping once the admitted requests are answered")
        await self._broadcast("drain")
        if self.state.fault:
            self.status = 1
        # Closing in good order would wait for a download, tuning or a hung thread.
        self.abandoned_work = bool(self.state.fault) or self._repository.changing.locked()
        for engine in () if self.abandoned_work else self.engines:
            with suppress(PeerGone):
                if not await engine.peer.call("stop"):
                    self.abandoned_work = True
                    continue
            engine.peer.close()
            if await engine.ended():
                self.status = 1

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
