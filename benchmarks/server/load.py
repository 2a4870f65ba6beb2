"""A server process on loopback, and clients light enough to share its cores."""

import asyncio
import itertools
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from time import monotonic, sleep

import numpy as np
import psutil

HOST = "127.0.0.1"
PATIENCE = 120
"""Seconds, for a start or a reply."""


@dataclass(frozen=True)
class Server:
    process: psutil.Process
    port: int

    def call(self, method: str, path: str, body: bytes | None = None, kind: str = "") -> tuple[int, bytes]:
        """On a fresh connection."""
        connection = HTTPConnection(HOST, self.port, timeout=PATIENCE)
        try:
            connection.request(method, path, body, {"Content-Type": kind} if kind else {})
            reply = connection.getresponse()
            return reply.status, reply.read()
        finally:
            connection.close()

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.processes())

    def memory_mb(self) -> float:
        """Pages that the processes share count once."""
        return sum(process.memory_full_info().pss for process in self.processes()) / 2**20

    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]


def free_port() -> int:
    with socket.create_server((HOST, 0)) as free:
        return free.getsockname()[1]


@contextmanager
def serving(arguments: Sequence[object], ready: str = "/v2/health/ready") -> Iterator[Server]:
    """Runs `python ARGUMENTS --port PORT`, with its output going to a file, as a container's would."""
    while (port := free_port()) in arguments:  # a port for gRPC is just as free until the server binds it
        pass
    command = [sys.executable, *map(str, arguments), "--port", str(port)]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("CONVSERVE_")}
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(
            command, env=environment, stdout=log, stderr=subprocess.STDOUT, process_group=0
        )
        try:
            server, deadline = Server(process, port), monotonic() + PATIENCE
            while not _answers(server, ready):
                if process.poll() is not None or monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(f"{' '.join(command)} did not start:\n{log.read()}")
                sleep(0.1)
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its own group, which holds its workers too
            process.wait()


def _answers(server: Server, path: str) -> bool:
    try:
        return server.call("GET", path)[0] == 200
    except OSError:
        return False


def post(path: str, body: bytes, kind: str = "image/jpeg") -> bytes:
    head = (
        f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


def drive(
    server: Server, requests: Sequence[bytes], connections: int, go_on: Callable[[], bool]
) -> dict[int, list[float]]:
    """Each connection sends its next request as soon as it has a reply, whatever that says.

    Returns the latencies in seconds, by status. Status 0 is a connection that broke or hung.
    """
    latencies: dict[int, list[float]] = defaultdict(list)
    upcoming = itertools.cycle(requests)

    async def client() -> None:
        reader, writer = await asyncio.open_connection(HOST, server.port)
        began = monotonic()
        try:
            while go_on():
                began = monotonic()
                writer.write(next(upcoming))
                async with asyncio.timeout(PATIENCE):
                    head = await reader.readuntil(b"\r\n\r\n")
                    await reader.readexactly(int(re.findall(rb"(?i)content-length: *(\d+)", head)[0]))
                latencies[int(head[9:12])].append(monotonic() - began)
        except (OSError, EOFError):
            latencies[0].append(monotonic() - began)
        finally:
            writer.close()

    async def clients() -> None:
        await asyncio.gather(*(client() for _ in range(connections)))

    asyncio.run(clients())
    return dict(latencies)


def for_seconds(seconds: float) -> Callable[[], bool]:
    deadline = monotonic() + seconds
    return lambda: monotonic() < deadline


def for_requests(count: int) -> Callable[[], bool]:
    sent = itertools.count()
    return lambda: next(sent) < count


def percentile_ms(seconds: Sequence[float], percent: float) -> float:
    return 1000 * float(np.percentile(seconds, percent))


def report(verdicts: dict[str, bool]) -> int:
    """Prints them, and returns the exit status."""
    print()
    for claim, holds in verdicts.items():
        print("pass" if holds else "FAIL", claim)
    return 0 if all(verdicts.values()) else 1
