"""Why a request got no answer, beyond the faults of its own input. Each protocol maps these to its statuses."""


class Unavailable(Exception):
    """The model is still loading, or the server needs a restart. Another replica may answer."""


class Overloaded(Unavailable):
    """The model has no room for the request now."""


class UnknownModel(Exception):
    """No model has that name."""


class DeadlinePassed(Exception):
    """The request's time ran out before its results came."""


class Abandoned(Exception):
    """The client has stopped waiting."""


class RunFailed(Exception):
    """A model that has loaded could not run, which is no fault of the client's."""


class ReplyTooLarge(Exception):
    """The request asks for a reply that is over the limit."""


class RequestTooLarge(Exception):
    """The request has more rows or images than the limit."""


class NotFinite(Exception):
    """An output that the request asks for has NaN or infinity, for these inputs."""


class Forbidden(Exception):
    """The server's options do not allow the call."""
