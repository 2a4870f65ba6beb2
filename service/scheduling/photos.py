"""The job of a request that brings image files, for any task."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any, ClassVar, Literal, NamedTuple

from convserve.engine.errors import InputError
from convserve.engine.pictures import GAVE_UP
from convserve.models.images.photos import Photo, Prepared, prepare_for_device
from convserve.models.images.preprocessing import Preprocessing
from convserve.models.images.preview import preview
from convserve.models.tasks.task import Task
from convserve.service.decoder.decoding import Reader, blaming
from convserve.service.front_end.served_model import ServedModel
from convserve.service.scheduling.job import Again, Finished, Job, Result
from convserve.service.shared.messages import Payload, Tensors
from convserve.service.shared.model_info import ModelInfo

_AT_ONCE_BYTES = 2**20
"""The largest file that the event loop hands to a device by itself. Copying more would keep other clients waiting."""
_SMALL_ROW_BYTES = 2**14
"""The largest output for a photo from which the event loop makes the result."""


class Upload(NamedTuple):
    label: str
    """How an error refers to the file: `image 2 of 3 ('cat.jpg')`."""
    data: bytes


FindFiles = Callable[[Any, int], Sequence[Upload]]
Piece = tuple[Upload, Literal["device", "slow"] | None]
"""A file, and whether the device may decode it, or only the slow line will. With neither, it gets a quick try."""


class PhotoJob(Job[Any]):
    """`find_files` gives the files in a protocol's body, up to a given count. `options` are the task's, checked."""

    def __init__(self, served: ServedModel, find_files: FindFiles, options: object) -> None:
        super().__init__()
        self._settings, self._host = served.settings, served.host
        self._find_files, self._options = find_files, options
        self._result_bytes = _result_bytes(served.model.task, options) if options else 0
        self._task = served.model.task
        if not self.inspects:  # an inspection may wait for a build, and would hold up the others meanwhile
            self.max_output_bytes = self._task.max_output_bytes

    def prepare_at_once(self, body: object, model: ModelInfo) -> Payload | None:
        if (
            model.intake.jpeg
            and isinstance(body, bytes)
            and len(body) <= _AT_ONCE_BYTES
            and body[:2] == b"\xff\xd8"
        ):
            (upload,) = self._find_files(body, 1)
            if payload := self._for_device(upload, model):
                self.expect_reply(self._result_bytes)
                return payload
        return None

    def split(self, body: object) -> list[Piece]:
        uploads = self._find_files(body, self._settings.max_images)
        self.expect_reply(len(uploads) * self._result_bytes)
        if len(uploads) > 1:
            # An `Upload` would make the decoder import this module.
            files = [(upload.label, upload.data) for upload in uploads]
            self._host.check_headers(self, files, self._settings.max_pixels)
        return [(upload, "device") for upload in uploads]

    def prepare(self, piece: Piece, model: ModelInfo) -> Payload | Again | Finished:
        upload, way = piece
        if way == "device" and (payload := self._for_device(upload, model)):
            return payload
        prepared = self._on_host(piece, partial(Photo.prepare, stage=model.intake.pixels))
        return prepared if isinstance(prepared, Again) else self._payload(upload, prepared, model)

    @staticmethod
    def finish(model: ModelInfo, content: Any, pieces: Sequence[tuple[int, Any]]) -> Sequence[Any]:
        outputs = dict(content)
        gave_up = outputs.pop(GAVE_UP, None)
        uploads, geometries, options = zip(*[context for _, context in pieces], strict=True)
        results = model.task.postprocess(outputs, geometries, options, model.precision)
        if gave_up is not None:
            for row in gave_up.nonzero()[0]:
                results[row] = Again((uploads[row], None))
        return results

    @staticmethod
    def finishes_slowly(model: ModelInfo, outputs: Tensors) -> bool:
        return model.task.postprocess_is_slow or any(
            rows.dtype == object or rows.nbytes > len(rows) * _SMALL_ROW_BYTES for rows in outputs.values()
        )

    def _recipe(self) -> Preprocessing:
        return self._task.require_preprocessing()

    def _on_host(self, piece: Piece, use: Callable[[Photo], Result]) -> Result | Again:
        """Has a decoder process open the file and `use` it. Nothing else may give a client's file to a decoder."""
        upload, way = piece
        reader = Reader(self._recipe(), self._settings.max_pixels, use)
        decode = self._host.decode if way == "slow" else self._host.try_quickly
        with blaming(upload.label):
            result = decode(self, reader, upload.data)
        return Again((upload, "slow")) if result is None else result

    def _for_device(self, upload: Upload, model: ModelInfo) -> Payload | None:
        prepared = prepare_for_device(upload.data, self._recipe(), model.intake, self._settings.max_pixels)
        return self._payload(upload, prepared, model) if prepared else None

    def _payload(self, upload: Upload, prepared: Prepared, model: ModelInfo) -> Payload:
        picture, context = prepared.picture, (upload, prepared.geometry, self._options)
        key = "photos", picture.input_size, picture.is_large
        detail = model.task.needed_outputs(self._options), model.task.cutoff(self._options)
        return Payload(key, 1, detail, picture.parts(), context)


class _OnePhotoJob(PhotoJob):
    """Takes one image and no options. It refuses a model that takes no images before the upload."""

    what: ClassVar[str]

    def __init__(self, served: ServedModel, find_files: FindFiles) -> None:
        super().__init__(served, find_files, None)
        self._recipe()

    def split(self, body: object) -> list[Piece]:
        pieces = super().split(body)
        if len(pieces) > 1:
            raise InputError(f"{self.what} takes one image, not {len(pieces)}")
        return pieces


class TraceJob(_OnePhotoJob):
    """Runs one photo a step at a time."""

    what = "a trace"

    @staticmethod
    def finish(model: ModelInfo, content: Any, pieces: Sequence[tuple[int, Any]]) -> Sequence[Any]:
        ((_, upload),) = pieces
        return [content if content.steps else Again((upload, None))]  # no steps: the device gave up on a JPEG

    def _payload(self, upload: Upload, prepared: Prepared, model: ModelInfo) -> Payload:
        return Payload(("trace",), 1, prepared.geometry, prepared.picture.parts(), upload)


class PreviewJob(_OnePhotoJob):
    """Decodes one photo on the host, for a client to show. It reaches no engine."""

    what = "a preview"

    def prepare_at_once(self, body: object, model: ModelInfo) -> None:
        return None

    def prepare(self, piece: Piece, model: ModelInfo) -> Again | Finished:
        jpeg = self._on_host(piece, preview)
        if isinstance(jpeg, Again):
            return jpeg
        self.expect_reply(len(jpeg))
        return Finished(jpeg)


@lru_cache(64)
def _result_bytes(task: Task[Any, Any], options: Hashable) -> int:
    return task.result_bytes(options)
