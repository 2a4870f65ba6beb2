"""Why a request can fail, apart from a mistake in its input. `front_end/oip/statuses.py` gives each its status."""


class Unavailable(Exception):
    """The model is still loading, or no engine is up. Another replica may be able to answer."""


class Overloaded(Unavailable):
    """The model has no capacity for the request now."""


class UnknownModel(Exception):
    """No model has that name."""


class DeadlinePassed(Exception):
    """The request's time ran out before its results came."""


class UploadStalled(Exception):
    """The client took too long to send its request."""


class RunFailed(Exception):
    """A loaded model failed to run, through no fault of the client's."""


class ReplyTooLarge(Exception):
    """The request asks for a reply that is over the limit."""


class RequestTooLarge(Exception):
    """The request has more rows or images than the limit."""


class NotFinite(Exception):
    """An output that the request asks for has NaN or infinity for these inputs."""


class Forbidden(Exception):
    """The server's options do not allow the call."""


def forget_frames(error: BaseException) -> None:
    """Call it on a request's error once that has been reported, so that the request's body is freed at once.

    The traceback's frames hold the body, and often the task or future that holds the error. Only the cycle collector
    would free such a loop, and it goes by counts of objects and not by their size.
    """
    error.__traceback__ = error.__context__ = error.__cause__ = None
