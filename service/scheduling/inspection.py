"""The jobs that look inside a model: for an explanation, or for layers' outputs beside an answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from convserve.engine.graph import find_layer
from convserve.engine.pictures import Intake
from convserve.models.images.photos import Prepared
from convserve.models.tasks.explanation import ExplainOptions
from convserve.models.tasks.task import NUMBER_BYTES, Result
from convserve.service.front_end.served_model import ServedModel
from convserve.service.scheduling.photos import FindFiles, PhotoJob, Upload
from convserve.service.shared.messages import LAYER, Payload, Tensors
from convserve.service.shared.model_info import ModelInfo


class _CroppedJob(PhotoJob):
    """Its photos are decoded and cropped on the host, since an inspection's graphs take tensors."""

    inspects = True

    def prepare_at_once(self, body: object, model: ModelInfo) -> None:
        return None

    def prepare(self, piece: Any, model: ModelInfo) -> Any:
        return super().prepare(piece, replace(model, intake=Intake()))


class ExplainJob(_CroppedJob):
    def __init__(self, served: ServedModel, find_files: FindFiles, question: ExplainOptions) -> None:
        super().__init__(served, find_files, None)
        task, self._question = served.model.task, question
        if question.layer is not None:
            find_layer(task.layer_sizes, question.layer)
        recipe = task.require_preprocessing()
        self._result_bytes = NUMBER_BYTES * max(map(prod, recipe.sizes or [recipe.size]))  # the finest map

    @staticmethod
    def finish(model: ModelInfo, content: Any, pieces: Sequence[tuple[int, Any]]) -> Sequence[Any]:
        ((_, (question, geometry)),) = pieces
        return [content.explanation(model.task, question.method, geometry)]

    def _payload(self, upload: Upload, prepared: Prepared, model: ModelInfo) -> Payload:
        context = self._question, prepared.geometry
        return Payload(("explain",), 1, self._question, prepared.picture.parts(), context)


@dataclass(frozen=True)
class WithActivations:
    answer: Result
    activations: Tensors

    def to_json(self) -> dict[str, Any]:
        return self.answer.to_json() | {"activations": self.activations}


class LayersJob(_CroppedJob):
    def __init__(
        self, served: ServedModel, find_files: FindFiles, options: object, layers: Sequence[str]
    ) -> None:
        super().__init__(served, find_files, options)
        sizes, self._layers = served.model.task.layer_sizes, tuple(dict.fromkeys(layers))
        self._result_bytes += NUMBER_BYTES * sum(sizes[find_layer(sizes, name)] for name in self._layers)

    @staticmethod
    def finish(model: ModelInfo, content: Any, pieces: Sequence[tuple[int, Any]]) -> Sequence[Any]:
        outputs = dict(content)
        layers = {
            name.removeprefix(LAYER): outputs.pop(name)[0] for name in content if name.startswith(LAYER)
        }
        (answer,) = PhotoJob.finish(model, outputs, pieces)
        return [answer if isinstance(answer, Exception) else WithActivations(answer, layers)]

    def _payload(self, upload: Upload, prepared: Prepared, model: ModelInfo) -> Payload:
        payload = super()._payload(upload, prepared, model)
        return payload._replace(key=("layers",), detail=(payload.detail, self._layers))
