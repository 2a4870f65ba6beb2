"""Checks a saved model's layers without weights, such as activations, against those of the architecture."""

import re
from typing import Final, Literal

import torch

from convserve.engine.errors import ModelError
from convserve.models.convert.original import USE_EXPORT
from convserve.models.convert.training import Contents
from convserve.models.convert.weight_sets import Chosen, some_of

Ending = Literal["softmax", "sigmoid", "unknown"]
UNKNOWN_ENDING: Final = "unknown"
"""A state dict shows that a layer follows the classifier, but not its class."""

_ENDINGS: dict[str, Ending] = {"Sigmoid": "sigmoid", "Softmax": "softmax", "LogSoftmax": "softmax"}
_WITHOUT_EFFECT = re.compile(r"Identity|Flatten|Sequential|ModuleList|.*Drop.*|StochasticDepth")
"""Layers that change no value at inference. The containers are empty ones."""
_TRAINING_ONLY = re.compile(r"^torchmetrics\.|loss|criterion", re.IGNORECASE)


def saved_ending(contents: Contents, chosen: Chosen, network: torch.nn.Module) -> Ending | None:
    """The function that the saved model applies after the architecture, if any. Any other difference is refused."""
    layers = {key: kind for key, kind in contents.layers.items() if not key.startswith(chosen.others)}
    own = {
        chosen.prefix + name: type(layer).__name__
        for name, layer in network.named_modules(remove_duplicate=False)
        if not list(layer.children()) and not layer.state_dict()
    }
    following = [key for key in layers if chosen.classifier and _follows(key, chosen.classifier)]
    if any(layers[key] is None and key not in own for key in following):
        return UNKNOWN_ENDING

    # The model is the outermost module around the weights. What is pickled beside it, a transform say, is not.
    around = (f"{key}." if key else "" for key in ([] if chosen.alone else contents.modules))
    model = next((prefix for prefix in around if chosen.prefix.startswith(prefix)), chosen.prefix)
    classes = {
        key: kind.rpartition(".")[2]
        for key, kind in layers.items()
        if kind and key.startswith(model) and not _TRAINING_ONLY.search(kind)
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


def _effect(class_name: str) -> str | None:
    return None if _WITHOUT_EFFECT.fullmatch(class_name) else class_name


def _follows(key: str, earlier: str) -> bool:
    """Whether a layer comes after another in a Sequential that holds both."""
    for part, other in zip(key.split("."), earlier.split("."), strict=False):
        if part != other:
            return part.isdigit() and other.isdigit() and int(part) > int(other)
    return False
