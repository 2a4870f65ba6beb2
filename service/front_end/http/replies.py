"""Counts the replies whose size no job has foretold: summaries, plans, labels and traces."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from convserve.service.front_end.admission import Reservation
from convserve.service.front_end.http.body import header
from convserve.service.front_end.http.connection import connection_of
from convserve.service.front_end.served_model import SMALL_REPLY_BYTES


def counting_replies(app: ASGIApp) -> ASGIApp:
    """Middleware under which a large reply about a model takes room before it is sent, or raises `Overloaded`."""

    async def counted(scope: Scope, receive: Receive, send: Send) -> None:
        async def count_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                _count(scope, int(header(message, b"content-length") or 0))
            await send(message)

        await app(scope, receive, count_and_send)

    return counted


def _count(scope: Scope, size: int) -> None:
    if size <= SMALL_REPLY_BYTES or ("job" in scope and scope["job"].hold.size):
        return
    if served := scope["registry"].serving.get(scope.get("path_params", {}).get("name")):
        served.take(hold := Reservation(), size)
        connection_of(scope).keep_until_sent(hold)
