"""The HTTP status of each failure. gRPC derives its code from it, and the log and the metrics have it for both."""

from typing import Any

from convserve.engine.errors import DeviceError, InputError, ModelError
from convserve.models.images.decoding import ImageTooLarge
from convserve.models.model import OutputError
from convserve.service.shared.errors import (
    DeadlinePassed,
    Forbidden,
    NotFinite,
    ReplyTooLarge,
    RequestTooLarge,
    RunFailed,
    Unavailable,
    UnknownModel,
    UploadStalled,
)
from convserve.service.shared.rpc import ProcessGone

_STATUSES: dict[Any, int] = {  # the first match counts
    RequestTooLarge | ReplyTooLarge | ImageTooLarge: 413,
    NotFinite: 422,
    InputError | ModelError: 400,
    Forbidden: 403,
    UnknownModel: 404,
    UploadStalled: 408,
    OutputError | RunFailed: 500,
    DeviceError | Unavailable | ProcessGone: 503,
    DeadlinePassed: 504,
}


def status_of(error: BaseException) -> int | None:
    """None for an unexpected error, whose text must not reach clients."""
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), None)
