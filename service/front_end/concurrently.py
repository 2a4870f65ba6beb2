"""Runs one request's jobs at the same time."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from convserve.service.shared.errors import forget_frames


async def run_all(run: Callable[..., Awaitable[Any]], jobs: Sequence[tuple[Any, ...]]) -> list[Any]:
    """Runs the jobs concurrently. The first error cancels the others."""
    tasks: list[asyncio.Future[Any]] = []
    try:
        for job in jobs:
            tasks.append(asyncio.ensure_future(run(*job)))
            if len(tasks) % 16 == 0:  # reading a JPEG's headers can take a millisecond, so let others run
                await asyncio.sleep(0)
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
            task.add_done_callback(_discard_outcome)  # by then the first error has been reported
        raise


def _discard_outcome(task: asyncio.Future[Any]) -> None:
    try:
        task.result()
    except BaseException as error:
        forget_frames(error)
