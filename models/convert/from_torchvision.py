"""Builds one of torchvision's classifiers from its name."""

import difflib
import logging
from typing import Any

import torch
from torchvision import models

from convserve.engine.errors import ModelError, require
from convserve.engine.window import Pair
from convserve.models.convert.fitting import classes_of, load_weights
from convserve.models.convert.original import Original, Transform, blamed
from convserve.models.convert.training import Contents
from convserve.models.convert.weight_sets import pick_weights
from convserve.models.convert.weightless import saved_ending
from convserve.models.formats.labels import imagenet_labels

log = logging.getLogger(__name__)

_AUXILIARY = {"inception_v3": ("AuxLogits.",), "googlenet": ("aux1.", "aux2.")}
"""The classifiers that only training uses. These two networks also rescale their input, if they began pretrained."""


def torchvision_by_name(name: str, contents: Contents, size: Pair | None, wanted: str | None) -> Original:
    """`name` may have its weights' name, as in `resnet50.IMAGENET1K_V1`, which chooses the preprocessing."""
    architecture, _, tag = name.partition(".")
    if architecture not in (known := models.list_models(models)):
        near = difflib.get_close_matches(architecture, known)
        advice = f"; it has {', '.join(near)}" if near else ""
        raise ModelError(f"torchvision has no classifier {architecture!r}{advice}")
    versions = models.get_model_weights(architecture).__members__
    require((tag or "DEFAULT") in versions, f"{architecture} has no {tag!r}, but {', '.join(versions)}")
    version = versions[tag or "DEFAULT"]
    transform = _transform(version, f"torchvision's pretrained {architecture}.{version.name}", size)
    side = transform.sizes[0][0]

    arguments: dict[str, Any] = {"image_size": side} if architecture.startswith("vit_") else {}
    if architecture in _AUXILIARY:
        log.info("took %s to have been fine-tuned from pretrained weights, so transform_input is on", name)
        arguments = {"aux_logits": False, "transform_input": True, "init_weights": False}
    with blamed(f"torchvision cannot build {name}"):
        network = models.get_model(architecture, weights=None, **arguments)
    layers = network.named_modules()
    *_, head = (key for key, layer in layers if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d))
    chosen = pick_weights(contents.tensors, network, [head], wanted, _AUXILIARY.get(architecture, ()))
    weights = chosen.weights
    classes = classes_of(weights, [head]) or 1000
    if classes != 1000:
        network = models.get_model(architecture, weights=None, num_classes=classes, **arguments)
    load_weights(network, weights, f"torchvision's {architecture}")
    settings = {
        "task": "classification",
        "scores": saved_ending(contents, chosen, network) or ("sigmoid" if classes == 1 else "softmax"),
        "labels": imagenet_labels() if classes == 1000 else None,
    }
    return Original(network, transform, settings, classes)


def _transform(version: models.Weights, source: str, size: Pair | None) -> Transform:
    """That of pretrained weights. At another size, it crops away the same share of a photo."""
    preset = version.transforms()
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
    square = version.transforms(crop_size=height, resize_size=resized[0])
    return Transform(settings, source, square if height == width else None)
