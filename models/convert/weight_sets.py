"""Finds the copies of a network's weights in a checkpoint, such as the plain and the EMA ones, and picks one."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import torch

from convserve.engine.errors import ModelError, require
from convserve.models.convert.original import USE_EXPORT
from convserve.models.convert.training import CheckpointContents, Tensors, is_averaged
from convserve.models.sources.weights import with_plain_head

log = logging.getLogger(__name__)

COUNTERS = ("num_batches_tracked", "n_averaged")
"""Buffers that only training reads."""
_LIGHTNING_RESUME_COPIES = re.compile(r"(^|\.)(current_model_state|average_model_state)\.")
"""The copies that Lightning's averaging callbacks keep for resuming. It evaluates those in `state_dict`."""
LOSS = re.compile(r"loss|crit|entropy|(?<![a-z])(b?ce|nll|xent)(?![a-z])", re.IGNORECASE)
"""Matches the usual attribute names and class names of a loss."""
_LAYER_TENSORS = ("weight", "bias", "mean", "std", "temperature", "logit_scale")
"""The names of tensors that a model's `forward` is likely to use."""


@dataclass(frozen=True)
class WeightSet:
    weights: Tensors
    """The tensors, under the network's own names."""
    prefix: str
    """The prefix that those names have in the checkpoint."""
    classifier: str | None
    """The checkpoint's key for the classifier's layer, if there is one."""
    others: tuple[str, ...]
    """The prefixes of what is not in use: other sets, and training's own layers."""
    alone: bool
    """Whether --weights named exactly this set, which tells us to ignore any layers outside it."""


def pick_weights(
    contents: CheckpointContents,
    network: torch.nn.Module,
    heads: Sequence[str],
    wanted: str | None,
    auxiliary: Sequence[str] = (),
) -> WeightSet:
    """The set that `wanted` names, or else the averaged weights, as timm takes them, or else the only set.

    A whole set is under a prefix that has most of the network's names. Averages are often only of the parameters, by
    name or in a list, and then replace those of the whole set.

    Args:
        heads: the names of the network's classifiers.
        auxiliary: the prefixes of layers that only training uses.
    """
    tensors = {key: tensor for key, tensor in contents.tensors.items() if not key.endswith(COUNTERS)}
    names = [name for name in network.state_dict() if not name.endswith(COUNTERS)]
    whole = _whole_sets(tensors, set(names))
    partial = _partial_averages(tensors, whole, set(names))
    if wanted is None:
        likeliest = max(_evaluated(whole), key=is_averaged)
        _refuse_layers_beside(contents, [*whole, *partial], likeliest, "", heads)
        chosen = _default(whole, partial)
        _log_choice(chosen, [*whole, *partial])
    else:
        chosen = _named(wanted, [*whole, *partial])
    prefix = chosen if chosen in whole else _default(whole, [])
    if wanted is not None:
        within = f"{wanted}." if chosen in whole else ""
        _refuse_layers_beside(contents, [*whole, *partial], prefix, within, heads)

    others = (
        *(other for other in (*whole, *partial) if not prefix.startswith(other)),
        *(prefix + layer for layer in auxiliary),
    )
    saved = _under(prefix, {key: x for key, x in tensors.items() if not key.startswith(others)})
    weights = saved
    for head in heads:
        weights = with_plain_head(weights, head, names)
    # with_plain_head renames the classifier, and keeps the order.
    own_names = dict(zip(saved, weights, strict=True))
    if chosen in partial:
        averages = _under(chosen, tensors)
        weights = weights | _averages_by_layer(
            averages, own_names, weights, network, auxiliary, chosen, prefix
        )
    classifiers = [key for key, name in own_names.items() if name.removesuffix(".weight") in heads]
    classifier = prefix + classifiers[-1].removesuffix(".weight") if classifiers else None
    return WeightSet(weights, prefix, classifier, others, alone=wanted == _shown(prefix))


def _whole_sets(tensors: Tensors, names: Collection[str]) -> list[str]:
    require(bool(tensors), "it holds no tensors")
    counts = Counter(prefix for key in tensors for prefix in _prefixes(key, names))
    most = max(counts.values(), default=0)
    if 2 * most < len(names):
        unknown = next((key for key in tensors if not _prefixes(key, names)), min(tensors))
        raise ModelError(
            f"its tensors, such as {unknown}, don't have the names of this architecture's weights. If --arch is "
            "right and the model was rebuilt from its layers, as Lightning's `feature_extractor` is, "
            f"{USE_EXPORT}"
        )
    return [prefix for prefix, count in counts.items() if count == most]


def _partial_averages(tensors: Tensors, whole: Sequence[str], names: Collection[str]) -> list[str]:
    """The prefixes of averaged weights that cover only part of the network's state dict."""

    def in_whole_set(key: str) -> bool:
        rests = (key.removeprefix(prefix) for prefix in whole if key.startswith(prefix))
        return any(rest in names or not is_averaged(rest) for rest in rests)

    weights = {key: tensor for key, tensor in tensors.items() if in_whole_set(key)}
    saved_names = {key.removeprefix(prefix) for key in weights for prefix in whole if key.startswith(prefix)}
    shapes = {tensor.shape for tensor in weights.values() if tensor.ndim > 1}
    prefixes = []
    for key, tensor in tensors.items():
        if key not in weights and tensor.shape in shapes and is_averaged(key):
            container = key.removesuffix(key.rpartition(".")[2])  # of a list, or of names that were rewritten
            prefixes.append(next(iter(_prefixes(key, saved_names)), container))
    return list(dict.fromkeys(prefixes))


def _named(wanted: str, sets: list[str]) -> str:
    chosen = [prefix for prefix in sets if _shown(prefix) == wanted]
    chosen = chosen or [prefix for prefix in sets if prefix.startswith(f"{wanted}.")]
    require(len(chosen) == 1, f"--weights is {wanted!r}, and must be one of {_listed(sets)}")
    return chosen[0]


def _evaluated(whole: list[str]) -> list[str]:
    return [prefix for prefix in whole if not _LIGHTNING_RESUME_COPIES.search(prefix)] or whole


def _default(whole: list[str], partial: list[str]) -> str:
    candidates = [*_evaluated(whole), *partial]
    chosen, *others = [prefix for prefix in candidates if is_averaged(prefix)] or candidates
    listed = _listed([*whole, *partial])
    require(not others, f"it has several sets of weights: choose among {listed} with --weights")
    return chosen


def _log_choice(chosen: str, sets: list[str]) -> None:
    if others := " or ".join(_shown(prefix) for prefix in sets if prefix != chosen):
        which = "the averaged weights" if is_averaged(chosen) else "the weights that Lightning evaluates"
        log.info("took %s, %s; --weights %s takes the others", which, _shown(chosen), others)


def _refuse_layers_beside(
    contents: CheckpointContents, sets: Sequence[str], prefix: str, within: str, heads: Sequence[str]
) -> None:
    """Refuses layers that belong to no set of weights, since only the training code knows how they are connected.

    Layers outside the prefix `within` only get a warning, because --weights has excluded them.
    """
    tensors, model = contents.tensors, contents.model_around(prefix)
    headless = not any(key.startswith(prefix + head.partition(".")[0]) for key in tensors for head in heads)
    own = _under(prefix, tensors).values()

    def is_layer(key: str, tensor: torch.Tensor) -> bool:
        if key.startswith(("task_state.", "task_state_ema.")):  # what timm's distillation trains
            return False
        # A vector may be a loss's class weights, or a record that was only saved beside the model.
        if tensor.ndim < 2 and (LOSS.search(key) or not key.startswith(model)):
            return False
        if not (key.rpartition(".")[2] in _LAYER_TENSORS or (headless and tensor.ndim == 2)):
            return False
        return not any(map(tensor.is_set_to, own))  # not an alias of a known weight

    beside = [key for key, x in tensors.items() if not key.startswith(tuple(sets)) and is_layer(key, x)]
    if refused := [key for key in beside if key.startswith(within)]:
        raise ModelError(
            f"it has layers beside the architecture's, such as a head of its own ({some_of(refused)}), and a "
            f"checkpoint doesn't say how they are joined. To serve the whole model, {USE_EXPORT}. To serve it "
            f"without them, add --weights {_shown(prefix)}"
        )
    if beside:
        log.warning("left out %s, outside %s", some_of(beside), _shown(prefix))


def _averages_by_layer(
    averages: Tensors,
    own_names: dict[str, str],
    weights: Tensors,
    network: torch.nn.Module,
    auxiliary: Sequence[str],
    chosen: str,
    prefix: str,
) -> Tensors:
    """A partial set of averages, under the network's own names."""
    averages = {key: x for key, x in averages.items() if x.ndim and not key.startswith(tuple(auxiliary))}
    if averages.keys() <= own_names.keys():
        return {own_names[key]: tensor for key, tensor in averages.items()}
    if all(key.isdigit() for key in averages):
        listed = [averages[key] for key in sorted(averages, key=int)]
        # A list follows the order of the parameters, less any that were frozen, or that of the whole state dict.
        for order in (dict(network.named_parameters()), network.state_dict()):
            shapes = {name: weights[name].shape for name in order if name in weights}
            earliest = _matching_names(listed, shapes.items())
            latest = _matching_names(listed[::-1], reversed(shapes.items()))[::-1]
            if len(earliest) == len(listed) and earliest == latest:
                return dict(zip(earliest, listed, strict=True))
    raise ModelError(
        f"it has averaged weights in {_shown(chosen)}, but doesn't say which layer each is for. To serve them, copy "
        f"them into the model, and call convserve.export(model, transform, folder). To serve the others, add "
        f"--weights {_shown(prefix)}"
    )


def _matching_names(listed: Sequence[torch.Tensor], shapes: Iterable[tuple[str, torch.Size]]) -> list[str]:
    """For each tensor in turn, the next name with its shape, for as long as there is one."""
    names: list[str] = []
    for name, shape in shapes:
        if len(names) < len(listed) and listed[len(names)].shape == shape:
            names.append(name)
    return names


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def _prefixes(key: str, names: Collection[str]) -> list[str]:
    """The prefixes whose removal turns `key` into one of `names`, shortest first."""
    starts = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
    return [key[:start] for start in starts if key[start:] in names]


def _shown(prefix: str) -> str:
    return prefix.removesuffix(".") or "."


def _listed(prefixes: Iterable[str]) -> str:
    return ", ".join(map(_shown, prefixes))


def some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
