"""A kernel's source text, and the layout of its parameters as that text declares them."""

import hashlib
import re
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any, cast

import numpy as np

COMPILER_OPTIONS = ("--std=c++20", "-ftz=true", "--device-as-default-execution-space")

_FOLDER = files("convserve.engine.cuda") / "kernels"
_PLAIN_TYPES = {"int": "i4", "unsigned": "u4", "float": "f4", "TensorMap": "V128"}
_TENSOR_MAP_ALIGNMENT = 64


@dataclass(frozen=True)
class Kernel:
    """`kernels/{name}.cu`, with the compile-time choices that make up its `config.cuh`."""

    name: str
    config: tuple[tuple[str, int | str], ...]

    @classmethod
    def of(cls, name: str, **config: int | str) -> "Kernel":
        """A keyword in CAPITALS becomes a `constexpr` constant, and any other becomes a type alias."""
        return cls(name, tuple(config.items()))

    def __str__(self) -> str:
        return f"{self.name}<{', '.join(f'{key}={value}' for key, value in self.config)}>"

    @property
    def starts_early(self) -> bool:
        """Whether the kernel itself waits for the previous launch, so that it may start before that has ended."""
        return "wait_for_previous_launch();" in _with_headers(self.name)

    @property
    def source(self) -> str:
        """The source with its headers and config inlined, so that the cache of compiled kernels sees any change."""
        config = "\n".join(
            f"constexpr auto {key} = {value if isinstance(value, str) else str(value).lower()};"
            if key.isupper()
            else f"using {key} = {value};"
            for key, value in self.config
        )
        size = struct_type(self.name, "Params").itemsize
        text = _with_headers(self.name).replace('#include "config.cuh"', config)
        return f"{text}\nstatic_assert(sizeof(Params) == {size});\n"


@cache
def _with_headers(name: str) -> str:
    included: set[str] = set()

    def read(file: str) -> str:
        if file in included:
            return ""
        included.add(file)
        text = (_FOLDER / file).read_text("utf-8").replace("#pragma once", "")
        return re.sub(r'#include "(?!config)(.+?)"', lambda match: read(match[1]), text)

    return read(f"{name}.cu")


@cache
def struct_type(kernel: str, struct: str) -> np.dtype[np.void]:
    """The numpy dtype of a plain struct, parsed from a kernel's source.

    CuPy checks nothing about a kernel's arguments. Each kernel therefore takes one struct, which the host fills by
    field name, so that the two sides cannot disagree about an order or a width.
    """
    text = re.sub(r"//.*", "", _with_headers(kernel))
    fields: list[Any] = []
    for declaration in re.findall(rf"struct {struct} \{{(.*?);\s*\}};", text, re.DOTALL)[0].split(";"):
        if "*" in declaration:
            fields.append((declaration.split("*")[1].strip(), np.uint64))
            continue
        kind, names = declaration.split(maxsplit=1)
        element = _PLAIN_TYPES.get(kind) or struct_type(kernel, kind)
        for name, length in re.findall(r"(\w+)(?:\[(\d+)\])?", names):
            fields.append((name, element, (int(length),) if length else ()))
    dtype = np.dtype(fields, align=True)
    if fields[0][1] != _PLAIN_TYPES["TensorMap"]:
        return dtype
    # numpy cannot express 64-byte alignment. So tensor maps come first in their struct, and its size is rounded up.
    size = dtype.itemsize + -dtype.itemsize % _TENSOR_MAP_ALIGNMENT
    padded: Any = {"names": dtype.names, "formats": [dtype[i] for i in range(len(fields))], "itemsize": size}
    return cast(np.dtype[np.void], np.dtype(padded, align=True))


def source_digest() -> str:
    """A hash of the files in `kernels/`, which changes whenever a kernel or its launcher does."""
    sources = sorted((file for file in _FOLDER.iterdir() if file.is_file()), key=lambda file: file.name)
    return hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()
