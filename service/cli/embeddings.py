"""Writes embeddings to a .npy file as they come, so that a million photos need no more memory than ten."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from numpy.lib.format import write_array_header_1_0

from convserve.engine.atomic import atomic_files
from convserve.engine.ops import Array
from convserve.service.cli.terminal import notice


class EmbeddingRows:
    """A growing .npy array, and the file that each of its rows came from."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.files: list[str] = []
        self.width = 0

    def append(self, file: str, embedding: Array) -> None:
        if not self.files:
            self.width = len(embedding)
            self.write_header()
        self._stream.write(embedding.astype("<f4").tobytes())
        self.files.append(file)

    def write_header(self) -> None:
        """Writes the .npy header, or overwrites it. NumPy pads a header so that the first axis can grow in place."""
        self._stream.seek(0)
        shape = len(self.files), self.width
        write_array_header_1_0(self._stream, {"descr": "<f4", "fortran_order": False, "shape": shape})


class _NoRows(Exception):
    """No photo could be read, so the earlier files stay."""


@contextmanager
def saving_embeddings(path: Path) -> Iterator[EmbeddingRows]:
    """Writes `NAME.npy`, and the list of its rows' files in `NAME.files.json`. A failed run replaces neither."""
    index = path.with_suffix(".files.json")
    with suppress(_NoRows):
        with atomic_files(path, index) as (array_stream, index_stream):
            yield (rows := EmbeddingRows(array_stream))
            if not rows.files:
                raise _NoRows
            rows.write_header()
            index_stream.write(f"{json.dumps(rows.files, indent=0)}\n".encode())
        notice(f"saved {len(rows.files):,} x {rows.width} embeddings in {path}, their files in {index}")
