"""The protocol's tensors, whichever message carries them, and their raw form."""

import struct
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convserve.engine.errors import InputError
from convserve.engine.ops import Array

DTYPES: dict[str, np.dtype[Any]] = {"FP32": np.dtype("<f4"), "FP16": np.dtype("<f2"), "UINT8": np.dtype("u1")}
_LENGTH = struct.Struct("<I")
"""What comes before each element of raw `BYTES`."""


class Input(NamedTuple):
    """A tensor in a request. Read it only once its declared shape has been checked."""

    name: str
    datatype: str
    shape: Sequence[int]
    content: memoryview | Callable[[], Any]
    """Its raw bytes, or what reads its elements: numbers, flat or nested, or byte strings."""

    def numbers(self) -> NDArray[Any]:
        """The array, in its own type. Raises InputError unless the content fills the shape with finite numbers."""
        if self.datatype not in DTYPES:
            raise InputError(f"input {self.name} must be one of {', '.join(DTYPES)}, not {self.datatype!r}")
        values = self._listed(self.content()) if callable(self.content) else self._raw(self.content)
        if not np.isfinite(values).all():
            raise InputError(f"input {self.name} holds a value that is not a finite {self.datatype} number")
        return values.reshape(self.shape)

    def strings(self) -> list[bytes]:
        """The elements of `BYTES`. Raises InputError unless they fill the shape."""
        count = prod(self.shape)
        strings = list(self.content()) if callable(self.content) else self._unframed(self.content, count)
        if len(strings) != count:
            raise InputError(f"input {self.name} has shape {list(self.shape)}, but {len(strings)} elements")
        return strings

    def _listed(self, elements: Any) -> NDArray[Any]:
        dtype, shape = DTYPES[self.datatype], list(self.shape)
        try:
            with np.errstate(over="ignore"):
                values = np.asarray(elements, dtype if dtype.kind == "f" else np.float32)
        except (TypeError, ValueError):
            raise InputError(f"the data of input {self.name} is not a regular array of numbers") from None
        if values.size != prod(shape) or (values.ndim > 1 and list(values.shape) != shape):
            raise InputError(
                f"input {self.name} has shape {shape}, which takes {prod(shape)} values, "
                f"but its data has shape {list(values.shape)}",
            )
        if dtype.kind == "f":
            return values
        with np.errstate(invalid="ignore"):
            narrowed = values.astype(dtype)
        if not np.array_equal(values, narrowed):
            raise InputError(f"input {self.name} holds a value that is not a whole number from 0 to 255")
        return narrowed

    def _raw(self, raw: memoryview) -> NDArray[Any]:
        if len(raw) != (needed := prod(self.shape) * DTYPES[self.datatype].itemsize):
            raise InputError(f"input {self.name} takes {needed} bytes, but its binary data has {len(raw)}")
        return np.require(np.frombuffer(raw, DTYPES[self.datatype]), requirements="A")

    def _unframed(self, raw: memoryview, count: int) -> list[bytes]:
        strings: list[bytes] = []
        while len(raw) >= _LENGTH.size and len(strings) < count:
            end = _LENGTH.size + _LENGTH.unpack_from(raw)[0]
            if end > len(raw):
                break
            strings.append(bytes(raw[_LENGTH.size : end]))
            raw = raw[end:]
        if raw:
            raise InputError(
                f"input {self.name} must be {count} byte strings, each after its length in 4 little-endian bytes"
            )
        return strings


class Output(NamedTuple):
    """A tensor in a reply."""

    name: str
    shape: Sequence[int]
    values: Array | list[str]
    """Flat."""

    @property
    def datatype(self) -> str:
        return "BYTES" if isinstance(self.values, list) else "FP32"

    def raw(self) -> bytes:
        if isinstance(self.values, list):
            return b"".join([_LENGTH.pack(len(text)) + text for text in map(str.encode, self.values)])
        return self.values.tobytes()
