"""Loads a set of weights into a network, and refuses any that are missing, misshapen or left over."""

from collections.abc import Sequence

import torch

from convserve.engine.errors import require
from convserve.models.convert.original import USE_EXPORT
from convserve.models.convert.training import Tensors
from convserve.models.convert.weight_sets import COUNTERS, some_of


def classes_of(weights: Tensors, heads: Sequence[str]) -> int:
    """The rows of the classifier's weight, or 0 if there is no classifier."""
    return next((len(weights[key]) for head in heads if (key := f"{head}.weight") in weights), 0)


def load_weights(network: torch.nn.Module, weights: Tensors, architecture: str) -> None:
    expected = {name: x for name, x in network.state_dict().items() if not name.endswith(COUNTERS)}
    derived = dict(network.named_buffers()).keys() - expected.keys()  # buffers that old versions saved
    mismatches = {
        "missing": [name for name in expected if name not in weights],
        "left over": [name for name in weights if name not in expected and name not in derived],
        "of another shape": [
            f"{name} ({list(weights[name].shape)}, not {list(x.shape)})"
            for name, x in expected.items()
            if name in weights and weights[name].shape != x.shape
        ],
        "holding NaN": [name for name in expected if name in weights and weights[name].isnan().any()],
    }
    problems = [f"{what}: {some_of(names)}" for what, names in mismatches.items() if names]
    require(
        not problems,
        f"its weights do not fit {architecture}; {'; '.join(problems)}. If --arch is right and the model has "
        f"layers of its own, {USE_EXPORT}",
    )
    state = network.state_dict()  # which carries the layers' versions
    state.update({name: weights[name] for name in expected})
    network.load_state_dict(state)
