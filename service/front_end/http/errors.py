"""The reply that each failure gets."""

from asyncio import CancelledError
from collections.abc import Sequence
from typing import Any

from starlette.requests import ClientDisconnect

from convserve.service.front_end.oip.statuses import status_of


class Refusal(Exception):
    """A reply of `{"error": message}`."""

    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = {"Retry-After": "1"} if status == 503 else headers


def as_refusal(error: BaseException) -> Refusal | None:
    """The reply to an error, or None for one that nobody foresaw, whose text is not for clients."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, ClientDisconnect | CancelledError):
        return Refusal(499, "the client has left")  # nginx's status; only the log and the metrics see it
    status = status_of(error)
    return Refusal(status, str(error)) if status else None


def describe_invalid(problems: Sequence[Any]) -> str:
    """The first of pydantic's complaints, as a sentence."""
    where = ".".join(str(step) for step in problems[0]["loc"] if step not in ("query", "path"))
    complaint = problems[0]["msg"].removeprefix("Input ").partition(" or instance of")[0]
    return f"{where or 'the request'}: {complaint[0].lower()}{complaint[1:]}"
