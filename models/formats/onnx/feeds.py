"""Turns the graph's values back into the file's tensors for onnxruntime, and its results into a row for each sample."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convserve.engine.ops import Shape
from convserve.models.tensors import Tensors

Inputs = Sequence[NDArray[Any]]


@dataclass(frozen=True)
class Feed:
    """One of the file's tensors, as it is made from the value at index `source` of the host's inputs."""

    source: int
    dtype: np.dtype[Any]
    shape: Shape | None = None
    """The file's shape for one sample, if that is not simply the value's."""
    batch_axis: int | None = 0
    """The axis of `shape` along which samples follow each other. None in a file that takes only one."""
    order: tuple[int, ...] | None = None
    """How to transpose the value first."""
    scale: float = 1.0
    zero_point: int = 0
    """For quantised integers, since the graph holds the real numbers that they stand for."""

    def tensor(self, inputs: Inputs) -> NDArray[Any]:
        x = inputs[self.source]
        x = x.transpose(self.order) if self.order else x
        if self.shape is not None and self.batch_axis is None:
            x = x.reshape(self.shape)
        elif self.shape is not None and self.batch_axis is not None:
            axis = self.batch_axis
            x = np.moveaxis(x.reshape(-1, *self.shape), 0, axis)
            x = x.reshape(*self.shape[:axis], -1, *self.shape[axis + 1 :])
        if self.dtype.kind in "iu" and x.dtype.kind == "f":
            x = np.rint(x / self.scale) + self.zero_point
        return np.asarray(x, self.dtype, order="C")


def in_groups(
    run: Callable[[Inputs], Tensors], inputs: Inputs, size: int, without_batch_axis: Collection[str] = ()
) -> dict[str, list[NDArray[Any]]]:
    """Each output's rows, from a file that takes exactly `size` samples. The last group is filled with repeats."""
    count = len(inputs[0])
    rows: dict[str, list[NDArray[Any]]] = {}
    for start in range(0, count, size):
        group = (
            slice(start, start + size) if start + size <= count else np.arange(start, start + size) % count
        )
        for name, y in run([x[group] for x in inputs]).items():
            has_batch_axis = y.shape[:1] == (size,) and name not in without_batch_axis
            rows.setdefault(name, []).extend(
                [y[i, ...] for i in range(size)] if has_batch_axis else [y] * size
            )
    return {name: each[:count] for name, each in rows.items()}


def each_alone(
    run: Callable[[Inputs], Tensors], inputs: Inputs, size: int, without_batch_axis: Collection[str] = ()
) -> dict[str, list[NDArray[Any]]]:
    """Like `in_groups`, for a file that may mix samples: each group holds repeats of only one."""
    runs = [
        in_groups(run, [x[row : row + 1] for x in inputs], size, without_batch_axis)
        for row in range(len(inputs[0]))
    ]
    return {name: [rows[name][0] for rows in runs] for name in runs[0]}
