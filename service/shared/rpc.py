"""Calls between the supervisor and its children. They load models and stop the server; no prediction waits on one."""

import asyncio
import inspect
import itertools
import socket
from collections.abc import Callable
from typing import Any

from convserve.service.shared.channel import Channel, portable


class PeerGone(RuntimeError):
    """The other process has ended."""


class Peer:
    """Calls the other end's methods by name, and lets it call `handler`'s. Use it only from the event loop."""

    def __init__(self, end: socket.socket, handler: object) -> None:
        self._link, self._handler = Channel(end), handler
        self._numbers = itertools.count()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._answering: set[asyncio.Task[None]] = set()
        self.gone = asyncio.Event()

    async def listen(self, on_gone: Callable[[], object] = lambda: None) -> None:
        def closed() -> None:
            on_gone()
            self.gone.set()
            for call in self._calls.values():
                if not call.done():
                    call.set_exception(PeerGone("one of the server's processes has ended"))

        await self._link.listen(self._receive, closed)

    async def call(self, method: str, *arguments: object) -> Any:
        """The method's result. Raises what it raises, or PeerGone."""
        if self.gone.is_set():
            raise PeerGone("one of the server's processes has ended")
        number = next(self._numbers)
        self._calls[number] = asyncio.get_running_loop().create_future()
        try:
            self._link.send((number, method, arguments))
            return await self._calls[number]
        finally:
            del self._calls[number]

    def tell(self, method: str, *arguments: object) -> None:
        """A call whose result nobody waits for. Any thread may make it."""
        self._link.send((None, method, arguments))

    def close(self) -> None:
        self._link.close()

    def _receive(self, message: tuple[Any, str | None, Any]) -> None:
        number, method, content = message
        if method:
            task = asyncio.create_task(self._answer(number, method, content))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)
        elif (call := self._calls.get(number)) and not call.done():
            (call.set_exception if isinstance(content, Exception) else call.set_result)(content)

    async def _answer(self, number: int | None, method: str, arguments: tuple[object, ...]) -> None:
        try:
            result = getattr(self._handler, method)(*arguments)
            self._link.send((number, None, await result if inspect.isawaitable(result) else result))
        except Exception as error:
            self._link.send((number, None, portable(error)))
