"""The server's life: it starts its children, replaces any that fails, and drains them before it exits.

No prediction passes through the supervisor.
"""

import asyncio
import gc
import ipaddress
import logging
import os
import signal
import socket
from contextlib import suppress
from typing import IO, Any

from convserve.engine.cores import available_cores
from convserve.engine.devices import gpu_count
from convserve.engine.errors import DeviceError, ModelError
from convserve.models.images.decoding import enabled_formats
from convserve.service.engine.process import Engine
from convserve.service.front_end.engine_connections import SLOT_BYTES
from convserve.service.front_end.process import FrontEnd
from convserve.service.settings import Settings, SettingsError
from convserve.service.shared.catalog import Catalog
from convserve.service.shared.counters import SharedCounters
from convserve.service.shared.logs import configure_logs
from convserve.service.shared.memory import memory_file
from convserve.service.shared.processes import CAN_FORK
from convserve.service.shared.rpc import ProcessGone
from convserve.service.shared.state import ServerState
from convserve.service.shared.statistics import DECODER_AND_ENDED_CPU
from convserve.service.supervisor.children import Child, P, call_all, call_in_fork, private, reap_orphans
from convserve.service.supervisor.listeners import address_of, listen, share
from convserve.service.supervisor.repository import Repository

log = logging.getLogger(__name__)

MIN_SILENCE_SECONDS = 30
"""A child is killed once it has been silent for the hang timeout, or for this long if that is less."""
DRAIN_SILENCE_SECONDS = 5
"""The same once a shutdown waits for that child, which a frozen one would hold up."""
RESTART_DELAYS = (0, 0.5, 1, 2, 4, 8, 16, 30)
"""The seconds before a child is replaced, after its first failure in a row, its second, and so on."""
FAILURES_TO_FAIL_LIVENESS = 5
STABLE_SECONDS = 60
"""A replacement that works for this long resets the count of failures."""


def run(settings: Settings) -> int:
    configure_logs(settings.log_format, settings.log_level)
    if not CAN_FORK and (settings.workers or 1) > 1:
        raise SettingsError("--workers above 1 needs Linux")
    server = Server(settings, fork=CAN_FORK)
    enabled_formats()  # imports Pillow's plugins once, for all the front ends
    gc.freeze()  # or each full collection in a child would visit every imported module, and copy its pages

    async def main() -> None:
        loop = asyncio.get_running_loop()
        signal.signal(signal.SIGINT, lambda *_: loop.call_soon_threadsafe(server.interrupt))
        signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(server.terminate))
        await server.serve()
        if server.abandoned_work:
            os._exit(server.status)  # where the children are threads, a normal exit would wait for them

    asyncio.run(main())
    return server.status


def default_workers(gpus: int, cores: int) -> int:
    """Feeding a GPU takes a front end on every spare core. On the CPU, the model needs most of the cores."""
    return max(1, min(cores - gpus, 16 * gpus) if gpus else cores // 4)


class Server:
    """With `fork` its children are processes. Otherwise they are threads, which cannot be replaced."""

    def __init__(self, settings: Settings, fork: bool) -> None:
        self.settings, self._fork, self._catalog = settings, fork, Catalog(settings)
        listener = listen(settings.host, settings.port)
        grpc_listener = None if settings.grpc_port is None else listen(settings.host, settings.grpc_port)
        self.url = f"http://{address_of(listener)}"
        self.grpc_address = address_of(grpc_listener) if grpc_listener else None
        if not (settings.api_key or ipaddress.ip_address(listener.getsockname()[0]).is_loopback):
            log.warning("there is no API key, so anyone who can reach %s can use the models", self.url)
        self._devices, gpus = self._choose_devices()
        workers = settings.workers or (default_workers(gpus, available_cores()) if fork else 1)
        # The listeners stay open here too, so connections wait in them while a front end is being replaced.
        self._listeners = list(map(private, share(listener, workers)))
        self._grpc_listeners = list(map(private, share(grpc_listener, workers))) if grpc_listener else []
        self._slot_files: dict[int, IO[bytes]] = {}

        names = self._catalog.at_start
        self.state = ServerState(
            loading=set(names),
            known={name: index for index, name in enumerate(names)},
            engine_faults=[None] * len(self._devices),
        )
        self.counters = SharedCounters(workers, len(self._devices))
        self.front_ends: dict[int, Child[FrontEnd]] = {}
        self.engines: dict[int, Child[Engine]] = {}
        self.repository = Repository(settings, self.state, self.counters, self.front_ends, self.engines)
        self.status = 0
        self.abandoned_work = False
        self.stopping = asyncio.Event()

    async def serve(self) -> None:
        """The server is live at once, ready once its models have loaded, and drained before this returns."""
        self._tasks = [asyncio.create_task(self._start_up())]
        if self._fork:
            self._tasks.append(asyncio.create_task(reap_orphans()))
        try:
            await self.stopping.wait()
            await self._drain()
        finally:
            await self._kill_children(wait_seconds=5)
            for listener in (*self._listeners, *self._grpc_listeners):
                listener.close()
            for file in self._slot_files.values():
                file.close()

    def terminate(self) -> None:
        """Fails readiness, and serves on for the grace period while the load balancer notices."""
        if not self.state.draining:
            grace = 0 if self.state.unready else self.settings.grace
            self.state.draining = True
            self.repository.publish()
            asyncio.get_running_loop().call_later(grace, self.stopping.set)

    def interrupt(self) -> None:
        """Stops at once."""
        self._killing = asyncio.create_task(self._kill_children(wait_seconds=1))
        self._killing.add_done_callback(lambda _: os._exit(0))

    def _choose_devices(self) -> tuple[list[str], int]:
        """A device for each engine, and how many of them are GPUs."""
        device = self.settings.device
        if device not in ("auto", "cuda:all"):
            return device.split(","), device.count("cuda")
        found = call_in_fork(gpu_count) if self._fork else gpu_count()
        if device == "auto":
            return [device], min(found, 1)
        return [f"cuda:{index}" for index in range(max(found, 1))], found  # with none, the load says why

    async def _start_up(self) -> None:
        try:
            for index in range(len(self._devices)):
                self._tasks.append(asyncio.create_task(self._keep_running(self._start_engine(index), index)))
            for index in range(len(self._listeners)):
                self._tasks.append(
                    asyncio.create_task(self._keep_running(self._start_front_end(index), index))
                )
            front_ends = [child.remote for child in self.front_ends.values()]
            async with self.repository.change():  # so that a client's load waits for these
                await asyncio.gather(*(front_end.start_serving() for front_end in front_ends))
                if self.grpc_address:
                    log.info("listening for gRPC on %s", self.grpc_address)
                log.info("listening on %s", self.url)
                decoders_ready = call_all(front_end.start_decoders() for front_end in front_ends)
                await self.repository.load_at_start(self._catalog.at_start, decoders_ready)
        except Exception as error:
            self._fail_start_up(error)
        else:
            log.info("ready on %s", self.url)

    def _fail_start_up(self, error: Exception) -> None:
        if not self.stopping.is_set():
            explains_itself = isinstance(error, ModelError | DeviceError | ProcessGone)
            log.error("%s", error, exc_info=None if explains_itself else error)
            self.status = 1
            self.stopping.set()

    def _start_engine(self, index: int) -> Child[Engine]:
        device = self.repository.devices.get(index, self._devices[index])  # `auto` is resolved once
        engine = Engine(index, device, self.settings, self.counters, own_process=self._fork)
        self.engines[index] = self._start_child(f"engine {self._devices[index]}", engine, [])
        for front_end in self.front_ends:
            self._connect(front_end, index)
        self._announce_children()
        return self.engines[index]

    def _start_front_end(self, index: int) -> Child[FrontEnd]:
        # A replacement gets new slots, since an engine may still be reading those of the one that died.
        if index in self._slot_files:
            self._slot_files[index].close()
        slots = self._slot_files[index] = private(memory_file(SLOT_BYTES))
        http, grpc = self._listeners[index], self._grpc_listeners[index] if self._grpc_listeners else None
        front_end = FrontEnd(index, self.settings, self._catalog, self.counters, http, grpc, slots)
        self.front_ends[index] = self._start_child(f"front end {index}", front_end, [http, grpc, slots])
        for engine in self.engines:
            self._connect(index, engine)
        self._announce_children()
        return self.front_ends[index]

    def _start_child(self, name: str, program: P, files: list[object]) -> Child[P]:
        max_silence = max(self.settings.hang_timeout, MIN_SILENCE_SECONDS)
        child = Child(name, program, files, self.repository, self._fork, max_silence)
        log.debug("%s is process %d", name, child.pid)
        return child

    def _connect(self, front_end_index: int, engine_index: int) -> None:
        """Gives a front end and an engine a new connection. If either is dead, its replacement gets another."""
        front_end, engine = self.front_ends[front_end_index], self.engines[engine_index]
        one, other = socket.socketpair()
        with one, other, suppress(OSError):
            engine.handover.send(one, self._slot_files[front_end_index].fileno())
            call_all([engine.remote.connect()])
            front_end.handover.send(other)
            call_all([front_end.remote.connect(engine_index)])

    def _announce_children(self) -> None:
        self.state.pids = {os.getpid(), *(child.pid for child in self._children())}
        self.repository.publish()

    async def _keep_running(self, child: Child[Any], index: int) -> None:
        """Replaces a front end or an engine whenever it fails. While it keeps failing, so does liveness."""
        is_engine = isinstance(child.program, Engine)
        name = f"the engine of {self._devices[index]}" if is_engine else f"front end {index}"
        failures, reason = 0, await asyncio.shield(child.failure)
        while True:
            failures += 1
            problem = f"{name} has failed: {reason}"
            if not self.state.started:
                self._fail_start_up(ProcessGone(problem))
            if failures >= FAILURES_TO_FAIL_LIVENESS or not self._fork:
                self.state.lasting_faults[name] = problem = f"the server needs a restart: {problem}"
            if is_engine:
                self.state.engine_faults[index] = problem
            self.repository.publish()
            await self._clean_up_after(child, process=index + is_engine * self.counters.front_ends)
            if not self.stopping.is_set():
                log.error("%s%s", problem, "; it is being replaced" if self._fork else "")
            await asyncio.sleep(RESTART_DELAYS[min(failures, len(RESTART_DELAYS)) - 1])
            if self.stopping.is_set() or not self._fork:
                return
            try:
                if is_engine:
                    child = self._start_engine(index)
                    await self.repository.restore(index)
                else:
                    child = self._start_front_end(index)
                    await asyncio.gather(child.remote.start_serving(), child.remote.start_decoders())
            except Exception as error:  # whatever ended the last one may still hold
                child.kill()
                reason = await asyncio.shield(child.failure) if isinstance(error, ProcessGone) else str(error)
                continue
            log.info("%s has been replaced", name)
            await asyncio.wait([child.failure], timeout=STABLE_SECONDS)
            if not child.failure.done():
                failures = 0
                self.state.lasting_faults.pop(name, None)
                self.repository.publish()
            reason = await asyncio.shield(child.failure)

    async def _clean_up_after(self, child: Child[Any], process: int) -> None:
        """Releases a dead child's share of the queues and budgets, and keeps its CPU time in the metrics."""
        with suppress(TimeoutError):  # a process that is stuck in a driver cannot even be killed
            await asyncio.wait_for(child.exit_status(), MIN_SILENCE_SECONDS)
        self.counters.release(process)
        times, counts = os.times(), self.counters.tables[self.counters.supervisor]
        counts.cells(DECODER_AND_ENDED_CPU)[0] = times.children_user + times.children_system

    async def _drain(self) -> None:
        """Stops listening, answers the admitted requests, and then stops the engines."""
        for child in self.front_ends.values():
            child.max_silence = DRAIN_SILENCE_SECONDS
        for listener in (*self._listeners, *self._grpc_listeners) if self._fork else ():
            listener.close()  # the front ends have their own copies
        if self.state.draining:
            log.info("stopping once the admitted requests are answered")
        await call_all(child.remote.drain() for child in self.front_ends.values())
        if self.state.fault:
            self.status = 1
        # An orderly stop would have to wait for a download, for tuning or for a hung thread.
        self.abandoned_work = any(self.state.engine_faults) or self.repository.changing.locked()
        for engine in () if self.abandoned_work else self.engines.values():
            engine.max_silence = DRAIN_SILENCE_SECONDS
            with suppress(ProcessGone):
                if not await engine.remote.stop():
                    self.abandoned_work = True
                    continue
            engine.rpc.channel.close()  # at which it exits
            if await engine.exit_status():
                self.status = 1

    async def _kill_children(self, wait_seconds: float) -> None:
        for task in self._tasks:
            task.cancel()
        for child in self._children():
            child.kill()
        if ending := [asyncio.create_task(child.exit_status()) for child in self._children()]:
            await asyncio.wait(ending, timeout=wait_seconds)

    def _children(self) -> list[Child[Any]]:
        return [*self.front_ends.values(), *self.engines.values()]
