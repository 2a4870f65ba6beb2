"""Tries a part of a file on noise, to learn whether the samples of a batch affect each other."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from time import monotonic
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convserve.engine import deadline
from convserve.engine.errors import InputError, ModelError
from convserve.engine.ops import Shape
from convserve.models.formats.importer.operands import MAX_STORED, bounded
from convserve.models.formats.onnx.feeds import Inputs
from convserve.models.tensors import Tensors

TRIAL_SECONDS = 5
"""How long a trial run at load may stay in a model that has a loop."""

Batching = Literal["together", "one at a time", "none"]
"""How samples keep their own outputs. With "none" they may mix, so the part has no batch."""


class Source(NamedTuple):
    """One of the graph's values that the host reads."""

    shape: Shape
    dtype: np.dtype[Any]
    has_batch: bool = True
    """If not, it is an input that all the samples share, and `shape` is the file's."""


def trial_deadline() -> AbstractContextManager[None]:
    return deadline.at(monotonic() + TRIAL_SECONDS)


def noise(sources: Sequence[Source], count: int, seed: int = 0) -> list[NDArray[Any]]:
    """Made-up inputs for `count` samples. Floats are in [0, 1)."""
    random = np.random.default_rng(seed)
    arrays = []
    for shape, dtype, has_batch in sources:
        sizes = [size or 1 for size in ((count, *shape[1:]) if has_batch else shape)]
        bounded(sizes, MAX_STORED)
        if dtype.kind == "f":
            arrays.append(np.asarray(random.random(sizes, np.float32), dtype))
        else:  # 0 would make a division fail
            whole = np.asarray(random.integers(dtype.kind != "b", 2 + (dtype.kind != "b"), sizes))
            arrays.append(whole.astype(str if dtype.kind == "O" else dtype).astype(dtype))
    return arrays


def try_batching(
    run: Callable[[Inputs], Tensors], sources: Sequence[Source], batch_size: int | None
) -> Batching:
    """Compares a sample's outputs at the head of a batch with those that it gets among extreme samples.

    `batch_size` is the file's, if it fixes one. A sum, a minimum, a maximum or a threshold across the batch then shows.
    """
    if batch_size == 1:
        return "one at a time"
    count, before = batch_size or 4, None
    try:
        first, others = noise(sources, batch_size or 1), noise(sources, count, seed=1)
        for x, other in zip(first, others, strict=True):
            if other.dtype.kind == "f":
                other -= 0.25  # both signs, and a mean that is not 0
                other *= 1000
                other[2::2] *= -1
            other[1] = x[0]
        with trial_deadline():
            before = run(first)
            after = run(others)
    except TimeoutError:
        return "none"
    except (InputError, ModelError):
        # Exporters leave a batch open even where they have traced a single sample.
        return "one at a time" if before and not batch_size else "none"
    is_unchanged = all(
        y.shape[:1] == (count,) and _is_close(y[1:2], before[name][:1] if batch_size else before[name])
        for name, y in after.items()
    )
    return "together" if is_unchanged else "none"


def _is_close(a: NDArray[Any], b: NDArray[Any]) -> bool:
    """Whether two results differ by no more than sums in another order do. Either may have squeezed its axes."""
    a, b = a.squeeze(), b.squeeze()
    if a.dtype.kind != "f" or a.shape != b.shape:
        return np.array_equal(a, b)
    largest = np.abs(b[np.isfinite(b)]).max(initial=0)
    return np.allclose(a, b, rtol=0, atol=1e-4 * largest, equal_nan=True)
