"""Scales the seeds, so that gradients neither vanish nor overflow in fp16. A backward pass is linear in them."""

from collections.abc import Callable, Collection, Mapping

import numpy as np
from numpy.typing import NDArray

from convserve.engine.ops import Array

Tensors = Mapping[str, Array]

EXPONENTS = (10, 4, -2, -8)
"""A sample's largest seed is brought to just under two to the first of these, or if that overflows, to the next.

Gradients are mostly a thousandth of their seed or less, and fp16 loses digits below 6e-5.
"""


def run_scaled(
    run: Callable[[Tensors], Tensors], inputs: Tensors, seeds: Collection[str], gradients: Collection[str]
) -> dict[str, Array]:
    """What `run` gives for one batch. Each sample has its own scale, a power of two, which costs no digit.

    `seeds` names some of the inputs, and `gradients` some of the outputs. Where no scale helps, NaN remains.
    """
    _, own = np.frexp(np.max([_rows(np.abs(inputs[name])).max(1) for name in seeds], 0))
    attempts = np.zeros(len(own), int)
    while True:
        shifts = np.take(EXPONENTS, attempts) - own
        outputs = run({**inputs, **{name: _shifted(inputs[name], shifts) for name in seeds}})
        spoilt = np.any([~_rows(np.isfinite(outputs[name])).all(1) for name in gradients], 0)
        again = spoilt & (attempts + 1 < len(EXPONENTS))
        if not again.any():
            return {**outputs, **{name: _shifted(outputs[name], -shifts) for name in gradients}}
        attempts += again


def _rows(array: NDArray[np.generic]) -> NDArray[np.generic]:
    return array.reshape(len(array), -1)


def _shifted(array: Array, exponents: NDArray[np.int_]) -> Array:
    return np.asarray(np.ldexp(array, exponents.reshape(-1, *[1] * (array.ndim - 1))), np.float32)
