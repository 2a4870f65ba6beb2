"""Which HTTP status each failure gets."""

from collections.abc import Sequence
from typing import Any

from starlette.requests import ClientDisconnect

from convserve.engine.errors import DeviceError, InputError, ModelError
from convserve.models.images import ImageTooLarge
from convserve.models.model import OutputError

CLIENT_LEFT = 499
"""nginx's status for a request that nobody is waiting for any more. Only the log and the metrics see it."""


class Refusal(Exception):
    """A reply of `{"error": message}`."""

    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = {"Retry-After": "1"} if status == 503 else headers


class Overloaded(Refusal):
    def __init__(self, message: str) -> None:
        super().__init__(503, message)


_STATUSES: dict[type[Exception], int] = {  # the first match counts
    ImageTooLarge: 413,
    InputError: 400,
    ModelError: 400,
    OutputError: 500,
    DeviceError: 503,
}


def as_refusal(error: Exception) -> Refusal | None:
    """None for an error that nobody foresaw, whose text is not for clients."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, ClientDisconnect):
        return Refusal(CLIENT_LEFT, "the client has left")
    return next(
        (Refusal(code, str(error)) for kind, code in _STATUSES.items() if isinstance(error, kind)), None
    )


def describe_invalid(problems: Sequence[Any]) -> str:
    """The first of pydantic's complaints, as a sentence."""
    where = ".".join(str(step) for step in problems[0]["loc"] if step not in ("query", "path"))
    complaint = problems[0]["msg"].removeprefix("Input ").partition(" or instance of")[0]
    return f"{where or 'the request'}: {complaint[0].lower()}{complaint[1:]}"
