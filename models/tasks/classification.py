"""A photo's most probable classes and, on request, its embedding and a heat map."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import ClassVar, Self

import numpy as np

from convserve.engine.errors import InputError, require
from convserve.engine.graph import Graph
from convserve.engine.ops import Array, Reshape
from convserve.engine.selections import TopK
from convserve.engine.tracer import Tracer
from convserve.models.checkpoint import Checkpoint, TaskName, vector_length
from convserve.models.images.preprocessing import Box, Geometry
from convserve.models.tasks.head import activation_maps, find_head
from convserve.models.tasks.scores import probabilities
from convserve.models.tasks.task import NUMBER_BYTES, Outputs, Result, Table, Task

# The values after and before the head's global pool, under names that cannot clash with a model's outputs.
POOLED = "head:pooled"
FEATURES = "head:features"
TOP = "classification:top"
_RANKED = 10
"""How many classes the device ranks. A request for more fetches the whole output."""
_COLUMNS = "index", "label", "score"

Ranking = Sequence[tuple[int, float]]
"""The index and score of each class that a photo's result lists."""


@dataclass(frozen=True)
class ClassOptions:
    top_k: int | None = field(
        default=None,
        metadata={
            "ge": 1,
            "description": "How many classes to return: by default 5, or all if there are fewer.",
        },
    )
    embedding: bool = field(
        default=False, metadata={"description": "Also return a classifier's pooled features."}
    )
    heatmap: bool = field(
        default=False, metadata={"description": "Also return the top class's activation map."}
    )


@dataclass(frozen=True)
class Prediction:
    index: int
    label: str
    score: float
    """A probability or, from a regression, the raw value."""


@dataclass(frozen=True)
class Heatmap:
    values: list[list[float]]
    """The top class's activation map over `box`, row by row, from 0 to 1."""
    box: Box


@dataclass(frozen=True)
class Classified(Result):
    predictions: list[Prediction]
    embedding: Array | None = None
    heatmap: Heatmap | None = None

    def to_python(self) -> list[Prediction]:
        return self.predictions

    def to_table(self) -> Table:
        return Table(_COLUMNS, [(p.index, p.label, p.score) for p in self.predictions])

    def to_text(self) -> list[str]:
        return [f"{each.score:8.2%}  {each.label}" for each in self.predictions]

    def caption(self) -> tuple[str, float] | None:
        return self.predictions[0].label, self.predictions[0].score

    def without_extras(self) -> Self:
        return replace(self, embedding=None, heatmap=None)


def with_head(checkpoint: Checkpoint) -> Graph:
    """The checkpoint's graph with the values around its head's pool, if it has one, as extras."""
    if (head := find_head(checkpoint.graph, checkpoint.main_output)) is None:
        return checkpoint.graph
    features = {} if head.weight is None else {FEATURES: head.pool.inputs[0]}
    return replace(checkpoint.graph, extras={POOLED: head.pool.output, **features})


class Classification(Task[ClassOptions, Classified]):
    """Ranks the classes of one output. If its meaning is unknown, `classes` is 0 and photos are refused."""

    name: ClassVar[TaskName] = "classification"
    produces = "labels"
    options_type = ClassOptions
    result_type = Classified
    columns = _COLUMNS

    def __init__(self, model_name: str, checkpoint: Checkpoint) -> None:
        super().__init__(model_name, checkpoint)
        self._why_no_predictions = checkpoint.why_no_predictions or (
            f"its output {self.output} of shape {list(checkpoint.main_output_shape)} is not one number for each class"
        )
        if classes := 0 if checkpoint.why_no_predictions else vector_length(checkpoint.main_output_shape):
            self.labels = checkpoint.labels or tuple(map(str, range(classes)))
            require(self.classes == classes, f"there are {self.classes} labels for {classes} classes")
        self._scores = checkpoint.scores
        extras = with_head(checkpoint).extras if classes and checkpoint.preprocessing else {}
        self._extras = {name: value.shape for name, value in extras.items()}

    @staticmethod
    def graph_for(checkpoint: Checkpoint) -> Graph:
        graph = with_head(checkpoint)
        tracer, logits = Tracer.after(graph), graph.outputs[checkpoint.main_output]
        if not (classes := vector_length(logits.shape)):
            return checkpoint.graph
        if logits.shape != (1, classes):
            logits = tracer.apply("classification:flatten", Reshape((1, classes)), logits)
        top = tracer.apply(TOP, TopK(min(classes, _RANKED), checkpoint.scores), logits)
        return tracer.graph(graph.outputs, {**graph.extras, TOP: top})

    def options(self, top_k: int | None = None, **asked: object) -> ClassOptions:
        self._require_classes()  # first, since this explains more than an unknown option would
        return super().options(top_k, **asked)

    def _require_classes(self) -> None:
        self.require_preprocessing()
        if not self.classes:
            raise InputError(
                f"{self.model_name} gives tensors but no predictions, because {self._why_no_predictions}"
            )

    def check_options(self, options: ClassOptions) -> ClassOptions:
        self._require_classes()
        model, top_k = self.model_name, min(5, self.classes) if options.top_k is None else options.top_k
        if not 1 <= top_k <= self.classes:
            raise InputError(f"top_k must be from 1 to {self.classes}, the number of classes, not {top_k}")
        if options.embedding and POOLED not in self._extras:
            raise InputError(f"{model} has no embedding: no global pool leads to its output")
        if options.heatmap and FEATURES not in self._extras:
            raise InputError(
                f"{model} has no heat map: its head is not a global pool followed by one linear layer"
            )
        return replace(options, top_k=top_k)

    def needed_outputs(self, options: ClassOptions) -> tuple[str, ...]:
        for_heatmap = (self.output, FEATURES) * options.heatmap
        return (self._source(options),) + (POOLED,) * options.embedding + for_heatmap

    def result_bytes(self, options: ClassOptions) -> int:
        numbers = prod(self._extras[POOLED]) if options.embedding else 0
        if options.heatmap:
            numbers += 2 * prod(self._extras[FEATURES][2:])  # float64 prints twice the digits
        fetched = 4 * self.classes if self.output in self.needed_outputs(options) else 0
        listed = self._prediction_count(options) * self._entry_bytes
        return super().result_bytes(options) + fetched + listed + numbers * NUMBER_BYTES

    def describe(self) -> dict[str, object]:
        return super().describe() | {"embedding": POOLED in self._extras, "heatmap": FEATURES in self._extras}

    def reduce(self, graph: Graph, outputs: Outputs) -> Outputs:
        """Replaces each photo's features with the activation map of its top class."""
        if FEATURES in outputs and (head := find_head(graph, self.output)) and head.weight is not None:
            best = outputs[self.output].reshape(-1, self.classes).argmax(1)
            return {**outputs, FEATURES: activation_maps(outputs[FEATURES], head.weight[best])}
        return outputs

    def _results(
        self, outputs: Outputs, geometries: Sequence[Geometry], options: Sequence[ClassOptions]
    ) -> list[Classified]:
        photos = zip(self._rankings(outputs, options), geometries, options, strict=True)
        return [
            self.result_type(
                [Prediction(index, self.labels[index], score) for index, score in ranking],
                outputs[POOLED][row].ravel() if asked.embedding else None,
                Heatmap(outputs[FEATURES][row].tolist(), geometry.box) if asked.heatmap else None,
                **self.common_fields(geometry),
            )
            for row, (ranking, geometry, asked) in enumerate(photos)
        ]

    def _prediction_count(self, options: ClassOptions) -> int:
        """How many classes a result has."""
        return options.top_k or 1

    def _source(self, options: ClassOptions) -> str:
        """The name of the output from which the classes are listed: the device's top-k, or all the logits."""
        return TOP if (options.top_k or 1) <= _RANKED else self.output

    def _rankings(self, outputs: Outputs, options: Sequence[ClassOptions]) -> list[Ranking]:
        def ranking(row: int, asked: ClassOptions) -> Ranking:
            if self._source(asked) == TOP:
                return [(int(index), score) for score, index in outputs[TOP][row, : asked.top_k].tolist()]
            logits = outputs[self.output][row].reshape(1, -1)
            best = np.argsort(-logits[0], kind="stable")[: asked.top_k]  # ties go as they do on the device
            return list(
                zip(best.tolist(), probabilities(logits, self._scores)[0, best].tolist(), strict=True)
            )

        return [ranking(row, asked) for row, asked in enumerate(options)]
