"""Builds one of torchvision's classifiers from its name."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torchvision import models
from torchvision.transforms import InterpolationMode

from convserve.engine.window import Pair
from convserve.models.convert.fitting import classes_of, load_weights
from convserve.models.convert.original import Original, Transform, as_model_error
from convserve.models.convert.torchvision_weights import pretrained_version
from convserve.models.convert.training import CheckpointContents, script_arguments
from convserve.models.convert.weight_sets import pick_weights
from convserve.models.convert.weightless import saved_ending
from convserve.models.formats.labels import imagenet_labels
from convserve.models.sources.config import Config

log = logging.getLogger(__name__)

_AUXILIARY = {"inception_v3": ("AuxLogits.",), "googlenet": ("aux1.", "aux2.")}
"""The auxiliary heads, which only training uses. These two networks also rescale their input if pretrained."""
_REFERENCE_KEYS = ("val_resize_size", "val_crop_size", "interpolation")
_REFERENCE_STATISTICS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
"""The reference script has no arguments for these."""


def reference_arguments(saved: Any) -> Config | None:
    """The arguments of torchvision's references/classification/train.py, if that script wrote the checkpoint."""
    args = script_arguments(saved) or {}
    # only a modified script has a mean
    if not all(args.get(key) for key in _REFERENCE_KEYS) or "mean" in args:
        return None
    return Config(args, "the arguments that torchvision's train.py saved in it")


def torchvision_by_name(
    name: str,
    contents: CheckpointContents,
    size: Pair | None,
    wanted: str | None,
    args: Config | None,
    as_recorded: bool,
) -> Original:
    """Builds the named torchvision architecture, and loads a checkpoint's weights into it.

    Args:
        name: may have its weights' name, as in `resnet50.IMAGENET1K_V1`, which chooses the preprocessing.
        args: the checkpoint's `reference_arguments`.
        as_recorded: whether to take the preprocessing from those, in place of the pretrained weights'.
    """
    architecture, version = name.partition(".")[0], pretrained_version(name)
    if args and as_recorded:
        transform = _transform(partial(version.transforms, **_validation(args)), args.where, size)
    else:
        transform = _transform(
            version.transforms, f"torchvision's pretrained {architecture}.{version.name}", size
        )
    side = transform.sizes[0][0]

    arguments: dict[str, Any] = {"image_size": side} if architecture.startswith("vit_") else {}
    if architecture in _AUXILIARY:
        arguments = {"aux_logits": False, "init_weights": False}
    with as_model_error(f"torchvision cannot build {name}"):
        network = models.get_model(architecture, weights=None, **arguments)
    layers = network.named_modules()
    *_, head = (key for key, layer in layers if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d))
    chosen = pick_weights(contents, network, [head], wanted, _AUXILIARY.get(architecture, ()))
    weights = chosen.weights
    classes = classes_of(weights, [head]) or 1000
    if classes != 1000:
        network = models.get_model(architecture, weights=None, num_classes=classes, **arguments)
    load_weights(network, weights, f"torchvision's {architecture}")
    if architecture in _AUXILIARY:
        network.transform_input = _transforms_input(contents.attributes.get(chosen.prefix[:-1], {}), args)
    settings = {
        "task": "classification",
        "scores": saved_ending(contents, chosen, network) or ("sigmoid" if classes == 1 else "softmax"),
        "labels": imagenet_labels() if classes == 1000 else None,
    }
    return Original(network, transform, settings, classes)


def _transforms_input(pickled: Mapping[str, Any], args: Config | None) -> bool:
    """Whether a GoogLeNet or an Inception rescales its input, as torchvision's pretrained ones do."""
    if "transform_input" in pickled:
        return bool(pickled["transform_input"])
    if args:
        return bool(args.values.get("weights") or args.values.get("pretrained"))
    log.info("assumed that it was fine-tuned from pretrained weights, so transform_input is on")
    return True


def _validation(args: Config) -> dict[str, Any]:
    """The reference script's validation transform, as arguments for a pretrained weights' `transforms` preset."""
    interpolation = args.choice("interpolation", "bilinear", ("nearest", "bilinear", "bicubic"))
    return {
        "resize_size": args.count("val_resize_size", 1),
        "crop_size": args.count("val_crop_size", 1),
        "interpolation": InterpolationMode(interpolation),
        **_REFERENCE_STATISTICS,
    }


def _transform(make_preset: Callable[..., Any], source: str, size: Pair | None) -> Transform:
    """The preset's resize and centre crop. At another input size, it crops away the same fraction of a photo."""
    preset = make_preset()
    (side,), (resize,) = preset.crop_size, preset.resize_size
    height, width = size or (side, side)
    resized = [resize * height // side, resize * width // side]
    settings = {
        "size": [height, width],
        "resize": resized,
        "crop": "center",
        "interpolation": preset.interpolation.value,
        "mean": preset.mean,
        "std": preset.std,
    }
    square = make_preset(crop_size=height, resize_size=resized[0])
    return Transform(settings, source, square if height == width else None)
