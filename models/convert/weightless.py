"""Checks what a saved model has besides weights, such as activations and strides, against the architecture."""

import re
from typing import Final, Literal

import torch

from convserve.engine.errors import ModelError, require
from convserve.models.convert.original import USE_EXPORT
from convserve.models.convert.training import CheckpointContents, without_numpy
from convserve.models.convert.weight_sets import LOSS, WeightSet, some_of

Ending = Literal["softmax", "sigmoid", "unknown"]
UNKNOWN_ENDING: Final = "unknown"
"""Means that a state dict suggests a layer after the classifier, but does not record its class."""

_ENDINGS: dict[str, Ending] = {"Sigmoid": "sigmoid", "Softmax": "softmax", "LogSoftmax": "softmax"}
_WITHOUT_EFFECT = re.compile(r"Identity|Flatten|Sequential|ModuleList|.*Drop.*|StochasticDepth")
"""Layers that change no value at inference. The containers are empty ones."""
_ACTIVATION = re.compile(r"(?<![a-z])(sig|sigm|sigmoid|act|activation)(?![a-z])", re.IGNORECASE)
"""Matches the attribute names that models usually give to a final activation."""
_SETTINGS = ("stride", "padding", "padding_mode", "dilation", "kernel_size", "ceil_mode", "eps", "num_heads")
"""Attributes of layers that change the outputs but cannot be read from the weights."""


def saved_ending(contents: CheckpointContents, chosen: WeightSet, network: torch.nn.Module) -> Ending | None:
    """The function that the saved model applies after the architecture, if any. Any other difference is refused."""
    layers = {key: kind for key, kind in contents.layers.items() if not key.startswith(chosen.others)}
    own = {
        chosen.prefix + name: type(layer).__name__
        for name, layer in network.named_modules(remove_duplicate=False)
        if not list(layer.children()) and not layer.state_dict()
    }
    following = [key for key in layers if chosen.classifier and _follows(key, chosen.classifier)]
    # An object that is pickled beside the model, such as a transform, is not part of it.
    model = chosen.prefix if chosen.alone else contents.model_around(chosen.prefix)
    _require_same_settings(contents, chosen, network)
    listed = [
        key for key, kind in layers.items() if kind is None and key.startswith(model) and key not in own
    ]
    if before := [key for key in listed if _follows(chosen.prefix, key)]:
        raise ModelError(
            f"it has a layer before the architecture (at {before[0]}), and a state dict doesn't say which. To serve "
            f"it, {USE_EXPORT}. To leave it out, add --weights {chosen.prefix.removesuffix('.')}"
        )
    if any(_may_be_ending(key, chosen) for key in listed) or (
        not layers and _classifier_starts_a_sequential(chosen, network)
    ):
        return UNKNOWN_ENDING

    classes = {
        key: kind.rpartition(".")[2]
        for key, kind in layers.items()
        if kind and key.startswith(model) and not (kind.startswith("torchmetrics.") or LOSS.search(kind))
    }
    different = [key for key, name in classes.items() if _effect(name) != _effect(own.get(key, "Identity"))]
    if not different:
        return None
    last = [key for key in following if key in classes and _effect(classes[key])][-1:]
    if different == last and classes[last[0]] in _ENDINGS:
        return _ENDINGS[classes[last[0]]]
    named = some_of([f"{classes[key]} at {key}" for key in different])
    raise ModelError(
        f"it has layers that the architecture does not ({named}). To serve it with them, {USE_EXPORT}"
    )


def _may_be_ending(key: str, chosen: WeightSet) -> bool:
    """Whether a layer's position or name in a state dict suggests that it is a final activation."""
    if chosen.classifier is None:
        return False
    if _follows(key, chosen.classifier):
        return True
    if key.startswith(chosen.prefix):  # where versions of a library differ in their own activations
        return key == f"{chosen.prefix}sigmoid"
    return bool(_ACTIVATION.search(key)) and not LOSS.search(key)


def _classifier_starts_a_sequential(chosen: WeightSet, network: torch.nn.Module) -> bool:
    """Whether the classifier is first in the user's own Sequential, which usually means that an activation follows."""
    name = (chosen.classifier or "").removeprefix(chosen.prefix)
    return name.endswith(".0") and f"{name}.weight" not in network.state_dict()


def _require_same_settings(contents: CheckpointContents, chosen: WeightSet, network: torch.nn.Module) -> None:
    for name, layer in network.named_modules():
        saved = contents.attributes.get(chosen.prefix + name, {})
        for setting in _SETTINGS:
            theirs, ours = saved.get(setting), getattr(layer, setting, None)
            require(
                theirs is None or ours is None or _per_axis(theirs) == _per_axis(ours),
                f"it has {setting} {theirs} at {chosen.prefix}{name}, not {ours} as the architecture has. "
                f"To serve it so, {USE_EXPORT}",
            )


def _per_axis(setting: object) -> object:
    return without_numpy(setting if isinstance(setting, tuple | list) else (setting, setting))


def _effect(class_name: str) -> str | None:
    return None if _WITHOUT_EFFECT.fullmatch(class_name) else class_name


def _follows(key: str, earlier: str) -> bool:
    """Whether a layer comes after another in a Sequential that holds both."""
    for part, other in zip(key.split("."), earlier.split("."), strict=False):
        if part != other:
            return part.isdigit() and other.isdigit() and int(part) > int(other)
    return False
