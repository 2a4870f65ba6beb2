"""A request's whole life, from its admission to its results. HTTP and gRPC both call `predict`."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from time import monotonic
from typing import Any, NamedTuple

from convserve.models.images.photos import Prepared, prepare_for_device
from convserve.models.size_cache import NotPlanned
from convserve.service.front_end.concurrently import run_all
from convserve.service.front_end.decoders import Upload
from convserve.service.front_end.engine_client import DECODE_FAILED
from convserve.service.front_end.queries import Query
from convserve.service.front_end.regions import predict_by_regions
from convserve.service.front_end.request import Request
from convserve.service.front_end.served_model import ServedModel
from convserve.service.shared.messages import Tensors


class Work(NamedTuple):
    """A parsed request body: what to compute, and for which inputs."""

    jobs: Sequence[tuple[Query, Upload | Tensors]]
    """A query and its input: an image file, or tensors of at most one batch. Each gets one result."""
    reply_bytes: int
    timeout: float = 0
    """The client's own limit in seconds, if it set one."""
    in_turn: bool = False
    """Whether each job waits for the one before, as traces must, or they would slow each other."""


ReadBody = Callable[[], Awaitable[bytes]]
"""Receives the body, and reserves its bytes as they arrive."""


async def predict(
    model: ServedModel, request: Request, read_body: ReadBody, parse: Callable[[bytes], Awaitable[Work]]
) -> list[Any]:
    """Returns a result for each job. Cancelling the calling task drops the work that has not started."""
    admission, decoders, networks = model.admission, model.decoders, model.networks

    async def run(query: Query, input: Upload | Tensors) -> Any:
        if query.uses_regions and isinstance(input, Upload):  # tiles, or a pipeline
            return await predict_by_regions(model, request, query, input)
        result = await attempt(query, input)
        if isinstance(result, NotPlanned):  # the first input of its size
            return await networks[query.network].new_sizes.run(
                request, result, lambda may_plan: attempt(replace(query, may_plan=may_plan), input)
            )
        return result

    async def attempt(query: Query, input: Upload | Tensors) -> Any:
        engines = networks[query.network].engines
        if not isinstance(input, Upload):
            return await engines.run(request, query, input)
        # A GPU decodes most JPEGs itself. Any other file, and a JPEG that it fails on, goes to a decoder process.
        if jpeg := _for_device(model, request, query, input):
            result = await engines.run(request, query, jpeg)
            if result is not DECODE_FAILED:
                return result
        async with model.inspection_turn(request, query):
            async with decoders.decode(request, query, input) as photo:
                if query.operation is None:
                    return photo
                running = await engines.submit(request, query, photo)  # blocks while the window is full
            return await running  # an engine batches and runs it, and `EngineClient` postprocesses it

    with admission.admit(request):
        body = await read_body()
        admission.enqueue(request)
        async with asyncio.timeout_at(request.deadline) as timeout:
            jobs, reply_bytes, client_timeout, in_turn = await parse(body)
            if client_timeout:
                request.limit_time(client_timeout)
                timeout.reschedule(request.deadline)
            admission.reserve_reply(request, reply_bytes)
            if len(jobs) == 1 or in_turn:
                return [await run(*job) for job in jobs]
            admission.check_wait(
                max(decoders.quick.backlog_seconds(), networks[0].engines.window.backlog_seconds())
            )
            await decoders.check_headers(request, [each for _, each in jobs if isinstance(each, Upload)])
            return await run_all(run, jobs)


def _for_device(model: ServedModel, request: Request, query: Query, upload: Upload) -> Prepared | None:
    """The file as a JPEG that the device can decode, or None. Only its headers are read."""
    assert query.preprocessing
    started, max_pixels = monotonic(), model.settings.max_pixels
    if jpeg := prepare_for_device(upload.data, query.preprocessing, query.picture_factory, max_pixels):
        request.add_decode(started)
    return jpeg
