"""Runs one network's photos and tensors on the engines, and turns each batch's outputs into results."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import asynccontextmanager
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np

from convserve.engine.decoded import RegionInput
from convserve.engine.errors import ModelError
from convserve.engine.pictures import Picture
from convserve.models.images.photos import Prepared
from convserve.models.images.preprocessing import Geometry
from convserve.models.size_cache import NotPlanned
from convserve.service.front_end.admission import Admission, PixelBudget
from convserve.service.front_end.engine_connections import (
    EngineConnections,
    EnginePhoto,
    Outcome,
    PendingItem,
)
from convserve.service.front_end.fair_semaphore import FairSemaphore
from convserve.service.front_end.queries import Query, Sample, split_outputs
from convserve.service.front_end.request import Request, Span
from convserve.service.shared.errors import Refusal, Unavailable
from convserve.service.shared.messages import (
    INSPECTIONS,
    Dropped,
    Predict,
    PredictWithLayers,
    RunDone,
    Tensors,
    unpack,
)
from convserve.service.shared.state import ModelInfo

WINDOW_BYTES = 64 << 20
"""Bounds one model's inputs and outputs from when they are sent until they have been postprocessed."""
DECODE_FAILED = object()
"""In place of the result, for a JPEG that the GPU could not decode."""
_SMALL_OUTPUT_BYTES = 2**14
"""Postprocessing of up to this many bytes a photo stays on the event loop, as a thread would cost more."""
_SMALL_RESULT_PIXELS = 2**20
"""An image of up to this many pixels is made without waiting for the pixel budget."""


class PhotoRegion(NamedTuple):
    """An input that an engine cuts from a photo of its own."""

    photo: EnginePhoto
    wanted: RegionInput
    geometry: Geometry


Input = Prepared | PhotoRegion | Tensors


class EngineClient:
    """Limits the bytes in flight to the engines (the window), so queued requests hold files and not pixels."""

    def __init__(
        self,
        model_id: int,
        info: ModelInfo,
        connections: EngineConnections,
        admission: Admission,
        pixels: PixelBudget,
    ) -> None:
        self._model_id, self._info = model_id, info
        self._connections, self._admission, self._pixels = connections, admission, pixels
        self._postprocessing: set[asyncio.Task[None]] = set()
        self.window = FairSemaphore(WINDOW_BYTES)
        # However small the items are, the window admits only two batches for each that can run at once.
        self._least_weight = -(-WINDOW_BYTES // (2 * info.lanes * info.max_batch_size))
        self._seconds_per_pixel = inf
        """Of the input, in the latest batch of photos."""

    async def run(self, request: Request, query: Query, input: Input) -> Any:
        return await (await self.submit(request, query, input))

    async def submit(self, request: Request, query: Query, input: Input) -> Awaitable[Any]:
        """Waits for space in the window, and sends the input. Await what this returns for the result, or NotPlanned."""
        parts: Sequence[Any] = ()
        size, growth = 0, 1.0  # the input's area, as a multiple of the first input size's
        if isinstance(input, Prepared | PhotoRegion):
            assert query.preprocessing
            pixels = prod(input.geometry.crop.size)
            growth = pixels / prod(query.preprocessing.size)
            if query.result_bytes_per_pixel:
                self._admission.reserve_reply(request, int(query.result_bytes_per_pixel * pixels))
            if isinstance(input, Prepared):
                parts, size = input.picture.parts(), input.picture.nbytes
            sample = Sample(1, input.geometry, query.options)
        else:
            parts = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in input.values()]
            size, sample = sum(map(len, parts)), Sample(len(next(iter(input.values()))), None, None)
        weight = max(size + int(query.output_bytes * growth), self._least_weight)
        if isinstance(query.operation, INSPECTIONS) or query.may_plan:
            weight = 0  # there are only a few, and each could block the window for seconds
        await self.window.acquire(request, weight)
        result = asyncio.get_running_loop().create_future()
        item = PendingItem(request, query, sample, weight, not request.rows, result, self._receive)
        request.rows += sample.rows
        if isinstance(input, PhotoRegion):
            self._connections.send_region(self._model_id, item, input.photo, input.wanted)
        else:
            self._connections.send(self._model_id, item, parts, size)
        return self._result(item)

    def rows_within(self, seconds: float, pixels: int) -> int:
        """About how many inputs of this area an engine runs in that time: from one to a batch."""
        return max(min(int(seconds / (self._seconds_per_pixel * pixels)), self._info.max_batch_size), 1)

    @asynccontextmanager
    async def keep_photo(
        self, request: Request, query: Query, jpeg: Picture
    ) -> AsyncIterator[EnginePhoto | None]:
        """Has a GPU decode a whole JPEG, and keep it for the block. It gives None if the host must decode it."""
        result = asyncio.get_running_loop().create_future()
        item = PendingItem(request, query, Sample(1, None, None), 0, False, result, _receive_photos)
        connection = self._connections.send(self._model_id, item, jpeg.parts(), jpeg.nbytes)
        photo = EnginePhoto(item.id, jpeg.input_size, connection) if connection else None
        try:
            yield None if await result is DECODE_FAILED else photo
        finally:
            if photo:
                self._connections.free(photo)

    async def _result(self, item: PendingItem) -> Any:
        try:
            result = await item.result
        except asyncio.CancelledError:
            self._connections.cancel(item)
            raise
        is_sent_again = result is DECODE_FAILED or isinstance(result, NotPlanned)
        if not is_sent_again and (size := item.query.extra_result_bytes(result)):
            self._admission.reserve_reply(item.request, size)
        return result

    def _receive(self, items: list[PendingItem], outcome: Outcome) -> None:
        if isinstance(outcome, Dropped):  # their requests have ended
            self.window.release(sum(item.weight for item in items))
            return
        if isinstance(outcome, Unavailable):
            self._finish(items, [outcome] * len(items))
            return
        if isinstance(outcome.result, NotPlanned):
            for item in items:  # its request goes on to wait in `NewSizes`, and then sends it again
                item.request.rows -= item.sample.rows
                self._admission.dequeue(item.request)
            self._finish(items, [outcome.result] * len(items))
            return
        run = Span(outcome.started, outcome.seconds, outcome.batch_size)
        geometry = items[0].sample.geometry
        if geometry and isinstance(items[0].query.operation, Predict) and run.seconds:
            self._seconds_per_pixel = run.seconds / (run.batch_size * prod(geometry.crop.size))
        for item in items:
            if run not in item.request.runs[-1:]:
                item.request.runs.append(run)
            if item.is_first:
                self._admission.dequeue(item.request)
        for row in outcome.decode_failed:
            items[row].request.rows -= 1  # the photo is about to be sent again
            _resolve(items[row], DECODE_FAILED)
        outputs = unpack(outcome.result) if isinstance(outcome.result, list) else outcome.result
        if isinstance(outputs, Exception):
            error = Refusal(500, str(outputs)) if isinstance(outputs, ModelError) else outputs
            self._finish(items, [error] * len(items))
        elif self._is_slow(items[0].query, outputs):
            for item, own in zip(items, self._split(items, outputs), strict=True):
                self._postprocess_on_thread(item, own)
        else:
            self._finish(items, self._postprocess(items, outputs))

    def _is_slow(self, query: Query, outputs: Any) -> bool:
        return isinstance(query.operation, Predict | PredictWithLayers) and (
            self._info.task.postprocess_is_slow
            or any(x.dtype == object or x.nbytes > len(x) * _SMALL_OUTPUT_BYTES for x in outputs.values())
        )

    def _postprocess(self, items: list[PendingItem], outputs: Any) -> Sequence[Any]:
        """Each item's result or error. Any thread may call this."""
        if all(item.result.done() for item in items):
            return [None] * len(items)
        try:
            return items[0].query.postprocess(self._info, outputs, [item.sample for item in items])
        except Exception as error:
            if len(items) == 1:
                return [error]
        # One at a time, so that the item at fault fails alone.
        alone = zip(items, self._split(items, outputs), strict=True)
        return [self._postprocess([item], own)[0] for item, own in alone]

    def _postprocess_on_thread(self, item: PendingItem, outputs: Tensors) -> None:
        size = sum(sum(row.nbytes for row in x) if x.dtype == object else x.nbytes for x in outputs.values())
        self.window.release(item.weight - size)  # its weight so far assumed the largest outputs
        item.weight = size
        assert item.sample.geometry
        pixels = self._info.task.result_pixels(item.sample.geometry)

        async def postprocess() -> None:
            async with self._pixels.reserve(pixels if pixels > _SMALL_RESULT_PIXELS else 0):
                results = await asyncio.to_thread(self._postprocess, [item], outputs)
            self._finish([item], results)

        self._postprocessing.add(task := asyncio.create_task(postprocess()))
        task.add_done_callback(self._postprocessing.discard)

    def _split(self, items: list[PendingItem], outputs: Tensors) -> list[Tensors]:
        return split_outputs(self._info, outputs, [item.sample for item in items])

    def _finish(self, items: list[PendingItem], results: Sequence[Any]) -> None:
        for item, result in zip(items, results, strict=True):
            _resolve(item, result)
        self.window.release(sum([item.weight for item in items]))


def _receive_photos(items: list[PendingItem], outcome: Outcome) -> None:
    for row, item in enumerate(items):
        if isinstance(outcome, Unavailable):
            _resolve(item, outcome)
        elif isinstance(outcome, RunDone):  # whatever went wrong on the GPU, the host may yet decode the file
            has_failed = row in outcome.decode_failed or isinstance(outcome.result, Exception)
            _resolve(item, DECODE_FAILED if has_failed else None)


def _resolve(item: PendingItem, result: object) -> None:
    if item.result.done():
        return
    if isinstance(result, Exception) and not isinstance(result, NotPlanned):
        item.result.set_exception(result)
    else:
        item.result.set_result(result)
