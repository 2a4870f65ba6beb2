"""Where HTTP meets the scheduler: an upload becomes a job's body, and a closed connection abandons the job."""

from starlette.requests import Request

from convserve.service.front_end.http.body import declared_size, read_body
from convserve.service.front_end.http.connection import connection_of
from convserve.service.front_end.registry import Registry
from convserve.service.front_end.served_model import ServedModel
from convserve.service.scheduling.job import Job, Result
from convserve.service.shared.errors import Abandoned


def registry_of(request: Request) -> Registry:
    """The server's registry. As a FastAPI dependency, it would cost every request tens of microseconds."""
    registry: Registry = request.scope["registry"]
    return registry


async def complete(served: ServedModel, job: Job[Result], request: Request) -> list[Result]:
    """Reads the body and returns the job's results, or raises the reason why there are none."""
    settings, connection, answered = served.settings, connection_of(request.scope), False
    request.scope["job"] = job  # for the gateway, which reports its times
    connection.hold, job.hold.room = job.hold, served.room
    try:
        served.admit(declared_size(request, settings.max_body_bytes))
        body = await read_body(
            request, settings.max_body_bytes, lambda size: served.hold(job, size), settings.timeout
        )
        connection.on_lost = lambda: job.settle(Abandoned())
        if connection.transport.is_closing():
            connection.on_lost()
        if connection.closing_since:  # a slow upload must not outlast the drain
            job.limit_time(round(connection.closing_since + settings.timeout - job.submitted, 1))
        results = await served.complete(job, body)
        answered = True
        return results
    finally:
        connection.on_lost = None
        served.account(job, answered)
        if job.hold.size:
            connection.keep_until_sent(job.hold)
