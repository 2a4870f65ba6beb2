"""Explains a NaN in a GPU's output. The kernels turn any value that overflows fp16 into NaN."""

from collections.abc import Mapping
from contextlib import closing

import numpy as np

from convserve.engine.backend import Precision
from convserve.engine.cpu.backend import CpuBackend
from convserve.engine.graph import Graph
from convserve.engine.ops import Array

_OVERFLOW = "an overflow of fp16, which ends at 65,504 (the CPU computes in fp32{})"
OVERFLOW = _OVERFLOW.format("")
FORWARD_OVERFLOW = _OVERFLOW.format(", as does a GPU with --precision fp32")
"""The explanation for a forward pass. Gradients and batch statistics have no fp32 kernels to suggest."""


def likely_cause(precision: Precision, output: Array) -> str:
    """A clause to append to a message about a non-finite output. With `auto`, fp32 has been tried already."""
    return (
        f", most likely because of {FORWARD_OVERFLOW}"
        if precision == "fp16" and np.isnan(output).any()
        else ""
    )


def overflowed(graph: Graph, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> list[int]:
    """The samples whose inputs are finite, and whose outputs are NaN where the CPU's are finite."""
    nans = {name: np.isnan(array).reshape(len(array), -1) for name, array in outputs.items()}
    suspects = np.flatnonzero(np.any([nan.any(1) for nan in nans.values()], 0)).tolist()
    if not (suspects := [row for row in suspects if all(np.isfinite(x[row]).all() for x in inputs.values())]):
        return []
    with closing(CpuBackend(graph, None, 1)) as cpu:
        exact = ((row, cpu.run({name: x[[row]] for name, x in inputs.items()})) for row in suspects)
        return [row for row, y in exact if any(np.isfinite(y[n].ravel()[nans[n][row]]).any() for n in y)]
