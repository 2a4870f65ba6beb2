"""`convserve.export`. Importing this module imports no torch; calling the function does."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from convserve.engine.errors import InputError, ModelError, require
from convserve.models.checkpoint import Scores, TaskName
from convserve.models.convert.class_names import class_names
from convserve.models.formats.converted import require_ready_to_convert
from convserve.models.formats.labels import read_labels_file

if TYPE_CHECKING:
    import torch

    from convserve.models.convert.original import Original
    from convserve.models.convert.report import Report

log = logging.getLogger(__name__)

Labels = Iterable[str] | Mapping[Any, Any] | str | PathLike[str]


def export(
    module: torch.nn.Module,
    transform: Callable[..., Any],
    output: str | PathLike[str],
    *,
    labels: Labels | None = None,
    task: TaskName | None = None,
    scores: Scores | None = None,
    force: bool = False,
) -> Report:
    """Writes a live PyTorch model and its transform as a folder that serves without PyTorch.

    Nothing is written unless the result matches `module(transform(photo)[None])` on test pictures of several
    shapes. The work is done on a copy of the module. Printing the result says what was chosen and compared.

    Args:
        module: a model with any head, which takes a batch of images.
        transform: the one that validation uses: torchvision's or timm's, or a transformers image processor.
        output: a new or empty folder.
        labels: the classes' names: a sequence, names by index, indices by name, or the path of a file of them.
        task: what the outputs are for. By default, a vector that comes from a linear layer means classification.
        scores: how logits become scores, which is by softmax unless there is only one. A multi-label head that gives
            logits needs "sigmoid". A module that ends in its own sigmoid or softmax needs nothing.
        force: whether to write into a folder that isn't empty, and replace the model there.

    Raises:
        ModelError: if the model or a step of the transform cannot be reproduced.
        InputError: if an argument is not valid, or the folder is not empty.
    """
    tasks = [name for name in get_args(TaskName) if name != "text"]  # whose input's width must stay open
    for name, value, options in (("task", task, tasks), ("scores", scores, get_args(Scores))):
        if value is not None and value not in options:
            raise InputError(f"{name} is {value!r}, not one of {', '.join(options)}")
    folder = Path(output).expanduser()
    try:
        require_ready_to_convert(folder, force)
    except InputError as error:
        raise InputError(str(error).replace("add --force", "pass force=True")) from None
    from convserve.models.convert.export import export as write_folder
    from convserve.models.convert.from_module import module_original

    try:
        original = module_original(module, transform, task, labelled=labels is not None or scores is not None)
        if labels is not None:
            original = original.with_settings(labels=_names(labels, original))
        report = write_folder(original.with_settings(scores=scores) if scores else original, folder, force)
    except ModelError as error:
        raise ModelError(f"cannot export {type(module).__name__}: {error}") from error.__cause__
    log.info("%s", report)
    return report


def _names(labels: Labels, original: Original) -> Iterable[str]:
    from convserve.models.convert.training import without_numpy

    require(original.classes > 0, "it gives embeddings, so it takes no labels")
    if isinstance(labels, str | PathLike):
        return read_labels_file(Path(labels), original.classes)
    require(isinstance(labels, Iterable), f"labels is {labels!r}, not the classes' names")
    require(not isinstance(labels, set | frozenset), "labels is a set, which has no order: pass a list")
    names = without_numpy(labels if isinstance(labels, Mapping) else list(labels))
    is_binary_mask = original.settings["task"] == "segmentation" and original.classes == 1
    return class_names(names, 2 if is_binary_mask and len(names) == 2 else original.classes, "labels")
