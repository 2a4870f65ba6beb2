"""Builds one of torchvision's classifiers from its name."""

import difflib
import logging
from typing import Any

import torch
from torchvision import models

from convserve.engine.errors import ModelError, require
from convserve.models.checkpoint import InputSize, require_channels
from convserve.models.convert.fitting import classes_of, load_weights, pick_weights
from convserve.models.convert.original import Original, blamed
from convserve.models.convert.training import Tensors
from convserve.models.formats.labels import imagenet_labels

log = logging.getLogger(__name__)

_AUXILIARY = {"inception_v3": ("AuxLogits.",), "googlenet": ("aux1.", "aux2.")}
"""The classifiers that only training uses. These two networks also rescale their input, if they began pretrained."""


def torchvision_by_name(name: str, tensors: Tensors, size: InputSize | None, wanted: str | None) -> Original:
    """`name` may have its weights' name, as in `resnet50.IMAGENET1K_V1`, which chooses the preprocessing."""
    architecture, _, tag = name.partition(".")
    if architecture not in (known := models.list_models(models)):
        near = difflib.get_close_matches(architecture, known)
        advice = f"; it has {', '.join(near)}" if near else ""
        raise ModelError(f"torchvision has no classifier {architecture!r}{advice}")
    versions = models.get_model_weights(architecture).__members__
    require((tag or "DEFAULT") in versions, f"{architecture} has no {tag!r}, but {', '.join(versions)}")
    version = versions[tag or "DEFAULT"]
    log.info("took the preprocessing of torchvision/%s.%s", architecture, version.name)
    require_channels(size, 3)
    transform = version.transforms()
    (side,), (resize,) = transform.crop_size, transform.resize_size
    if size:
        require(size[1] == size[2], "torchvision's classifiers take a square")
        side, resize = size[1], resize * size[1] // side
        transform = version.transforms(crop_size=side, resize_size=resize)

    arguments: dict[str, Any] = {"image_size": side} if architecture.startswith("vit_") else {}
    if architecture in _AUXILIARY:
        log.info("took %s to have been fine-tuned from pretrained weights, so transform_input is on", name)
        arguments = {"aux_logits": False, "transform_input": True, "init_weights": False}
    with blamed(f"torchvision cannot build {name}"):
        network = models.get_model(architecture, weights=None, **arguments)
    layers = network.named_modules()
    *_, head = (key for key, layer in layers if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d))
    weights = pick_weights(tensors, network, [head], wanted)
    weights = {key: x for key, x in weights.items() if not key.startswith(_AUXILIARY.get(architecture, ()))}
    classes = classes_of(weights, [head]) or 1000
    if classes != 1000:
        network = models.get_model(architecture, weights=None, num_classes=classes, **arguments)
    load_weights(network, weights, f"torchvision's {architecture}")
    settings = {
        "task": "classification",
        "size": [side, side],
        "resize": resize,
        "interpolation": transform.interpolation.value,
        "mean": transform.mean,
        "std": transform.std,
        "labels": imagenet_labels() if classes == 1000 else None,
    }
    return Original(network, transform, settings, classes)
