"""Writes embeddings to a .npy file as they come, so that a million photos need no more memory than ten."""

import json
from pathlib import Path
from typing import Self

from numpy.lib.format import write_array_header_1_0

from convserve.engine.errors import InputError
from convserve.engine.ops import Array
from convserve.service.cli.terminal import notice


class EmbeddingsFile:
    """`NAME.npy`, and the list of its rows' files in `NAME.files.json`. A failed run replaces neither."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._partial = path.with_suffix(".npy.partial")
        self._files: list[str] = []
        self._width = 0

    def __enter__(self) -> Self:
        try:
            self._stream = self._partial.open("wb")
        except OSError as error:
            raise InputError(f"cannot write {self._path}: {error.strerror}") from None
        return self

    def append(self, file: str, embedding: Array) -> None:
        if not self._files:
            self._width = len(embedding)
            self._write_header()
        self._stream.write(embedding.astype("<f4").tobytes())
        self._files.append(file)

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None and self._files:
                self._finish()
        finally:
            self._stream.close()
            self._partial.unlink(missing_ok=True)

    def _finish(self) -> None:
        self._write_header()
        self._stream.close()
        index = self._path.with_suffix(".files.json")
        index.write_text(json.dumps(self._files, indent=0) + "\n")
        self._partial.replace(self._path)
        notice(
            f"saved {len(self._files):,} x {self._width} embeddings in {self._path}, their files in {index}"
        )

    def _write_header(self) -> None:
        """Over the earlier one: numpy pads a header so that the first axis can grow in place."""
        self._stream.seek(0)
        shape = len(self._files), self._width
        write_array_header_1_0(self._stream, {"descr": "<f4", "fortran_order": False, "shape": shape})
