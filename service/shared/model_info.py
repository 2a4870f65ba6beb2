"""What a front end knows of a loaded model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from convserve.engine.backend import Precision
from convserve.engine.ops import Shape
from convserve.engine.pictures import Intake
from convserve.models.images.preprocessing import Preprocessing
from convserve.models.runner import Runner
from convserve.models.tasks.task import Task
from convserve.service.scheduling.fingerprint import fingerprint


@dataclass(frozen=True)
class ModelInfo:
    """A model on one device, without its graph or weights, so that it pickles small."""

    name: str
    format: str
    architecture: str | None
    preprocessing: Preprocessing | None
    labels: tuple[str, ...] | None
    inputs: Mapping[str, Shape]
    outputs: Mapping[str, Shape]
    task: Task[Any, Any]
    device: str
    precision: Precision
    max_batch_size: int
    lanes: int
    intake: Intake
    fingerprint: str

    @classmethod
    def of(cls, model: Runner) -> Self:
        """Reads every weight, so call it off the event loop."""
        checkpoint, backend = model.checkpoint, model.backend
        return cls(
            model.name,
            checkpoint.format,
            checkpoint.architecture,
            checkpoint.preprocessing,
            checkpoint.labels,
            dict(checkpoint.input_shapes),
            dict(checkpoint.output_shapes),
            model.task,
            model.device,
            model.precision,
            backend.max_batch_size,
            backend.lanes,
            backend.intake,
            fingerprint(checkpoint),
        )
