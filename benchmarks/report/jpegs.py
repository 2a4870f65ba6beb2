"""JPEGs a second, from files' bytes to their classes, with the GPU decoding and with the host."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import cycle, islice
from time import perf_counter

from benchmarks.comparison import options_for
from benchmarks.processes import Record
from benchmarks.report.measurements import MOST_PHOTOS, photo_files
from benchmarks.report.settings import Settings
from benchmarks.server.photos import read_photos
from convserve.engine.resizing import host
from convserve.models.formats.readers import default_name, read_checkpoint
from convserve.models.images import decoding
from convserve.models.images.decoding import ImageError
from convserve.models.runner import Runner
from convserve.models.tasks.classification import ClassOptions

SECONDS = 2.0
MOST_FILES = 1024

METHOD = """\
JPEGs in memory go through the ResNet to their top five classes, in full batches, with a caller for each lane. It is \
one process and no HTTP, so one interpreter does the work that a server spreads over its front ends. The two decoders \
must give the very same scores. The decoder's own rate is of its uploads and kernels, with resizing, on one stream."""


def rates(settings: Settings) -> Iterator[Record]:
    name, checkpoint = default_name(settings.resnet), read_checkpoint(settings.resnet)
    batch_size = max(size for size in settings.batch_sizes if size <= MOST_PHOTOS)
    files = _jpegs(settings)[: 2 if settings.emulated else MOST_FILES]
    answers = {}
    if not host.native:
        yield {"note": "The host resizes with Pillow: its native resizer is built by `pip install -e .`."}
    if not decoding.simplejpeg:
        yield {"note": "The host decodes with Pillow: simplejpeg, which is faster, is not installed."}
    for decoder in ("host", "device"):
        options = replace(options_for([batch_size], settings.tune), jpeg=decoder)
        with closing(Runner(name, checkpoint, options)) as model:
            results = list(model.predict_each(files, ClassOptions()))
            answers[decoder] = list(map(repr, results))
            good = [
                file
                for file, result in zip(files, results, strict=True)
                if not isinstance(result, ImageError)
            ]
            if not good:
                yield {"note": "There is no readable JPEG among the photos."}
                return
            pictures = [model.prepare_source(file).picture for file in good]
            taken = [picture for picture in pictures if picture.is_jpeg]
            decoded = [picture for picture in taken if not model.compute([picture], ()).decode_failed]
            record = {
                "decoder": decoder,
                "batch": batch_size,
                "files": len(good),
                "mean_kb": round(sum(map(len, good)) / len(good) / 1000),
                "decoded_on_the_gpu": len(decoded),
                "ok": answers[decoder] == answers["host"]
                and bool(model.backend.picture_factory.jpeg) == (decoder == "device"),
            }
            if not settings.emulated:
                record["timing"] = {"jpegs_per_second": _rate(model, good)}
                if batch := list(islice(cycle(decoded), batch_size)):
                    ms = min(model.backend.time_crops(batch)[1] for _ in range(5))
                    record["timing"]["decoder_alone_per_second"] = 1000 * batch_size / ms
            yield record


def _jpegs(settings: Settings) -> list[bytes]:
    if settings.photos is None:
        return read_photos(None)
    paths = [path for path in photo_files(settings.photos) if path.suffix.lower() in (".jpg", ".jpeg")]
    return [path.read_bytes() for path in paths[:MOST_FILES]]


def _rate(model: Runner, files: Sequence[bytes]) -> float:
    def call(_: int) -> int:
        def full_batches() -> Iterator[bytes]:
            endless = cycle(files)
            while perf_counter() < start + SECONDS:
                yield from islice(endless, model.backend.max_batch_size)

        return sum(1 for _ in model.predict_each(full_batches(), ClassOptions()))

    with ThreadPoolExecutor(model.backend.lanes) as callers:
        start = perf_counter()
        return sum(callers.map(call, range(model.backend.lanes))) / (perf_counter() - start)
