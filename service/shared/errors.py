"""Why the server fails a request, apart from a mistake in its input."""


class Unavailable(Exception):
    """The model is still loading, or no engine is up. Another replica may be able to answer."""


class Overloaded(Unavailable):
    """The model has no capacity for the request now."""


class Refusal(Exception):
    """Any other failure that a client is told about, with its HTTP status. gRPC derives its code from that."""

    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers


def forget_frames(error: BaseException) -> None:
    """Call it on a request's error once that has been reported, so that the request's body is freed at once.

    The traceback's frames hold the body, and often the task or future that holds the error. Only the cycle collector
    would free such a loop, and it goes by counts of objects and not by their size.
    """
    error.__traceback__ = error.__context__ = error.__cause__ = None
