"""Loss scaling: keeps gradients from underflowing or overflowing in fp16.

A backward pass is linear in its seeds, the gradients of the model's outputs. So the seeds can be scaled up, and the
results scaled back down.
"""

from collections.abc import Callable, Collection, Mapping

import numpy as np
from numpy.typing import NDArray

from convserve.engine.ops import Array

Tensors = Mapping[str, Array]

EXPONENTS = (10, 4, -2, -8)
"""A sample's largest seed is scaled to just under 2**10. After each overflow, the next exponent is tried.

Gradients are mostly a thousandth of their seed or less, and fp16 loses precision below 6e-5.
"""


def run_scaled(
    run: Callable[[Tensors], Tensors], inputs: Tensors, seeds: Collection[str], gradients: Collection[str]
) -> dict[str, Array]:
    """Calls `run` on one batch with scaled seeds, and scales the gradients back.

    Each sample has its own scale, a power of two, so that scaling is exact. `seeds` names inputs, and `gradients`
    names outputs. A gradient that overflows at every scale stays NaN.
    """
    _, seed_exponents = np.frexp(np.max([_rows(np.abs(inputs[name])).max(1) for name in seeds], 0))
    attempts = np.zeros(len(seed_exponents), int)
    while True:
        shifts = np.take(EXPONENTS, attempts) - seed_exponents
        outputs = run({**inputs, **{name: _shifted(inputs[name], shifts) for name in seeds}})
        overflowed = np.any([~_rows(np.isfinite(outputs[name])).all(1) for name in gradients], 0)
        again = overflowed & (attempts + 1 < len(EXPONENTS))
        if not again.any():
            return {**outputs, **{name: _shifted(outputs[name], -shifts) for name in gradients}}
        attempts += again


def _rows(array: NDArray[np.generic]) -> NDArray[np.generic]:
    return array.reshape(len(array), -1)


def _shifted(array: Array, exponents: NDArray[np.int_]) -> Array:
    return np.asarray(np.ldexp(array, exponents.reshape(-1, *[1] * (array.ndim - 1))), np.float32)
