"""Builds a timm model, from its name or from the config.json that timm saves."""

import difflib
from typing import Any

import timm
import timm.data
import torch

from convserve.engine.errors import ModelError, require
from convserve.engine.window import Pair
from convserve.models.convert.fitting import classes_of, load_weights
from convserve.models.convert.original import Original, Transform, as_model_error
from convserve.models.convert.training import CheckpointContents, Tensors, without_numpy
from convserve.models.convert.weight_sets import pick_weights
from convserve.models.convert.weightless import Ending, saved_ending
from convserve.models.formats.decode_settings import stated_decode_settings
from convserve.models.formats.labels import read_scores, read_task
from convserve.models.formats.timm import pretrained_section, timm_labels, timm_preprocessing
from convserve.models.images.preprocessing import FITS
from convserve.models.sources.config import Config

_PREPROCESSING = ("input_size", "crop_pct", "crop_mode", "interpolation", "mean", "std")


def timm_by_name(
    name: str,
    contents: CheckpointContents,
    size: Pair | None,
    wanted: str | None,
    arguments: dict[str, Any],
    recorded: Config | None,
) -> Original:
    """Builds the named timm architecture, and loads a checkpoint's weights into it.

    Args:
        name: may have a tag, as in `resnet50.a1_in1k`, which chooses the pretrained weights' preprocessing.
        size: the height and width that it was trained at.
        arguments: for `timm.create_model`.
        recorded: the preprocessing of training, as a `pretrained_cfg`, to take in place of the pretrained weights'.
    """
    _require_known(name)
    with as_model_error(f"timm has no {name}"):
        pretrained = timm.models.get_pretrained_cfg(name)
    trained_size = size or (recorded and recorded.counts("input_size", (3, 224, 224))[1:])
    if trained_size and pretrained and pretrained.fixed_input_size:
        arguments = {"img_size": trained_size} | arguments
    network, ending = _network(name, arguments, contents, wanted)
    config = recorded or Config(preprocessing_in(network.pretrained_cfg), f"timm's pretrained {name}")
    original = _original(network, config, size)
    return original.with_settings(scores=ending) if ending else original


def timm_by_config(config: Config, tensors: Tensors, size: Pair | None, wanted: str | None) -> Original:
    name = config.text("architecture")
    _require_known(name)
    arguments = {"global_pool": config.text("global_pool")} if "global_pool" in config else {}
    network, _ = _network(
        name,
        arguments | dict(config.section("model_args").values),
        CheckpointContents(tensors, modules=[""]),
        wanted,
    )
    if size and hasattr(network, "set_input_size"):
        with as_model_error(f"timm cannot resize {name}"):
            network.set_input_size(img_size=size)
    return _original(network, config, size)


def preprocessing_in(pretrained_cfg: dict[str, Any]) -> dict[str, Any]:
    """The keys of a `pretrained_cfg` that define the evaluation transform, in config.json's form."""
    return {key: without_numpy(pretrained_cfg.get(key)) for key in _PREPROCESSING}


def _require_known(name: str) -> None:
    """Refuses unknown architectures, and names such as `hf-hub:...`, for which timm would download other files."""
    if ":" in name or not timm.is_model(name):
        near = difflib.get_close_matches(name, timm.list_models())
        advice = f"; it has {', '.join(near)}" if near else ""
        raise ModelError(f"timm {timm.__version__} has no architecture {name!r}{advice}")


def _network(
    name: str, arguments: dict[str, Any], contents: CheckpointContents, wanted: str | None
) -> tuple[torch.nn.Module, Ending | None]:
    """The network with its weights, and the function that the saved model applied to its logits, if any."""

    def create(**more: int) -> torch.nn.Module:
        with as_model_error(f"timm cannot build {name}"):
            # Passing these stops a file's `model_args` from setting them, which could make timm read a pickle.
            safe = {"pretrained": False, "checkpoint_path": None, "pretrained_cfg": None}
            return timm.create_model(name, **safe, **(arguments | more))

    network = create()
    heads, stems = (_names(network.pretrained_cfg.get(key)) for key in ("classifier", "first_conv"))
    chosen = pick_weights(contents, network, heads, wanted)
    weights = chosen.weights
    changes = {}
    if heads and (classes := classes_of(weights, heads)) != network.num_classes:
        changes["num_classes"] = classes
    stem, own = (
        each.get(f"{stems[0]}.weight") if stems else None for each in (weights, network.state_dict())
    )
    channels = arguments.get("in_chans", 3)
    if stem is not None and own is not None and stem.ndim == 4 and stem.shape[1] != own.shape[1]:
        channels = changes["in_chans"] = channels * stem.shape[1] // own.shape[1]
    network = create(**changes) if changes else network
    load_weights(network, weights, f"timm's {name}")
    network.in_chans = channels
    return network, saved_ending(contents, chosen, network)


def _names(names: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


def _original(network: torch.nn.Module, config: Config, size: Pair | None) -> Original:
    pretrained, channels, classes = pretrained_section(config), network.in_chans, network.num_classes
    require(channels in (1, 3), f"its input has {channels} channels, and an image has 1 or 3")
    height, width = size or pretrained.counts("input_size", (3, 224, 224))[1:]
    recipe = timm_preprocessing(pretrained, channels, height, width)
    crop = next(name for name, fit in FITS.items() if fit == recipe.fit)
    evaluation = timm.data.create_transform(
        (channels, height, width),
        interpolation=recipe.interpolation,
        mean=recipe.mean,
        std=recipe.std,
        crop_pct=pretrained.values.get("crop_pct"),
        crop_mode=crop,
    )
    image_settings = {
        "size": [height, width],
        "resize": list(recipe.resize),
        "crop": crop,
        "interpolation": recipe.interpolation,
        "mean": list(recipe.mean),
        "std": list(recipe.std),
        **stated_decode_settings(pretrained),
    }
    settings: dict[str, Any] = {"task": read_task(config) if classes else "embedding"}
    if classes:
        settings |= {"scores": read_scores(config, classes), "labels": timm_labels(config, classes)}
    outputs = ["logits" if classes else "embedding"]
    transform = Transform(
        image_settings, config.where, lambda image: evaluation(image.convert(recipe.channels))
    )
    return Original(network, transform, settings, classes, channels, outputs)
