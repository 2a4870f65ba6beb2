"""A photo's result by regions, for tiles and pipelines: it is decoded once, and its regions go to the networks."""

from collections import defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from math import prod
from time import monotonic
from typing import Any

from convserve.engine.decoded import HostPhoto, RegionInput
from convserve.engine.jpeg import read_jpeg
from convserve.engine.regions import WholePhoto
from convserve.models.images.decoding import ImageError
from convserve.models.images.photos import Photo, Prepared, decode_baseline, region_geometry, whole_for_device
from convserve.models.images.preprocessing import Geometry
from convserve.models.tasks.task import RegionRun, advance
from convserve.service.decoder.decoding import SMALL_JPEG_PIXELS, labelling_errors
from convserve.service.front_end import queries
from convserve.service.front_end.concurrently import run_all
from convserve.service.front_end.decoders import Upload
from convserve.service.front_end.engine_client import PhotoRegion
from convserve.service.front_end.engine_connections import EnginePhoto
from convserve.service.front_end.queries import Query
from convserve.service.front_end.request import Request
from convserve.service.front_end.served_model import ServedModel

GROUP_SECONDS = 0.05
"""A photo's regions are sent in groups that take an engine about this long, so that other requests get in between."""
_GROUPS_IN_FLIGHT = 2
"""For each photo: one runs while the next is being cut."""
_FEW_REGIONS = 16
"""The work on up to this many regions and boxes stays on the event loop, as the hop to a thread would cost more."""

RunInput = Callable[[Query, Prepared | PhotoRegion], Awaitable[Any]]
Cut = tuple[RegionInput, Geometry]


async def predict_by_regions(
    model: ServedModel, request: Request, query: Query, upload: Upload, run: RunInput
) -> Any:
    """The task says which regions it needs next, until it has the photo's result."""
    async with _decoded(model, request, query, upload) as photo:
        regions = _Regions(model, request, photo, run)
        steps = model.info.task.by_regions([WholePhoto.of(*photo.size)], query.options)
        with labelling_errors(upload.label):
            step = advance(steps, None)
            while isinstance(step, RegionRun):
                results = await regions.run(step)
                if (
                    len(results) + sum(len(getattr(each, "detections", ())) for each in results)
                    > _FEW_REGIONS
                ):
                    step = await model.on_thread(advance, steps, results)
                else:
                    step = advance(steps, results)
            if isinstance(result := step[0], ImageError):
                raise result
    return result


@asynccontextmanager
async def _decoded(
    model: ServedModel, request: Request, query: Query, upload: Upload
) -> AsyncIterator[HostPhoto | EnginePhoto]:
    """The whole photo, for the block: on the GPU if that can decode it, and else in this process."""

    async def in_decoder(use: Callable[[Photo], Any]) -> Any:
        async with model.decoders.decode(request, replace(query, decode=use), upload) as result:
            return result

    jpeg = read_jpeg(upload.data)
    pixels = jpeg.height * jpeg.width if jpeg else await in_decoder(Photo.count_pixels)
    async with model.decoded_photos.reserve(request, pixels):
        started = monotonic()
        if picture := whole_for_device(upload.data, query.picture_factory, model.settings.max_pixels):
            async with model.networks[0].engines.keep_photo(request, query, picture) as photo:
                request.add_decode(started)
                if photo:
                    yield photo
                    return
        on_host = None
        # Sending the pixels back from a decoder takes as long as decoding them, and this file needs no such guard.
        if jpeg and pixels <= SMALL_JPEG_PIXELS:
            on_host = await model.on_thread(decode_baseline, upload.data, model.settings.max_pixels)
            request.add_decode(started)
        yield on_host or await in_decoder(Photo.decode)


class _Regions:
    """Runs the regions of one decoded photo."""

    def __init__(
        self, model: ServedModel, request: Request, photo: HostPhoto | EnginePhoto, run: RunInput
    ) -> None:
        self._model, self._request, self._photo, self._run = model, request, photo, run

    async def run(self, step: RegionRun) -> list[Any]:
        """Each region's result, or its ImageError. Only a few are in flight, so a cancelled request's never start."""
        model, network = self._model, self._model.networks[step.network]
        query = queries.region_prediction(model.info, step.network, step.options)
        model.admission.reserve_reply(self._request, len(step.regions) * query.result_bytes)
        if len(step.regions) > _FEW_REGIONS:
            results = await model.on_thread(self._geometries, step, query)
        else:
            results = self._geometries(step, query)
        by_size: defaultdict[Any, deque[int]] = defaultdict(deque)  # only those of one size can share a batch
        for index, cut in enumerate(results):
            if not isinstance(cut, ImageError):
                by_size[cut[0].crop.size].append(index)

        async def send_groups() -> None:
            for size, waiting in by_size.items():
                while waiting:
                    count = min(network.engines.rows_within(GROUP_SECONDS, prod(size)), len(waiting))
                    group = [waiting.popleft() for _ in range(count)]
                    inputs = await self._inputs([results[index] for index in group], query)
                    found = await run_all(self._result_or_error, [(query, each) for each in inputs])
                    for index, result in zip(group, found, strict=True):
                        results[index] = result

        await run_all(send_groups, [()] * min(_GROUPS_IN_FLIGHT, len(results)))
        model.recorder.add_regions(sum(not isinstance(each, WholePhoto) for each in step.regions))
        return results

    def _geometries(self, step: RegionRun, query: Query) -> list[Any]:
        assert query.preprocessing
        max_pixels = self._model.settings.max_pixels
        return [region_geometry(region, query.preprocessing, max_pixels) for region in step.regions]

    async def _inputs(self, cuts: Sequence[Cut], query: Query) -> Sequence[Prepared | PhotoRegion]:
        """A GPU cuts regions from its own photo. From the host's, a thread does."""
        if isinstance(photo := self._photo, EnginePhoto):
            return [PhotoRegion(photo, *cut) for cut in cuts]

        def cut_out() -> list[Prepared]:
            return [
                Prepared(photo.picture(wanted, query.picture_factory), geometry) for wanted, geometry in cuts
            ]

        return await self._model.on_thread(cut_out)

    async def _result_or_error(self, query: Query, input: Prepared | PhotoRegion) -> Any:
        try:
            return await self._run(query, input)
        except ImageError as error:
            return error.with_traceback(None)
