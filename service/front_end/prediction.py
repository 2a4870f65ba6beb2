"""A request's whole life, from its admission to its results. HTTP and gRPC both call `predict`."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from convserve.models.images.photos import Prepared, prepare_for_device
from convserve.models.images.preview import preview as make_preview
from convserve.service.decoder.decoding import PhotoDecoder
from convserve.service.front_end.decoders import Upload
from convserve.service.front_end.engine_client import DECODE_FAILED
from convserve.service.front_end.queries import Query
from convserve.service.front_end.request import Request
from convserve.service.front_end.served_model import ServedModel
from convserve.service.shared.errors import forget_frames
from convserve.service.shared.messages import INSPECTIONS, Tensors


class Work(NamedTuple):
    """What a body asks for."""

    query: Query
    inputs: Sequence[Upload] | Sequence[Tensors]
    """Image files, or tensors in pieces of at most one batch. Each gets one result."""
    reply_bytes: int
    timeout: float = 0
    """The client's own limit in seconds, if it set one."""


ReadBody = Callable[[], Awaitable[bytes]]
"""Receives the body, and reserves its bytes as they arrive."""


async def predict(
    model: ServedModel, request: Request, read_body: ReadBody, parse: Callable[[bytes], Awaitable[Work]]
) -> list[Any]:
    """Returns a result for each of the request's inputs. If the client leaves, cancel it: its work is dropped."""
    admission, decoders, engines = model.admission, model.decoders, model.engines

    async def run(query: Query, input: Upload | Tensors) -> Any:
        if not isinstance(input, Upload):
            return await (await engines.submit(request, query, input))
        # A GPU decodes most JPEGs itself. Any other file, and a JPEG that it fails on, goes to a decoder process.
        result = DECODE_FAILED
        if jpeg := _for_device(model, request, query, input):
            result = await (await engines.submit(request, query, jpeg))
        if result is DECODE_FAILED:
            async with decoders.decode(
                request, input, query.photo_decoder(model.settings.max_pixels)
            ) as photo:
                running = await engines.submit(request, query, photo)
            result = await running
        admission.reserve_reply(request, model.info.task.extra_result_bytes(result))  # such as a mask's
        return result

    async def inspect(query: Query, input: Upload | Tensors) -> Any:
        request.is_slow = (
            True  # it may wait for a plan to be compiled, so only a few are let near the decoders
        )
        async with model.inspections.turn(request):
            return await run(query, input)

    with admission.admit(request):
        body = await read_body()
        admission.enqueue(request)
        try:
            async with asyncio.timeout_at(request.deadline) as timeout:
                work = await parse(body)
                if work.timeout:
                    request.limit_time(work.timeout)
                    timeout.reschedule(request.deadline)
                admission.reserve_reply(request, work.reply_bytes)
                each = inspect if isinstance(work.query.operation, INSPECTIONS) else run
                if len(work.inputs) == 1:
                    return [await each(work.query, work.inputs[0])]
                admission.check_wait(max(decoders.quick.backlog_seconds(), engines.window.backlog_seconds()))
                await decoders.check_headers(request, [x for x in work.inputs if isinstance(x, Upload)])
                return await _run_all(partial(each, work.query), work.inputs)
        except BaseException:
            engines.cancel(request)
            raise


async def preview(
    model: ServedModel,
    request: Request,
    read_body: ReadBody,
    parse: Callable[[bytes], Awaitable[Sequence[Upload]]],
) -> bytes:
    """Returns one photo as a small, upright JPEG. It is decoded like any other, but needs no engine."""
    decoder = PhotoDecoder(model.info.task.require_preprocessing(), model.settings.max_pixels, make_preview)
    with model.admission.admit(request):
        body = await read_body()
        model.admission.enqueue(request)
        async with asyncio.timeout_at(request.deadline):
            (upload,) = await parse(body)
            async with model.decoders.decode(request, upload, decoder) as jpeg:
                model.admission.reserve_reply(request, len(jpeg))
                return jpeg


def _for_device(model: ServedModel, request: Request, query: Query, upload: Upload) -> Prepared | None:
    """The file as a JPEG that the device can decode, or None. Only its headers are read."""
    assert query.preprocessing
    started = monotonic()
    jpeg = prepare_for_device(upload.data, query.preprocessing, query.intake, model.settings.max_pixels)
    if jpeg:
        request.add_decode(started)
    return jpeg


async def _run_all(run: Callable[[Any], Awaitable[Any]], inputs: Sequence[Any]) -> list[Any]:
    """Runs the inputs together. The first error cancels the others."""

    async def run_one(input: Any) -> Any:
        try:
            return await run(input)
        except asyncio.CancelledError as error:
            forget_frames(error)
            raise

    tasks = [asyncio.create_task(run_one(input)) for input in inputs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
