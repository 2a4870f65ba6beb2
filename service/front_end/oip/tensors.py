"""The protocol's tensors, whichever message carries them, and their raw form."""

import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convserve.engine.errors import InputError
from convserve.service.shared.errors import Refusal

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
"""The protocol's types of numbers. Its only other type is `BYTES`."""
_DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()}
_MAX_TEXTS = 2**16
_LENGTH = struct.Struct("<I")
"""What comes before each element of raw `BYTES`."""


def datatype_of(dtype: np.dtype[Any]) -> str:
    return _DATATYPES.get(dtype, "BYTES")


def typed_numbers(name: str, datatype: str, elements: Any) -> NDArray[Any]:
    """The numbers of an input, flat or nested, as an array of its type. Raises InputError if an integer doesn't fit."""
    dtype = DTYPES[datatype]
    if isinstance(elements, np.ndarray):
        values = elements
    else:
        try:
            values = np.asarray(elements, np.float64)
        except (TypeError, ValueError):
            raise InputError(f"the data of input {name} is not a regular array of numbers") from None
        if datatype in ("INT64", "UINT64"):  # a float64 rounds those over 2**53
            values = np.array(elements, object)
    with np.errstate(over="ignore", invalid="ignore"), suppress(TypeError, ValueError, OverflowError):
        narrowed = values.astype(dtype, copy=False)
        if dtype.kind == "f" or np.array_equal(values, narrowed):
            return narrowed
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    raise InputError(f"input {name} holds a value that is not a whole number from {least} to {most}")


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

    def texts(self, max_bytes: int) -> NDArray[np.str_]:
        """The elements of `BYTES` as an array of UTF-8 text, in which each takes the room of the longest."""
        if self.datatype != "BYTES":
            raise InputError(f"input {self.name} must be BYTES, not {self.datatype!r}")
        if prod(self.shape) > _MAX_TEXTS:
            raise Refusal(413, f"input {self.name} has over {_MAX_TEXTS:,} strings")
        strings = self.strings()
        if 4 * len(strings) * max(map(len, strings), default=0) > max_bytes:
            raise Refusal(413, f"the strings of input {self.name} take over {max_bytes:,} bytes once padded")
        try:
            return np.array([string.decode() for string in strings], str).reshape(self.shape)
        except UnicodeDecodeError:
            raise InputError(f"input {self.name} holds a string that is not UTF-8") from None

    def _listed(self, elements: Any) -> NDArray[Any]:
        values, shape = typed_numbers(self.name, self.datatype, elements), list(self.shape)
        if values.size != prod(shape) or (values.ndim > 1 and list(values.shape) != shape):
            raise InputError(
                f"input {self.name} has shape {shape}, which takes {prod(shape)} values, "
                f"but its data has shape {list(values.shape)}",
            )
        return values

    def _raw(self, raw: memoryview) -> NDArray[Any]:
        if len(raw) != (needed := prod(self.shape) * DTYPES[self.datatype].itemsize):
            raise InputError(f"input {self.name} takes {needed} bytes, but its binary data has {len(raw)}")
        if self.datatype == "BOOL":  # NumPy takes a byte over 1 as it is
            return typed_numbers(self.name, "BOOL", np.frombuffer(raw, np.uint8))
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
    values: NDArray[Any] | list[bytes]
    """Flat."""

    @property
    def datatype(self) -> str:
        return "BYTES" if isinstance(self.values, list) else datatype_of(self.values.dtype)

    def raw(self) -> bytes:
        if isinstance(self.values, list):
            return b"".join([_LENGTH.pack(len(text)) + text for text in self.values])
        return self.values.tobytes()
