"""Counts in the byte budget the replies whose size is not known in advance: summaries, plans, labels and traces."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from convserve.service.front_end.admission import SMALL_REPLY_BYTES
from convserve.service.front_end.byte_budget import Reservation
from convserve.service.front_end.http.body import header
from convserve.service.front_end.http.connection import connection_of


def counting_replies(app: ASGIApp) -> ASGIApp:
    """Middleware that reserves a large reply's bytes before it is sent, or raises `Overloaded`."""

    async def counted(scope: Scope, receive: Receive, send: Send) -> None:
        async def count_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                _count(scope, int(header(message, b"content-length") or 0))
            await send(message)

        await app(scope, receive, count_and_send)

    return counted


def _count(scope: Scope, size: int) -> None:
    if size <= SMALL_REPLY_BYTES or ("request" in scope and scope["request"].reservation.size):
        return
    if model := scope["registry"].serving.get(scope.get("path_params", {}).get("name")):
        model.admission.reserve(reservation := Reservation(), size)
        connection_of(scope).keep_until_sent(reservation)
