"""Picks a network's weights from among a checkpoint's tensors, and loads them. Each must fit, and none be left over."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Sequence

import torch

from convserve.engine.errors import require
from convserve.models.convert.training import Tensors
from convserve.models.sources.weights import with_plain_head

log = logging.getLogger(__name__)

_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|averaged?|avg)(?![a-z])", re.IGNORECASE)
_COUNTERS = ("num_batches_tracked", "n_averaged")


def pick_weights(
    tensors: Tensors, network: torch.nn.Module, heads: Sequence[str], wanted: str | None
) -> Tensors:
    """The tensors under whichever prefix has most of the network's names, without that prefix.

    Among equals it takes the averaged weights, as timm does, or else those whose prefix begins with `wanted`.
    """
    names = {name for name in network.state_dict() if not name.endswith(_COUNTERS)}
    tensors = {key.replace("_orig_mod.", ""): x for key, x in tensors.items() if not key.endswith(_COUNTERS)}
    counts = Counter(prefix for key in tensors for prefix in _prefixes(key, names))
    require(bool(tensors), "it holds no tensors")
    require(bool(counts), f"none of its tensors, such as {min(tensors)}, is a weight of this architecture")
    found = [prefix for prefix, count in counts.items() if count == max(counts.values())]
    prefix = _choose(found, wanted)
    others = tuple(other for other in found if other != prefix and not prefix.startswith(other))
    weights = {
        key.removeprefix(prefix): tensor
        for key, tensor in tensors.items()
        if key.startswith(prefix) and not key.startswith(others)
    }
    if beside := [key for key in tensors if not key.startswith((prefix, *others)) and _is_layer(key)]:
        log.warning("left out %s, outside %s", _some(beside), _shown(prefix))
    for head in heads:
        weights = with_plain_head(weights, head, names)
    return weights


def classes_of(weights: Tensors, heads: Sequence[str]) -> int:
    """The rows of the classifier's weight, or 0 if there is no classifier."""
    return next((len(weights[key]) for head in heads if (key := f"{head}.weight") in weights), 0)


def load_weights(network: torch.nn.Module, weights: Tensors, architecture: str) -> None:
    expected = {name: x for name, x in network.state_dict().items() if not name.endswith(_COUNTERS)}
    derived = dict(network.named_buffers()).keys() - expected.keys()  # which older versions saved
    misfits = {
        "missing": [name for name in expected if name not in weights],
        "left over": [name for name in weights if name not in expected and name not in derived],
        "of another shape": [
            f"{name} ({list(weights[name].shape)}, not {list(x.shape)})"
            for name, x in expected.items()
            if name in weights and weights[name].shape != x.shape
        ],
        "holding NaN": [name for name in expected if name in weights and weights[name].isnan().any()],
    }
    complaints = [f"{what}: {_some(names)}" for what, names in misfits.items() if names]
    require(not complaints, f"its weights do not fit {architecture}; {'; '.join(complaints)}")
    state = network.state_dict()  # which carries the layers' versions
    state.update({name: weights[name] for name in expected})
    network.load_state_dict(state)


def _prefixes(key: str, names: Collection[str]) -> list[str]:
    """Whatever can be cut off the front of a key to leave one of the names."""
    starts = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
    return [key[:start] for start in starts if key[start:] in names]


def _choose(prefixes: list[str], wanted: str | None) -> str:
    listed = ", ".join(map(_shown, prefixes))
    if wanted is not None:
        chosen = [prefix for prefix in prefixes if _shown(prefix) == wanted]
        chosen = chosen or [prefix for prefix in prefixes if prefix.startswith(f"{wanted}.")]
        require(len(chosen) == 1, f"--weights is {wanted!r}, and must be one of {listed}")
        return chosen[0]
    if len(prefixes) == 1:
        return prefixes[0]
    averaged = [prefix for prefix in prefixes if _AVERAGED.search(prefix)]
    require(len(averaged) == 1, f"it has several sets of weights: choose among {listed} with --weights")
    others = " or ".join(_shown(prefix) for prefix in prefixes if prefix not in averaged)
    log.info("took the averaged weights, %s; --weights %s takes the others", _shown(averaged[0]), others)
    return averaged[0]


def _is_layer(key: str) -> bool:
    return key.endswith((".weight", ".bias", ".mean", ".std"))


def _shown(prefix: str) -> str:
    return prefix.removesuffix(".") or "."


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
