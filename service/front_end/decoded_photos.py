"""Bounds the whole photos that a model keeps decoded, on the host or on a GPU, while their regions run."""

from contextlib import AbstractAsyncContextManager

from convserve.service.front_end.admission import Admission
from convserve.service.front_end.fair_semaphore import SharedLimit
from convserve.service.front_end.request import Request

SMALL_PIXELS = 3_000_000
"""A photo of up to this size has its own limit, so that it never waits for large ones."""
MAX_SMALL_PIXELS, MAX_LARGE_PIXELS = 24_000_000, 48_000_000
"""For each model in each front end. The last photo may overshoot its limit."""


class DecodedPhotos:
    """A photo waits here as a file. No one request can fill a limit, however many or large its photos are."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._small, self._large = (
            SharedLimit(most, most // 4) for most in (MAX_SMALL_PIXELS, MAX_LARGE_PIXELS)
        )

    def reserve(self, request: Request, pixels: int) -> AbstractAsyncContextManager[None]:
        if pixels <= SMALL_PIXELS:
            return self._small.turn(request, pixels)
        # As with the slow decoders, a backlog here refuses only the requests that would join it.
        if not request.is_slow:
            self._admission.check_wait(self._large.backlog_seconds())
            request.is_slow = True
        return self._large.turn(request, min(pixels, MAX_LARGE_PIXELS // 2))
