"""The errors that only HTTP has."""

from collections.abc import Sequence
from typing import Any


class Refusal(Exception):
    """An error with an HTTP status and headers of its own."""

    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers


def describe_invalid(problems: Sequence[Any]) -> str:
    """The first of pydantic's validation errors, as a sentence."""
    where = ".".join(str(step) for step in problems[0]["loc"] if step not in ("query", "path"))
    complaint = problems[0]["msg"].removeprefix("Input ").partition(" or instance of")[0]
    return f"{where or 'the request'}: {complaint[0].lower()}{complaint[1:]}"
