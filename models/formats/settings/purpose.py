"""Works out what an exported network is for: its task, the output that is read, and that output's labels."""

from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any, get_args

from convserve.engine.errors import require
from convserve.engine.selections import SPOILT
from convserve.models.checkpoint import Checkpoint, Scores, TaskName, vector_length
from convserve.models.formats.labels import count_labels, read_labels
from convserve.models.formats.settings import detectors
from convserve.models.formats.settings.endings import final_function, is_normalized, is_probability
from convserve.models.formats.settings.ultralytics import Export
from convserve.models.sources.config import Config

SETTINGS = ("task", "output", "labels", "scores", *detectors.SETTINGS)

# What exporters and their users call an output.
_CLASS_NAMES = ("logits", "pred_logits", "probabilities", "probs", "scores")
_POOLED_NAMES = ("image_embeds", "pooler_output")
_EMBEDDING_NAMES = (*_POOLED_NAMES, "embedding", "embeddings", "features")


@dataclass(frozen=True)
class Files:
    """What is written about a model, beside it and in it."""

    own: Config
    """Our settings file."""
    labelling: Config
    """Whichever has the labels."""
    folder: Path
    export: Export

    def labels(self, classes: int) -> tuple[str, ...] | None:
        return read_labels(self.labelling, "labels", classes, self.folder)

    @property
    def label_count(self) -> int:
        return count_labels(self.labelling, "labels", self.folder)


ImageSettings = dict[str, Any]
"""What a task implies of the preprocessing, in the settings file's terms. The file's own keys take precedence."""


def with_purpose(checkpoint: Checkpoint, files: Files) -> tuple[Checkpoint, ImageSettings]:
    own, export = files.own, files.export
    stated: Any = own.choice("task", export.settings.values.get("task"), get_args(TaskName))
    output = own.choice("output", _likeliest_output(checkpoint, stated, files), checkpoint.graph.outputs)
    checkpoint = replace(checkpoint, output=output, warnings=export.warnings)
    if not stated and ("layout" in own or (export.classes and len(checkpoint.output_shapes[output]) == 3)):
        stated = "detection"
    task, evident = (
        (stated, True) if stated else _likeliest_task(checkpoint, own, "labels" in files.labelling)
    )
    checkpoint = replace(checkpoint if evident else _assuming(checkpoint, "task", task, own), task=task)
    if task == "detection":
        checkpoint, implied = _detector(checkpoint, files)
    elif task == "segmentation":  # squashed, so that the whole photo gets a mask
        checkpoint, implied = _segmenter(checkpoint, files), {"crop": "squash"}
    else:
        checkpoint, implied = (
            _vector(checkpoint, files),
            {"mean": 0, "std": 1} if "task" in export.settings else {},
        )
    if "resize" in own:  # which has a default crop of its own
        implied = {key: value for key, value in implied.items() if key != "crop"}
    return checkpoint, implied if stated else {}  # a guess at the task changes no pixel


def _vector(checkpoint: Checkpoint, files: Files) -> Checkpoint:
    shape = checkpoint.graph.outputs[checkpoint.scored].shape
    if checkpoint.task == "embedding":
        return replace(checkpoint, scores="none")
    if checkpoint.task == "regression":
        require(
            vector_length(shape) > 0,
            f"its output {checkpoint.scored} has shape {list(shape)}, not [batch, values]",
        )
        return replace(checkpoint, labels=files.labels(prod(shape)), scores="none")
    scores = _scores(checkpoint, files.own, "sigmoid" if prod(shape) == 1 else "softmax")
    return replace(checkpoint, labels=files.labels(prod(shape)), scores=scores)


def _segmenter(checkpoint: Checkpoint, files: Files) -> Checkpoint:
    shape = checkpoint.graph.outputs[checkpoint.scored].shape
    channels = shape[1] if len(shape) == 4 else 1
    require(
        len(shape) in (3, 4) and channels <= SPOILT,
        f"its output {checkpoint.scored} has shape {list(shape)}, not [batch, up to {SPOILT} classes, height, width]",
    )
    return replace(
        checkpoint,
        labels=files.labels(
            2 if channels == 1 and files.label_count == 2 else channels
        ),  # the background's too
        scores=_scores(checkpoint, files.own, "sigmoid" if channels == 1 else "softmax"),
        mask_threshold=files.own.share("threshold", checkpoint.mask_threshold),
    )


def _detector(checkpoint: Checkpoint, files: Files) -> tuple[Checkpoint, ImageSettings]:
    own, export = files.own, files.export
    likeliest = (
        detectors.exported(checkpoint, export)
        or detectors.recognize(checkpoint, surely_detects=True)
        or "yolov8"
    )
    layout = detectors.LAYOUTS[own.choice("layout", likeliest, detectors.LAYOUTS)]
    if "layout" not in own and not export.classes:
        checkpoint = _assuming(checkpoint, "layout", layout, own)
    checkpoint = replace(
        checkpoint, scores=_scores(checkpoint, own, "softmax") if layout == "detr" else "none"
    )
    detector = detectors.read_detector(checkpoint, layout, own, export)
    labels = files.labels(detector.classes or files.label_count)
    return replace(checkpoint, detector=detector, labels=labels), detectors.IMAGE_SETTINGS[layout]


def _likeliest_output(checkpoint: Checkpoint, task: TaskName | None, files: Files) -> str:
    """The first, unless the names show that it is only there beside another."""
    outputs = checkpoint.graph.outputs
    first = next(iter(outputs))
    length = vector_length(outputs[first].shape)

    def named(names: tuple[str, ...]) -> str | None:
        return next((name for usual in names for name in outputs if name.lower() == usual), None)

    if task == "embedding":
        return named(_EMBEDDING_NAMES) or first
    if best := named(_CLASS_NAMES):
        if (
            first.lower() in (*_EMBEDDING_NAMES, "boxes", "pred_boxes")
            and outputs[best].shape == outputs[first].shape
        ):
            return best
        return (
            first if outputs[best].shape == outputs[first].shape or files.label_count == length > 0 else best
        )
    return named(_POOLED_NAMES) or first if task is None and not length else first


def _likeliest_task(checkpoint: Checkpoint, own: Config, labelled: bool) -> tuple[TaskName, bool]:
    """The task, and whether the files make it evident."""
    graph, name = checkpoint.graph, checkpoint.scored.lower()
    value = graph.outputs[checkpoint.scored]
    if vector_length(value.shape):
        if labelled or "scores" in own or name in _CLASS_NAMES or is_probability(graph, value):
            return "classification", True
        if name in _EMBEDDING_NAMES or is_normalized(graph, value):
            return "embedding", False
        return "classification", False
    if detectors.recognize(checkpoint, surely_detects=False):
        return "detection", False
    if len(value.shape) == 4 and value.shape[1] <= SPOILT:
        return "segmentation", False
    return "classification", True  # which refuses photos, and says why


def _assuming(checkpoint: Checkpoint, key: str, value: str, own: Config) -> Checkpoint:
    shape = ", ".join(map(str, checkpoint.graph.outputs[checkpoint.scored].shape[1:]))
    warning = (
        f"its {key} was assumed to be {value}, from its output {checkpoint.scored} of shape [batch, {shape}]: "
        f'to confirm or change that, set "{key}" in {own.where}'
    )
    return replace(checkpoint, warnings=(*checkpoint.warnings, warning))


def _scores(checkpoint: Checkpoint, own: Config, usual: Scores) -> Scores:
    graph, value = checkpoint.graph, checkpoint.graph.outputs[checkpoint.scored]
    wanted = own.choice("scores", "none" if is_probability(graph, value) else usual, get_args(Scores))
    if (applied := final_function(graph, value)) and wanted not in (applied, "none"):
        own.refuse("scores", f"{applied}, in which the model itself ends")
    return "none" if applied else wanted
