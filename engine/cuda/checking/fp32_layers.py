"""Finds the layers that must run in fp32, when fp16 overflows or is too inaccurate on the check's test inputs.

The CPU ranks the layers by sensitivity. Each candidate set is then tried on the GPU, on all the test inputs.
"""

import hashlib
import json
import logging
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from convserve.engine.cuda.checking.check import Checker
from convserve.engine.cuda.checking.sensitivity import FusedLayers, most_sensitive_first
from convserve.engine.cuda.device import cache
from convserve.engine.cuda.source import source_digest
from convserve.engine.errors import ModelError, require
from convserve.engine.graph import Graph

if TYPE_CHECKING:
    from convserve.engine.cuda.backend import CudaBackend

log = logging.getLogger(__name__)

MAX_PRUNING_TRIALS = 32
"""Each trial packs and uploads the model's weights. If the trials run out, the set is sufficient but not minimal."""


def choose_fp32_layers(
    graph: Graph,
    checker: Checker,
    fp16_errors: dict[int, float],
    open_trial: Callable[[frozenset[str]], "CudaBackend"],
) -> frozenset[str]:
    """As few layers as bring every sample's error within `checker.target`, or none if no choice does.

    `fp16_errors` are each sample's with no layer in fp32. `open_trial` opens the graph with some layers in fp32.
    """
    samples = sorted(
        fp16_errors, key=lambda sample: -fp16_errors[sample]
    )  # worst first, so a bad set fails early

    def suffices(groups: Sequence[Collection[str]]) -> bool:
        with closing(open_trial(frozenset().union(*groups))) as backend:
            return all(checker.measure(backend, sample) <= checker.target for sample in samples)

    error = fp16_errors[samples[0]]
    symptom = "overflows" if error == float("inf") else f"has an error of {error:.1e}"
    path = _cache_path(graph, checker)
    layers = _read(path)
    try:
        if not (layers and suffices([layers])):
            log.info("looking for the layers that need fp32")
            ranked = most_sensitive_first(graph, checker, samples[0])
            require(suffices(ranked), "it disagrees with the CPU too")
            layers = [layer for group in _fewest(ranked, suffices) for layer in group]
            with suppress(OSError):
                cache.replace_file(path, json.dumps(layers).encode())
    except ModelError as reason:  # the check then decides whether the model may serve as it is
        log.warning("fp16 %s on the start-up samples, and fp32 does not fix it: %s", symptom, reason)
        return frozenset()

    chosen = frozenset(layers)
    names = ", ".join(repr(layer) for node in graph.nodes for layer in node.layers if layer in chosen)
    log.warning("fp16 %s on the start-up samples, so these layers run in fp32: %s", symptom, names)
    return chosen


def _fewest(ranked: list[FusedLayers], suffices: Callable[[list[FusedLayers]], bool]) -> list[FusedLayers]:
    """Finds the shortest prefix of the ranking that suffices, then prunes the nodes that it doesn't need.

    The ranking is only an estimate, so a needed node may come late in it. Pruning tries to drop long stretches first,
    and then halves their length, which isolates such a node in few trials.
    """
    kept = ranked[: bisect_left(range(len(ranked)), True, lo=1, key=lambda count: suffices(ranked[:count]))]
    length, trials = len(kept), 0
    while length > 1:
        length = (length + 1) // 2
        for start in reversed(range(0, len(kept), length)):
            if trials < MAX_PRUNING_TRIALS and (fewer := kept[:start] + kept[start + length :]):
                trials += 1
                kept = fewer if suffices(fewer) else kept
    return kept


def _cache_path(graph: Graph, checker: Checker) -> Path:
    """Keyed by the CPU's outputs on the test inputs, which identify the weights and are far quicker to hash."""
    digest = hashlib.sha256(f"{source_digest()} {list(graph.values)}".encode())
    for answers in checker.expected.values():
        digest.update(answers.tobytes())
    return cache.root() / "fp32-layers" / f"{digest.hexdigest()[:16]}.json"


def _read(path: Path) -> list[str]:
    """The layers that an earlier start chose. A missing or damaged file only costs a new search."""
    try:
        return [str(layer) for layer in json.loads(path.read_bytes())]
    except (OSError, ValueError, TypeError):
        return []
