"""Finds out which library a SOURCE is from, and has it build the model. Only that library is imported."""

import os
from pathlib import Path

from convserve.engine.errors import ModelError, require
from convserve.models.checkpoint import InputSize
from convserve.models.convert.original import Original
from convserve.models.convert.training import Tensors, labels_in, read_saved, tensors_in
from convserve.models.formats import image_processor
from convserve.models.formats.readers import open_repository
from convserve.models.sources.config import Config
from convserve.models.sources.repository import Repository
from convserve.models.sources.weights import ARCH_EXAMPLES, weight_files


def read_original(
    source: str,
    arch: str | None = None,
    *,
    input_size: InputSize | None = None,
    weights: str | None = None,
    pickles: bool = True,
) -> Original:
    """The model that a hub id or a folder describes, or `arch` with the weights in a file.

    Args:
        arch: `timm/NAME` or `torchvision/NAME`.
        weights: which set to take, of a checkpoint that has several.
        pickles: whether a hub id's or folder's pytorch_model.bin may stand in for safetensors.
    """
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (never raises)
    if arch:
        require(path.is_file(), "--arch goes with a file of weights, and there is no such file")
        return _by_name(arch, path, input_size, weights)
    described = path.name == "config.json" or (
        path.suffix.lower() == ".safetensors" and path.with_name("config.json").exists()
    )
    require(
        described or not path.is_file(), f"weights alone don't tell the architecture: add {ARCH_EXAMPLES}"
    )
    repository = open_repository(source)
    config = Config.read(repository.fetch("config.json"))
    if "architecture" in config:
        from convserve.models.convert.from_timm import timm_by_config

        return timm_by_config(config, _tensors(repository, pickles), input_size, weights)
    require(
        "model_type" in config, "config.json has neither timm's `architecture` nor transformers' `model_type`"
    )
    if not (processor := repository.find(image_processor.FILE)):
        raise ModelError(
            f"it has no {image_processor.FILE}: save its image processor beside it with save_pretrained"
        )
    from convserve.models.convert.from_transformers import transformers_by_config

    return transformers_by_config(config, processor, _tensors(repository, pickles), input_size)


def _by_name(arch: str, path: Path, input_size: InputSize | None, weights: str | None) -> Original:
    library, _, name = arch.partition("/")
    if library == "timm":
        from convserve.models.convert.from_timm import timm_by_name as build
    else:
        require(library == "torchvision", f"{arch!r} is not like {ARCH_EXAMPLES}")
        from convserve.models.convert.from_torchvision import torchvision_by_name as build
    saved = read_saved(path)
    original = build(name, tensors_in(saved), input_size, weights)
    labels = labels_in(saved)
    return original.labelled(labels) if labels and len(labels) == original.classes else original


def _tensors(repository: Repository, pickles: bool) -> Tensors:
    try:
        files = weight_files(repository)
    except ModelError:
        if not (pickles and (pickle := repository.find("pytorch_model.bin"))):
            raise
        files = [pickle]
    require(
        pickles or all(file.suffix.lower() == ".safetensors" for file in files),
        "its shards are not safetensors",
    )
    return {name: tensor for file in files for name, tensor in tensors_in(read_saved(file)).items()}
