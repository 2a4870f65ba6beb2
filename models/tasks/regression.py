"""Regression: a model's raw output values for a photo, each with its label."""

from collections.abc import Sequence

from convserve.engine.graph import Graph
from convserve.models.checkpoint import Checkpoint
from convserve.models.tasks.classification import (
    Classification,
    Classified,
    ClassOptions,
    Ranking,
    with_head,
)
from convserve.models.tasks.task import Outputs


class Regressed(Classified):
    """Its predictions' scores are the model's raw values."""

    def to_text(self) -> list[str]:
        return [f"{each.score:8.6g}  {each.label}" for each in self.predictions]

    def caption(self) -> None:
        return None


class Regression(Classification):
    """Gives every value, in the model's order. Its head has an embedding and a heat map, as a classifier's has."""

    name = "regression"
    produces = "values"
    result_type = Regressed

    @staticmethod
    def graph_for(checkpoint: Checkpoint) -> Graph:
        return with_head(checkpoint)

    def _listed(self, options: ClassOptions) -> int:
        return self.classes

    def _source(self, options: ClassOptions) -> str:
        return self.output

    def _rankings(self, outputs: Outputs, options: Sequence[ClassOptions]) -> list[Ranking]:
        return [list(enumerate(row)) for row in outputs[self.output].reshape(len(options), -1).tolist()]
