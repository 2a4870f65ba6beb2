"""Builds a timm model, from its name or from the config.json that timm saves."""

import difflib
from typing import Any

import timm
import timm.data
import torch

from convserve.engine.errors import ModelError, require
from convserve.models.checkpoint import InputSize, require_channels
from convserve.models.convert.fitting import classes_of, load_weights, pick_weights
from convserve.models.convert.original import Original, blamed
from convserve.models.convert.training import Tensors
from convserve.models.formats.labels import read_scores, read_task
from convserve.models.formats.timm import pretrained_section, timm_labels, timm_preprocessing
from convserve.models.images.preprocessing import FITS
from convserve.models.sources.config import Config

_PREPROCESSING = ("input_size", "crop_pct", "crop_mode", "interpolation", "mean", "std")


def timm_by_name(name: str, tensors: Tensors, size: InputSize | None, wanted: str | None) -> Original:
    """`name` may have a tag, as in `resnet50.a1_in1k`, which chooses the preprocessing. `size` is that of training."""
    _require_known(name)
    with blamed(f"timm has no {name}"):
        pretrained = timm.models.get_pretrained_cfg(name)
    arguments = {"img_size": size[1:]} if size and pretrained and pretrained.fixed_input_size else {}
    network = _network(name, arguments, tensors, wanted)
    stated = {key: network.pretrained_cfg.get(key) for key in _PREPROCESSING}
    stated = {key: list(value) if isinstance(value, tuple) else value for key, value in stated.items()}
    return _original(network, Config({"pretrained_cfg": stated}, f"timm's {name}"), size)


def timm_by_config(config: Config, tensors: Tensors, size: InputSize | None, wanted: str | None) -> Original:
    name = config.text("architecture")
    _require_known(name)
    arguments = {"global_pool": config.text("global_pool")} if "global_pool" in config else {}
    network = _network(name, arguments | dict(config.section("model_args").values), tensors, wanted)
    if size and hasattr(network, "set_input_size"):
        with blamed(f"timm cannot resize {name}"):
            network.set_input_size(img_size=size[1:])
    return _original(network, config, size)


def _require_known(name: str) -> None:
    """Also keeps out names such as `hf-hub:...`, for which timm would fetch and read other files."""
    if ":" in name or not timm.is_model(name):
        near = difflib.get_close_matches(name, timm.list_models())
        advice = f"; it has {', '.join(near)}" if near else ""
        raise ModelError(f"timm {timm.__version__} has no architecture {name!r}{advice}")


def _network(name: str, arguments: dict[str, Any], tensors: Tensors, wanted: str | None) -> torch.nn.Module:
    def create(**more: int) -> torch.nn.Module:
        with blamed(f"timm cannot build {name}"):
            # Given here, these cannot also come from a file's `model_args`, and name a pickle to read.
            safe = {"pretrained": False, "checkpoint_path": None, "pretrained_cfg": None}
            return timm.create_model(name, **safe, **(arguments | more))

    network = create()
    heads, stems = (_names(network.pretrained_cfg.get(key)) for key in ("classifier", "first_conv"))
    weights = pick_weights(tensors, network, heads, wanted)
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
    return network


def _names(names: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


def _original(network: torch.nn.Module, config: Config, size: InputSize | None) -> Original:
    pretrained, channels, classes = pretrained_section(config), network.in_chans, network.num_classes
    require(channels in (1, 3), f"its input has {channels} channels, and an image has 1 or 3")
    require_channels(size, channels)
    _, height, width = size or pretrained.counts("input_size", (3, 224, 224))
    recipe = timm_preprocessing(pretrained, channels, height, width)
    crop = next(name for name, fit in FITS.items() if fit == recipe.fit)
    transform = timm.data.create_transform(
        (channels, height, width),
        interpolation=recipe.interpolation,
        mean=recipe.mean,
        std=recipe.std,
        crop_pct=pretrained.values.get("crop_pct"),
        crop_mode=crop,
    )
    settings: dict[str, Any] = {
        "task": read_task(config) if classes else "embedding",
        "size": [height, width],
        "resize": list(recipe.resize),
        "crop": crop,
        "interpolation": recipe.interpolation,
        "mean": list(recipe.mean),
        "std": list(recipe.std),
    }
    if classes:
        settings |= {"scores": read_scores(config, classes), "labels": timm_labels(config, classes)}
    outputs = ["logits" if classes else "embedding"]
    return Original(
        network, lambda image: transform(image.convert(recipe.channels)), settings, classes, channels, outputs
    )
