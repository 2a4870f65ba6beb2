"""Embedding: a model's output for a photo, as one vector."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from convserve.engine.ops import Array
from convserve.models.checkpoint import Checkpoint
from convserve.models.images.preprocessing import Geometry
from convserve.models.tasks.task import NUMBER_BYTES, Outputs, Result, Table, Task


@dataclass(frozen=True)
class EmbeddingOptions:
    embedding: bool = False
    """Ignored. It is accepted so that the same request gets an embedding from a classifier and from an embedder."""


@dataclass(frozen=True)
class Embedded(Result):
    embedding: Array

    def to_python(self) -> Array:
        return self.embedding

    def to_table(self) -> Table:
        """One row, with a column for each feature."""
        return Table(_columns(len(self.embedding)), [list(self.embedding)])

    def to_text(self) -> list[str]:
        start = ", ".join(f"{value:.4g}" for value in self.embedding[:4])
        return [f"{len(self.embedding):8,}  values, starting {start}"]


class Embedding(Task[EmbeddingOptions, Embedded]):
    name = "embedding"
    produces = "embeddings"
    options_type = EmbeddingOptions
    result_type = Embedded

    def __init__(self, model_name: str, checkpoint: Checkpoint) -> None:
        super().__init__(model_name, checkpoint)
        self._length = prod(checkpoint.graph.outputs[self.output].shape)

    @property
    def columns(self) -> tuple[str, ...]:
        return _columns(self._length)

    def check_options(self, options: EmbeddingOptions) -> EmbeddingOptions:
        self.require_preprocessing()
        return options

    def needed_outputs(self, options: EmbeddingOptions) -> tuple[str, ...]:
        return (self.output,)

    def result_bytes(self, options: EmbeddingOptions) -> int:
        return super().result_bytes(options) + self._length * NUMBER_BYTES

    def describe(self) -> dict[str, object]:
        return super().describe() | {"embedding": self._preprocessing is not None}

    def _results(
        self, outputs: Outputs, geometries: Sequence[Geometry], options: Sequence[EmbeddingOptions]
    ) -> list[Embedded]:
        rows = zip(outputs[self.output], geometries, strict=True)
        return [Embedded(row.ravel(), **self.common_fields(geometry)) for row, geometry in rows]


def _columns(length: int) -> tuple[str, ...]:
    return tuple(map(str, range(length)))
