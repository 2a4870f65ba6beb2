"""Finds out which library a SOURCE is from, and builds the model with it. Only that library is imported."""

import json
import logging
import os
from functools import partial
from pathlib import Path
from typing import Any

from convserve.engine.errors import ModelError, require
from convserve.engine.window import Pair
from convserve.models.checkpoint import InputSize, require_channels
from convserve.models.convert.class_names import class_names
from convserve.models.convert.original import USE_EXPORT, Original
from convserve.models.convert.preprocess_flag import PreprocessFlag, ask_for_flag
from convserve.models.convert.tags import read_tags
from convserve.models.convert.training import Tensors, contents_of, labels_in, read_saved
from convserve.models.convert.weightless import UNKNOWN_ENDING
from convserve.models.formats.labels import read_labels_file
from convserve.models.formats.readers import open_model_files
from convserve.models.formats.transformers_classes import require_convertible
from convserve.models.sources.changes import Watch, unchanged
from convserve.models.sources.config import Config
from convserve.models.sources.model_files import ModelFiles
from convserve.models.sources.pickles import USE_REPOSITORY, pickled_by
from convserve.models.sources.weights import ARCH_EXAMPLES, weight_files

log = logging.getLogger(__name__)


def read_original(
    source: str,
    arch: str | None = None,
    *,
    input_size: InputSize | None = None,
    weights: str | None = None,
    preprocess: str | None = None,
    labels: Path | None = None,
    template: str | None = None,
    pickles: bool = True,
) -> Original:
    """The model that a hub id or a folder describes, or `arch` with the weights in a file.

    Args:
        arch: `timm/NAME` or `torchvision/NAME`.
        weights: which set to take, of a checkpoint that has several.
        preprocess: `pretrained`, `stretch`, `crop` or a settings file, in place of what the source records.
        labels: a file of the classes' names, in place of the source's own.
        template: for CLIP or SigLIP, the sentence into which each label is put.
        pickles: whether a hub id's or folder's pytorch_model.bin may stand in for safetensors.
    """
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (never raises)
    flag = PreprocessFlag(preprocess)
    size = input_size[1:] if input_size else flag.size
    saved = None
    if pickles and (pickler := pickled_by(path)):
        require(pickler == "ultralytics", USE_REPOSITORY)
        require(
            not (arch or weights or preprocess),
            "it is Ultralytics' checkpoint, which describes itself: leave out --arch, --weights and --preprocess",
        )
        from convserve.models.convert.from_ultralytics import ultralytics_original

        with unchanged(path):
            original = ultralytics_original(path, size)
    elif arch:
        require(path.is_file(), "--arch goes with a file of weights, and there is no such file")
        with unchanged(path):
            saved = read_saved(path)
        original = _by_name(arch, path, saved, size, weights, flag)
    else:
        with unchanged() as watch:
            original = _by_config(source, path, size, weights, labels, template, pickles, watch)
    require_channels(input_size, original.channels)
    original = flag.applied_to(original)
    if labels:
        require(original.classes > 0, "it has no classifier, so it takes no --labels")
        return original.with_settings(labels=read_labels_file(labels, original.classes))
    if "labels" in flag.settings or not (found := labels_in(saved)):
        return original
    key, names = found
    if not original.classes:
        log.warning("left out its %s, as a model without a classifier gives embeddings", key)
        return original
    try:
        return original.with_settings(labels=class_names(names, original.classes, f"its {key}"))
    except ModelError as error:
        raise ModelError(f"{error}: add --labels FILE") from None


def _by_config(
    source: str,
    path: Path,
    size: Pair | None,
    weights: str | None,
    labels: Path | None,
    template: str | None,
    pickles: bool,
    watch: Watch,
) -> Original:
    described = path.name == "config.json" or (
        path.suffix.lower() == ".safetensors" and path.with_name("config.json").exists()
    )
    require(
        described or not path.is_file(), f"weights alone don't tell the architecture: add {ARCH_EXAMPLES}"
    )
    model_files = open_model_files(source)
    watch(config_file := model_files.fetch("config.json"))
    config = Config.read(config_file)
    if "architecture" in config:
        from convserve.models.convert.from_timm import timm_by_config

        return timm_by_config(config, _tensors(model_files, pickles, watch), size, weights)
    require(
        "model_type" in config, "config.json has neither timm's `architecture` nor transformers' `model_type`"
    )
    watch(processor := require_convertible(model_files, config, size))
    tags = read_tags(config, labels, template)
    from convserve.models.convert.from_transformers import transformers_by_config

    read_tensors = partial(_tensors, model_files, pickles, watch)
    return transformers_by_config(model_files, config, processor, read_tensors, size, tags)


def _by_name(
    arch: str, path: Path, saved: Any, size: Pair | None, weights: str | None, flag: PreprocessFlag
) -> Original:
    library, _, name = arch.partition("/")
    recorded = None
    if library == "timm":
        from convserve.models.convert.from_timm import timm_by_name
        from convserve.models.convert.timm_args import find_run

        run = find_run(saved, path, name)
        recorded = run.preprocessing(name) if run and not flag.given else None
        arguments = run.model_arguments if run else {}
        original = timm_by_name(name, contents_of(saved), size, weights, arguments, recorded)
        if run and run.is_multilabel and original.classes:
            original = original.with_settings(scores="sigmoid")
    else:
        require(library == "torchvision", f"{arch!r} is not like {ARCH_EXAMPLES}")
        if dense := _dense_torchvision_model(name, saved, size, weights, flag):
            return dense
        from convserve.models.convert.from_torchvision import reference_arguments, torchvision_by_name

        recorded = reference_arguments(saved)
        original = torchvision_by_name(
            name, contents_of(saved), size, weights, recorded, as_recorded=not flag.given
        )
    if not (flag.given or recorded):
        raise ModelError(ask_for_flag(original))
    if original.settings.get("scores") == UNKNOWN_ENDING and "scores" not in flag.settings:
        settings = flag.applied_to(original).transform.settings | {"scores": "sigmoid"}
        example = json.dumps({key: value for key, value in settings.items() if value is not None})
        raise ModelError(
            "a layer without weights may follow its classifier, and a state dict doesn't say which. For a Sigmoid, "
            f"give --preprocess a settings file with {example}. For a Softmax, a LogSoftmax or no activation, put "
            f'"softmax" there. For any other, {USE_EXPORT}'
        )
    return original


def _dense_torchvision_model(
    name: str, saved: Any, size: Pair | None, weights: str | None, flag: PreprocessFlag
) -> Original | None:
    """The named detector or segmenter. None if the name is of neither."""
    from torchvision import models

    from convserve.models.convert.from_torchvision_detectors import detector_by_name
    from convserve.models.convert.from_torchvision_segmenters import ask_for_preprocessing, segmenter_by_name

    architecture = name.partition(".")[0]
    if architecture in models.list_models(models.detection):
        require(
            not flag.replaces_transform,
            "a detector of torchvision's prepares its own photos: leave out --preprocess",
        )
        return detector_by_name(name, contents_of(saved), size, weights)
    if architecture not in models.list_models(models.segmentation):
        return None
    original = segmenter_by_name(name, contents_of(saved), size, weights)
    require(flag.given, ask_for_preprocessing(original))
    return original


def _tensors(model_files: ModelFiles, pickles: bool, watch: Watch) -> Tensors:
    try:
        files = weight_files(model_files)
    except ModelError:
        if not (pickles and (pickle := model_files.find("pytorch_model.bin"))):
            raise
        files = [pickle]
    require(
        pickles or all(file.suffix.lower() == ".safetensors" for file in files),
        "its shards are not safetensors",
    )
    for file in files:
        watch(file)
    return {name: tensor for file in files for name, tensor in contents_of(read_saved(file)).tensors.items()}
