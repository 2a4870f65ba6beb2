"""Where a request's time went, for its client."""

from collections.abc import Mapping


def server_timing(seconds: Mapping[str, float]) -> bytes:
    """The value of the `Server-Timing` header, from `Request.seconds`."""
    return b"decode;dur=%.3f, queue;dur=%.3f, inference;dur=%.3f" % (
        seconds["decode"] * 1000,
        seconds["queue"] * 1000,
        seconds["inference"] * 1000,
    )
