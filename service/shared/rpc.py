"""Remote calls between the supervisor and a child, which load models and stop the server. No prediction needs one."""

import asyncio
import itertools
import socket
from functools import partial
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar, cast

from convserve.service.shared.channel import Channel, portable

Remote = TypeVar("Remote")
ReportKind = Literal["summary", "plan"]


class SupervisorCalls(Protocol):
    """What a front end may ask of the supervisor."""

    async def load(self, name: str, source: str) -> None: ...

    async def unload(self, name: str) -> None: ...

    async def report(self, model_id: int, kind: ReportKind, batch_size: int) -> object: ...


class ProcessGone(RuntimeError):
    """The process at the other end has ended."""


class _Invocation(NamedTuple):
    id: int
    method: str
    arguments: tuple[object, ...]


class _Return(NamedTuple):
    id: int
    value: object = None
    error: Exception | None = None


class Rpc(Generic[Remote]):
    """One end of a connection, for use on the event loop. The other end may call the async methods of `handler`."""

    def __init__(self, end: socket.socket, handler: object) -> None:
        self.channel, self._handler = Channel(end), handler
        self._ids = itertools.count()
        self._pending: dict[int, asyncio.Future[Any]] = {}
        self._answering: set[asyncio.Task[None]] = set()
        self.closed = asyncio.Event()
        self.remote = cast(Remote, _Proxy(self))
        """The other end's handler. Calls are sent at once, and start there in order. They may raise ProcessGone."""

    async def listen(self) -> None:
        await self.channel.listen(self._receive, self._fail_pending)

    def call(self, method: str, *arguments: object) -> asyncio.Future[Any]:
        call = _Invocation(next(self._ids), method, arguments)
        result = self._pending[call.id] = asyncio.get_running_loop().create_future()
        self.channel.send(call)
        if self.closed.is_set():
            self._fail_pending()
        return result

    def _receive(self, message: _Invocation | _Return) -> None:
        if isinstance(message, _Invocation):
            task = asyncio.create_task(self._answer(message))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)
        else:
            self._resolve(message)

    async def _answer(self, call: _Invocation) -> None:
        try:
            self.channel.send(_Return(call.id, await getattr(self._handler, call.method)(*call.arguments)))
        except Exception as error:
            self.channel.send(_Return(call.id, error=portable(error)))

    def _resolve(self, message: _Return) -> None:
        result = self._pending.pop(message.id)
        if result.cancelled():
            return
        if message.error:
            result.set_exception(message.error)
        else:
            result.set_result(message.value)

    def _fail_pending(self) -> None:
        self.closed.set()
        for id in list(self._pending):
            self._resolve(_Return(id, error=ProcessGone("one of the server's processes has ended")))


class _Proxy(NamedTuple):
    rpc: Rpc[Any]

    def __getattr__(self, method: str) -> Any:
        return partial(self.rpc.call, method)
