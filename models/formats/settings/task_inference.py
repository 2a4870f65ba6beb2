"""Works out an exported network's task, its main output, and that output's labels."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any, get_args

from convserve.engine.cut import OPEN
from convserve.engine.errors import require
from convserve.models.checkpoint import Checkpoint, Scores, TaskName, vector_length
from convserve.models.detector import Layout
from convserve.models.formats.labels import count_labels, read_classes, read_labels
from convserve.models.formats.settings import (
    detectors,
    final_detections,
    images,
    layout_recognition,
    segmenters,
    text,
)
from convserve.models.formats.settings.ambiguous import AmbiguousOutput
from convserve.models.formats.settings.coarse_scores import RuinedScores, check_score_steps
from convserve.models.formats.settings.endings import OutputRange, final_function, is_normalized
from convserve.models.formats.settings.ultralytics import LETTERBOX, UltralyticsMetadata
from convserve.models.sources.config import Config
from convserve.models.tensors import ANY_FLOATS

SETTINGS = (
    "task",
    "output",
    "labels",
    "scores",
    *detectors.SETTINGS,
    *segmenters.SETTINGS,
    *images.SETTINGS,
    *text.SETTINGS,
)

# What exporters and their users call an output.
_CLASS_NAMES = ("logits", "pred_logits", "probabilities", "probs", "scores")
_POOLED_NAMES = ("image_embeds", "pooler_output")
_EMBEDDING_NAMES = (*_POOLED_NAMES, "embedding", "embeddings", "features")


@dataclass(frozen=True)
class ModelDescription:
    """What the model's metadata and the files beside it say about it."""

    own: Config
    """Our settings file."""
    label_source: Config
    """The settings that hold the labels: ours, PaddleClas's or the file's metadata."""
    folder: Path
    export: UltralyticsMetadata
    describe_images: bool
    """Whether they say how photos are prepared."""

    def labels(self, classes: int) -> tuple[str, ...] | None:
        return read_labels(self.label_source, "labels", classes, self.folder)

    @cached_property
    def label_count(self) -> int:
        return count_labels(self.label_source, "labels", self.folder)


ImageSettings = dict[str, Any]
"""What a task implies of the preprocessing, in the settings file's terms. The file's own keys take precedence."""
_WHOLE_PHOTO: ImageSettings = {"crop": "squash"}
"""The default for masks and images, so that no part of a photo is cropped away and left without an answer."""


def with_task(checkpoint: Checkpoint, files: ModelDescription) -> tuple[Checkpoint, ImageSettings | None]:
    """The checkpoint with its task, and the image settings that the task implies.

    What the files don't say is found by running the model. If the output's meaning is still ambiguous, the model
    refuses photos. The image settings are None for a detector of unknown layout, whose preprocessing is unknown too.
    """
    own, export = files.own, files.export
    task: Any = own.choice("task", export.settings.values.get("task"), get_args(TaskName))
    output = own.choice("output", _likeliest_output(checkpoint, task, files), checkpoint.graph.outputs)
    checkpoint = replace(checkpoint, output=output)
    if not task and ("layout" in own or (export.classes and len(checkpoint.output_shapes[output]) == 3)):
        task = "detection"
    implied: ImageSettings | None
    try:
        if checkpoint.declared and checkpoint.declared.outputs.get(output, ANY_FLOATS).dtype.kind == "O":
            raise AmbiguousOutput("holds strings", '"output" with the name of one that holds scores')
        checkpoint, implied = _for_task(checkpoint, task, files) if task else _without_task(checkpoint, files)
    except AmbiguousOutput as ambiguity:
        why = f"{_the_output(checkpoint)} {ambiguity.problem}: in {own.where}, add {ambiguity.remedy}"
        checkpoint, implied = _without_predictions(checkpoint, task, files, why)
    except RuinedScores as ruined:
        checkpoint, implied = _without_predictions(checkpoint, task, files, str(ruined))
    if implied and "resize" in own:  # `resize` has its own default crop
        implied = {key: value for key, value in implied.items() if key != "crop"}
    return checkpoint, implied


def _without_predictions(
    checkpoint: Checkpoint, task: TaskName | None, files: ModelDescription, why: str
) -> tuple[Checkpoint, ImageSettings | None]:
    """Marks a checkpoint whose output cannot be read, so that `predict` refuses photos.

    /v2 still returns its raw outputs for a photo, which is prepared as the stated task or layout implies.
    """
    own = files.own
    classes = vector_length(checkpoint.main_output_shape)
    labels = files.labels(classes) if classes else None  # for /v2's classification extension
    checkpoint = replace(checkpoint, labels=labels, why_no_predictions=why, warnings=(why,))
    if task != "detection":
        return checkpoint, _WHOLE_PHOTO if task in ("segmentation", "image") else {}
    if layout := _named_layout(own) if "layout" in own else detectors.exported(checkpoint, files.export):
        return checkpoint, detectors.IMAGE_SETTINGS[layout]
    return replace(checkpoint, why_no_images=why), None


def _for_task(
    checkpoint: Checkpoint, task: TaskName, files: ModelDescription
) -> tuple[Checkpoint, ImageSettings]:
    checkpoint = replace(checkpoint, task=task)
    if task == "detection":
        return _detector(checkpoint, files)
    if task == "segmentation":
        return _segmenter(checkpoint, files), LETTERBOX if files.export.classes else _WHOLE_PHOTO
    if task == "image":
        return _image(checkpoint, files)
    if task == "text":
        return _recognizer(checkpoint, files), {}
    implied = files.export.classifier_image_settings(checkpoint.graph.inputs[0].shape)
    return _vector(checkpoint, files), implied


def _without_task(checkpoint: Checkpoint, files: ModelDescription) -> tuple[Checkpoint, ImageSettings]:
    shape, own = checkpoint.main_output_shape, files.own
    if vector_length(shape):
        return _vector_without_task(checkpoint, files), {}
    if not files.describe_images:  # it takes only tensors, so nothing reads its output
        return checkpoint, {}
    if final_detections.are_given(checkpoint):
        return _for_task(checkpoint, "detection", files)
    if "character" in checkpoint.metadata and len(shape) == 3:
        raise AmbiguousOutput("seems to score the characters of a line of text", '"task": "text"')
    if images.is_evident(checkpoint, own) and not files.label_count:
        return _for_task(checkpoint, "image", files)
    is_map = shape[1:] == checkpoint.graph.inputs[0].shape[2:]
    if len(shape) == 3 and not is_map and not any(key in own for key in segmenters.SETTINGS):
        return _for_task(checkpoint, "detection", files)
    if len(shape) == 4 and segmenters.is_evident(checkpoint, own, files.label_count):
        return _segmenter(replace(checkpoint, task="segmentation"), files), {}
    raise AmbiguousOutput(
        "may hold the classes of pixels, or something else, such as depths or colours",
        '"task": "segmentation" if it holds classes, or "task": "image" for depths, mattes and colours',
    )


def _vector_without_task(checkpoint: Checkpoint, files: ModelDescription) -> Checkpoint:
    graph, name = checkpoint.graph, checkpoint.main_output.lower()
    if "labels" in files.label_source or "scores" in files.own or name in _CLASS_NAMES:
        return _vector(checkpoint, files)
    value = graph.outputs[checkpoint.main_output]
    if is_normalized(graph, value) or (name in _EMBEDDING_NAMES and not final_function(graph, value)):
        checkpoint = replace(checkpoint, task="embedding")
    checkpoint = _vector(checkpoint, files)
    if checkpoint.task == "classification" and checkpoint.scores == "none":  # it gives probabilities
        return checkpoint
    warning = (
        f"its task was assumed to be {checkpoint.task}, from {_the_output(checkpoint)}: "
        f'to confirm or change that, set "task" in {files.own.where}'
    )
    return replace(checkpoint, warnings=(*checkpoint.warnings, warning))


def _vector(checkpoint: Checkpoint, files: ModelDescription) -> Checkpoint:
    shape = checkpoint.main_output_shape
    if checkpoint.task == "embedding":
        return replace(checkpoint, scores="none")
    if checkpoint.task == "regression":
        require(
            vector_length(shape) > 0,
            f"its output {checkpoint.main_output} has shape {list(shape)}, not [batch, values]",
        )
        return replace(checkpoint, labels=files.labels(prod(shape)), scores="none")
    if not vector_length(shape):  # the task refuses photos, and says why
        return checkpoint
    scores = _scores(checkpoint, files.own, "sigmoid" if prod(shape) == 1 else "softmax")
    named = read_classes(files.label_source, "labels", prod(shape), files.folder)
    labels, ids = tuple(each.label for each in named), tuple(each.id for each in named)
    return replace(checkpoint, labels=labels or None, class_ids=ids if any(ids) else (), scores=scores)


def _image(checkpoint: Checkpoint, files: ModelDescription) -> tuple[Checkpoint, ImageSettings]:
    checkpoint = images.read_image_output(checkpoint, files.own.with_defaults(files.export.settings.values))
    if files.export.classes:
        return checkpoint, LETTERBOX | _WHOLE_PHOTO
    # A network that restores or enlarges needs the photo's own pixels. One for depth needs its size in training.
    gives_colours = checkpoint.image_output and checkpoint.image_output.channels != "L"
    return checkpoint, {"keep_shape": {}} if gives_colours else _WHOLE_PHOTO


def _segmenter(checkpoint: Checkpoint, files: ModelDescription) -> Checkpoint:
    checkpoint = segmenters.read_segmenter(checkpoint, files.own, files.export)
    if (channels := checkpoint.mask_shape[1]) > 1:  # the best class is the same with a softmax or without
        files.own.choice("scores", None, get_args(Scores))  # but a misspelt value is still refused
        return replace(checkpoint, labels=files.labels(channels))
    labels = files.labels(2 if files.label_count == 2 else 1)  # the first of two is the background's
    return replace(checkpoint, labels=labels, scores=_scores(checkpoint, files.own, "sigmoid"))


def _detector(checkpoint: Checkpoint, files: ModelDescription) -> tuple[Checkpoint, ImageSettings]:
    own, export = files.own, files.export
    layout = _named_layout(own) if "layout" in own else None
    if layout == "db":
        return _text_detector(checkpoint, files), detectors.IMAGE_SETTINGS[layout]
    if final_detections.are_given(checkpoint):
        if not layout and final_detections.is_table(checkpoint):
            layout = layout_recognition.recognize_table(checkpoint)
        checkpoint, detector = final_detections.read(replace(checkpoint, scores="none"), layout)
        assert layout
    else:
        checkpoint, layout = _with_layout(checkpoint, layout, files)
        detector = detectors.read_detector(checkpoint, layout, export)
    if "layout" in own and not export.classes:
        layout_recognition.require_fitting_values(checkpoint, detector)
    detector, labels = (
        detectors.with_settings(detector, own),
        files.labels(detector.classes or files.label_count),
    )
    return replace(checkpoint, detector=detector, labels=labels), detectors.IMAGE_SETTINGS[layout]


def _text_detector(checkpoint: Checkpoint, files: ModelDescription) -> Checkpoint:
    checkpoint, detector = text.read_text_detector(checkpoint, files.own)
    detector = detectors.with_settings(detector, files.own)
    return replace(checkpoint, detector=detector, labels=files.labels(1) or ("text",))


def _recognizer(checkpoint: Checkpoint, files: ModelDescription) -> Checkpoint:
    own, shape = files.own, checkpoint.main_output_shape
    require(
        len(shape) == 3 and OPEN not in shape and shape[2] > 1,
        f"its output {checkpoint.main_output} has shape {list(shape)}, "
        "but a text recogniser's is [batch, steps, classes]",
    )
    own.choice("scores", None, ("softmax", "none"))
    return replace(
        checkpoint,
        labels=text.read_alphabet(shape[2], files.label_source, checkpoint.metadata, files.folder, own.where),
        scores=_scores(checkpoint, own, "softmax"),
        text_threshold=own.zero_to_one("threshold", checkpoint.text_threshold),
    )


def _with_layout(
    checkpoint: Checkpoint, named: Layout | None, files: ModelDescription
) -> tuple[Checkpoint, Layout]:
    """For a detector whose output has a fixed shape: the checkpoint with its main output and scores, and its layout."""
    own, shape = files.own, checkpoint.main_output_shape
    require(
        len(shape) == 3,
        f"its output {checkpoint.main_output} has shape {list(shape)}, but a detector's has three axes",
    )
    if "output" not in own:
        checkpoint = detectors.with_scores_as_main(checkpoint, named)
    checkpoint = check_score_steps(checkpoint)  # first, since ruined scores fit no layout
    layout = (
        named
        or detectors.exported(checkpoint, files.export)
        or layout_recognition.recognize(checkpoint, own, files.label_count)
    )
    scores = _scores(checkpoint, own, "softmax") if layout == "detr" else "none"
    return replace(checkpoint, scores=scores), layout


def _named_layout(own: Config) -> Layout:
    return detectors.LAYOUTS[own.choice("layout", "", detectors.LAYOUTS)]


def _likeliest_output(checkpoint: Checkpoint, task: TaskName | None, files: ModelDescription) -> str:
    """The name of the main output: the first, unless the outputs' names show that another is meant."""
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


def _the_output(checkpoint: Checkpoint) -> str:
    sizes = ", ".join(map(str, checkpoint.main_output_shape[1:]))
    return f"its output {checkpoint.main_output} of shape [batch, {sizes}]"


def _scores(checkpoint: Checkpoint, own: Config, usual: Scores) -> Scores:
    """The function that still has to be applied to the output: `none` if it holds probabilities already."""
    graph, value = checkpoint.graph, checkpoint.graph.outputs[checkpoint.main_output]
    stated: Scores | None = own.choice("scores", None, get_args(Scores))
    applied = final_function(graph, value)
    if applied and stated not in (None, applied, "none"):
        own.refuse("scores", f"{applied}, in which the model itself ends")
    if applied or stated == "none":
        return "none"
    values = OutputRange(graph, value, class_axis=2 if checkpoint.task in ("detection", "text") else None)
    if values.adds_up_to_one or (values.is_probability and stated != "softmax"):
        return "none"
    remedy = '"scores": "none" to get its values as they are'
    if not stated and usual == "softmax" and (total := values.constant_sum):
        raise AmbiguousOutput(
            f"always adds up to {total:.3g}, so it holds neither logits nor probabilities", remedy
        )
    if not stated and checkpoint.task == "classification" and values.is_percentage:
        raise AmbiguousOutput("ranges up to 100, so it holds neither logits nor probabilities", remedy)
    return stated or usual
