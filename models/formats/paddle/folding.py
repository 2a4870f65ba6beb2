"""Computes the Paddle ops whose inputs are all constants: reshaped weights, and arithmetic on shapes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from convserve.engine.errors import require
from convserve.models.formats.importer.operands import bounded, integers, reshaped, unsqueezed
from convserve.models.formats.importer.program import Constant
from convserve.models.formats.paddle.calls import SIZES


def _full(*, value: float, dtype: str, shape: list[int] | None = None, **others: Any) -> Constant:
    require(not any("Tensor" in name for name in others), "its shape or value is a tensor")
    # Legacy files round `value` to float32, and keep all its digits as text.
    number = np.array(float(others.get("str_value") or value)).astype(dtype)
    return np.broadcast_to(number, bounded(shape or ()))


def _slice(x: Constant, starts: Constant, ends: Constant, *, axes: list[int], **others: Any) -> Constant:
    cuts = [slice(None)] * x.ndim
    for axis, start, end in zip(axes, integers(starts), integers(ends), strict=True):
        cuts[axis] = slice(start, end)
    return x[tuple(cuts)].squeeze(tuple(others.get("decrease_axis", ())))


def _scale(x: Constant, factor: Constant, *, bias: float = 0, bias_after_scale: bool = True) -> Constant:
    scaled = x * factor.item() + bias if bias_after_scale else (x + bias) * factor.item()
    return np.asarray(scaled, x.dtype)


def _binary(function: np.ufunc, x: Constant, y: Constant, *, axis: int = -1) -> Constant:
    require(axis == -1 or x.ndim == y.ndim, "it broadcasts constants from an axis")
    return np.asarray(function(x, y), x.dtype)


FOLDERS: dict[str, Callable[..., Any]] = {
    "add": partial(_binary, np.add),
    "assign": lambda x: x,
    "assign_value": lambda *, values, dtype, shape=(), **_: np.array(values, dtype).reshape(shape),
    "cast": lambda x, *, dtype, **_: x.astype(dtype),
    "concat": lambda axis, *inputs: np.concatenate([np.atleast_1d(x) for x in inputs], axis.item()),
    "divide": partial(_binary, np.divide),
    "floor_divide": partial(_binary, np.floor_divide),
    "full": _full,
    "full_int_array": lambda *, value, dtype: np.array(value, dtype),
    "multiply": partial(_binary, np.multiply),
    "reshape": lambda x, target: x.reshape(reshaped(x.shape, integers(target))),
    "scale": _scale,
    "shape": lambda x: np.array(x.shape),
    "shape64": lambda x: np.array(x.shape),
    SIZES: lambda *sizes: np.array([size.item() for size in sizes]),
    "slice": _slice,
    "squeeze": lambda x, axes=None: x.squeeze(None if axes is None else tuple(integers(axes)) or None),
    "stack": lambda *inputs, axis: np.stack(inputs, axis),
    "subtract": partial(_binary, np.subtract),
    "transpose": lambda x, *, perm: x.transpose(perm),
    "unsqueeze": lambda x, axes: x.reshape(unsqueezed(x.shape, integers(axes))),
}
