"""Which HTTP status each failure gets."""

from collections.abc import Sequence
from typing import Any

from starlette.requests import ClientDisconnect

from convserve.engine.errors import DeviceError, InputError, ModelError
from convserve.models.images.decoding import ImageTooLarge
from convserve.models.model import OutputError
from convserve.service.ipc.peer import PeerGone
from convserve.service.scheduling.errors import (
    Abandoned,
    DeadlinePassed,
    Forbidden,
    NotFinite,
    ReplyTooLarge,
    RequestTooLarge,
    RunFailed,
    Unavailable,
    UnknownModel,
)


class Refusal(Exception):
    """A reply of `{"error": message}`."""

    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = {"Retry-After": "1"} if status == 503 else headers


_STATUSES: dict[Any, int] = {  # the first match counts
    RequestTooLarge | ReplyTooLarge | ImageTooLarge: 413,
    NotFinite: 422,
    InputError | ModelError: 400,
    Forbidden: 403,
    UnknownModel: 404,
    OutputError | RunFailed: 500,
    DeviceError | Unavailable | PeerGone: 503,
    DeadlinePassed: 504,
}


def as_refusal(error: Exception) -> Refusal | None:
    """The reply to an error, or None for one that nobody foresaw, whose text is not for clients."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, ClientDisconnect | Abandoned):
        return Refusal(499, "the client has left")  # nginx's status; only the log and the metrics see it
    status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), None)
    return Refusal(status, str(error)) if status else None


def describe_invalid(problems: Sequence[Any]) -> str:
    """The first of pydantic's complaints, as a sentence."""
    where = ".".join(str(step) for step in problems[0]["loc"] if step not in ("query", "path"))
    complaint = problems[0]["msg"].removeprefix("Input ").partition(" or instance of")[0]
    return f"{where or 'the request'}: {complaint[0].lower()}{complaint[1:]}"
