"""Where requests wait while an engine plans an input size that it has not seen."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from typing import Any

from convserve.models.size_cache import NotPlanned
from convserve.service.front_end.admission import Admission
from convserve.service.front_end.fair_semaphore import FairSemaphore
from convserve.service.front_end.request import Request


class NewSizes:
    """One model's requests for sizes that have no plan. They wait here as files, outside its queue and its window.

    So they hold up no request of a known size, and one that is cancelled here costs the engine nothing.
    """

    def __init__(self, admission: Admission) -> None:
        self._admission, self._planner = admission, FairSemaphore(1)
        self._planned: dict[Hashable, asyncio.Future[bool]] = {}
        """For each size that some input is about to have planned: whether that input ran, once it is known."""
        self.waiting: Counter[Request] = Counter()
        """How many inputs each request has here."""

    async def run(
        self, request: Request, refusal: NotPlanned, attempt: Callable[[bool], Awaitable[Any]]
    ) -> Any:
        """Runs an input that an engine has sent back. `attempt(may_plan)` runs it, or returns NotPlanned again.

        One input of each size waits for a turn to have it planned. The others wait for that one, and then run as usual.
        """
        if request not in self.waiting:
            self._admission.check_new_sizes(len(self.waiting), self._planner.backlog_seconds())
        self.waiting[request] += 1
        request.is_slow, size = True, refusal.batch.size
        try:
            while size in self._planned:
                is_planned = await asyncio.shield(self._planned[size])
                if is_planned and not isinstance(result := await attempt(False), NotPlanned):
                    return result
            self._planned[size], is_planned = asyncio.get_running_loop().create_future(), False
            try:
                async with self._planner.turn(request):
                    result, is_planned = await attempt(True), True
                    return result
            finally:
                self._planned.pop(size).set_result(is_planned)
        finally:
            self.waiting[request] -= 1
            if not self.waiting[request]:
                del self.waiting[request]
