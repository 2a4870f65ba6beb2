"""Where HTTP meets `prediction.py`: reads a body within the limits, and cancels a request whose client has left."""

import asyncio
from functools import partial
from typing import Any, Self

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest

from convserve.engine.errors import InputError
from convserve.service.front_end.http.body import declared_size, read_body
from convserve.service.front_end.http.connection import connection_of
from convserve.service.front_end.http.uploads import is_bare_image, read_uploads
from convserve.service.front_end.prediction import Work, predict
from convserve.service.front_end.queries import Query
from convserve.service.front_end.registry import Registry
from convserve.service.front_end.request import Request
from convserve.service.front_end.served_model import ServedModel


def registry_of(http: HttpRequest) -> Registry:
    """The server's registry. As a FastAPI dependency, it would cost every request tens of microseconds."""
    registry: Registry = http.scope["registry"]
    return registry


class Exchange:
    """One HTTP request to a model. In its `with` block, the route's task is cancelled if the client disconnects."""

    def __init__(self, http: HttpRequest, model: ServedModel) -> None:
        self._http, self._model, self._connection = http, model, connection_of(http.scope)
        self.request = Request(declared_size(http, model.settings.max_body_bytes))

    def __enter__(self) -> Self:
        self._http.scope["request"] = self.request  # for the gateway, which reports its times
        self._connection.reservation = self.request.reservation
        return self

    def __exit__(self, *exception: object) -> None:
        self._connection.task_to_cancel = None
        if self.request.reservation.size:
            self._connection.keep_until_sent(self.request.reservation)

    async def read_body(self) -> bytes:
        settings, connection = self._model.settings, self._connection
        reserve = partial(self._model.admission.reserve, self.request.reservation)
        body = await read_body(self._http, settings.max_body_bytes, reserve, settings.timeout)
        if connection.transport.is_closing():
            raise ClientDisconnect
        connection.task_to_cancel = asyncio.current_task()
        if connection.closing_since:  # a slow upload must not outlast the drain
            self.request.deadline = connection.closing_since + settings.timeout
        return body

    async def predict(self, query: Query, only_one_for: str | None = None) -> list[Any]:
        """The query's result for each image in the body. `only_one_for` names a route that takes just one."""

        async def parse(body: bytes) -> Work:
            read = partial(read_uploads, max_images=self._model.settings.max_images)
            uploads = read(body) if is_bare_image(body) else await self._model.parse(self.request, read, body)
            if only_one_for and len(uploads) > 1:
                raise InputError(f"{only_one_for} takes one image, not {len(uploads)}")
            return Work(query, uploads, len(uploads) * query.result_bytes)

        return await predict(self._model, self.request, self.read_body, parse)
