"""From a batch of logits to each image's best classes and their probabilities."""

import numpy as np
from numpy.typing import NDArray

from convserve.engine.ops import Array
from convserve.models.checkpoint import Scores


def top_classes(logits: Array, count: int) -> NDArray[np.intp]:
    """Each row's `count` best classes, best first, found without sorting every class.

    Ties, which fp16 makes common, go to the lower index, so that the order doesn't depend on `count`.
    """
    cutoff = np.partition(logits, -count, axis=1)[:, -count, None]
    rows, classes = np.nonzero(logits >= cutoff)
    ranked = classes[np.lexsort((-logits[rows, classes], rows))]
    row_starts = np.searchsorted(rows, np.arange(len(logits)))
    return np.take(ranked, row_starts[:, None] + np.arange(count))


def probabilities(logits: Array, function: Scores) -> Array:
    if function == "softmax":
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        return np.asarray(powers / powers.sum(axis=1, keepdims=True))
    if function == "sigmoid":
        return np.asarray(np.exp(-np.logaddexp(0, -logits)))  # a sigmoid that cannot overflow
    return logits
