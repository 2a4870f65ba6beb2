"""Finds one of torchvision's architectures by name, and loads weights with any number of classes into it."""

import difflib
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torchvision import models

from convserve.engine.errors import ModelError, require
from convserve.models.convert.fitting import load_weights
from convserve.models.convert.original import as_model_error
from convserve.models.convert.training import CheckpointContents, Tensors
from convserve.models.convert.weight_sets import COUNTERS, WeightSet, pick_weights


class Loaded(NamedTuple):
    network: torch.nn.Module
    classes: int
    chosen: WeightSet


def pretrained_version(name: str) -> Any:
    """torchvision's description of the weights that `ARCHITECTURE` or `ARCHITECTURE.TAG` names."""
    architecture, _, tag = name.partition(".")
    known = [
        each for kind in (models, models.detection, models.segmentation) for each in models.list_models(kind)
    ]
    if architecture not in known:
        near = difflib.get_close_matches(architecture, known)
        advice = f"; it has {', '.join(near)}" if near else ""
        raise ModelError(f"torchvision has no classifier, detector or segmenter {architecture!r}{advice}")
    versions = models.get_model_weights(architecture).__members__
    require((tag or "DEFAULT") in versions, f"{architecture} has no {tag!r}, but {', '.join(versions)}")
    return versions[tag or "DEFAULT"]


def load_dense_model(
    architecture: str,
    contents: CheckpointContents,
    wanted: str | None,
    build: Callable[[int, Tensors], torch.nn.Module],
    auxiliary: Sequence[str] = (),
) -> Loaded:
    """A detector or segmenter. `build` takes the number of classes, and the weights if they are known yet."""
    with as_model_error(f"torchvision cannot build {architecture}"):
        network = build(1, {})
        layers = dict(network.named_modules())
        *_, head = (key for key, layer in layers.items() if _scores_classes(key, layer))
        chosen = pick_weights(contents, network, [head], wanted, auxiliary)
        weights = chosen.weights
        # A head has a row for each class, or one for each class and anchor.
        classes = max(len(weights.get(f"{head}.bias", ())) // len(layers[head].bias), 1)
        network = build(classes, weights)
    with suppress(
        RuntimeError
    ):  # torchvision renames the keys of older checkpoints, such as its published ones
        network.load_state_dict(dict(weights))
        weights = {key: x for key, x in network.state_dict().items() if not key.endswith(COUNTERS)}
    load_weights(network, weights, f"torchvision's {architecture}")
    return Loaded(network.eval(), classes, chosen)


def _scores_classes(key: str, layer: torch.nn.Module) -> bool:
    return isinstance(layer, torch.nn.Conv2d | torch.nn.Linear) and ("classifi" in key or "cls_score" in key)


def pretrained_labels(version: Any, classes: int) -> list[str] | None:
    """COCO's or VOC's names, if there are as many classes. Two classes are too common to mean "person"."""
    names: list[str] = version.meta["categories"]
    return names if len(names) == classes > 2 else None
