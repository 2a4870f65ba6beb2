"""Text recognition: the characters in a picture of one line, from a network that was trained with CTC.

The network scores every character, and a blank, at each of many steps along the line. The text is each step's best
class, with repeats merged and then blanks dropped.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from convserve.engine.graph import Graph
from convserve.engine.ops import Array, Softmax
from convserve.engine.selections import BestPerStep
from convserve.engine.tracer import Tracer
from convserve.models.checkpoint import Checkpoint
from convserve.models.images.preprocessing import Geometry
from convserve.models.tasks.logical_order import logical_order
from convserve.models.tasks.task import Outputs, Result, Table, Task

STEPS = "text:steps"
"""Each step's best probability, and then each step's best class. The whole output is megabytes a line."""
_BLANK = 0
_COLUMNS = "text", "score"
_MOST_SQUEEZED = 1.1
"""A line that must be narrowed by more than this to fit the input gets a warning."""
_CHARACTER_BYTES = 32
"""The memory that one character of a reply takes: in a string, and escaped in JSON and in the socket's copy."""


@dataclass(frozen=True)
class TextOptions:
    pass


@dataclass(frozen=True)
class Recognized(Result):
    text: str
    score: float
    """The mean of its characters' probabilities, or 0 if it has none."""

    def to_table(self) -> Table:
        return Table(_COLUMNS, [(self.text, self.score)])

    def to_text(self) -> list[str]:
        return [f"{self.score:8.2%}  {self.text}"]

    def caption(self) -> tuple[str, float]:
        return self.text, self.score


class TextRecognition(Task[TextOptions, Recognized]):
    name = "text"
    produces = "lines of text"
    options_type = TextOptions
    result_type = Recognized
    columns = _COLUMNS

    def __init__(self, model_name: str, checkpoint: Checkpoint) -> None:
        super().__init__(model_name, checkpoint)
        self.labels = checkpoint.labels or ()
        self.threshold = checkpoint.text_threshold
        """The least score of a line that a pipeline keeps. Alone, the model returns whatever it reads."""
        widest = self._preprocessing.max_input_pixels // checkpoint.size[0] if self._preprocessing else 0
        most_steps = checkpoint.main_output_shape[1] * widest // checkpoint.size[1]
        self._most_characters = most_steps * max(map(len, self.labels), default=1)

    @staticmethod
    def graph_for(checkpoint: Checkpoint) -> Graph:
        graph, tracer = checkpoint.graph, Tracer.after(checkpoint.graph)
        scores = graph.outputs[checkpoint.main_output]
        if checkpoint.scores == "softmax":
            scores = tracer.apply("text:softmax", Softmax(2), scores)
        return tracer.graph(graph.outputs, {STEPS: tracer.apply(STEPS, BestPerStep(), scores)})

    def check_options(self, options: TextOptions) -> TextOptions:
        self.require_preprocessing()
        return options

    def needed_outputs(self, options: TextOptions) -> tuple[str, ...]:
        return (STEPS,)

    def result_bytes(self, options: TextOptions) -> int:
        return super().result_bytes(options) + self._most_characters * _CHARACTER_BYTES

    def _results(
        self, outputs: Outputs, geometries: Sequence[Geometry], options: Sequence[TextOptions]
    ) -> list[Recognized]:
        return list(map(self._read, outputs[STEPS], geometries))

    def _read(self, steps: Array, geometry: Geometry) -> Recognized:
        probabilities, classes = steps.reshape(2, -1)
        starts_character = (classes != _BLANK) & (np.diff(classes, prepend=_BLANK) != 0)
        text = "".join(self.labels[index] for index in classes[starts_character].astype(int).tolist())
        score = float(probabilities[starts_character].mean()) if starts_character.any() else 0.0
        return Recognized(logical_order(text), score, **self.common_fields(geometry, *_warnings(geometry)))


def _warnings(geometry: Geometry) -> list[str]:
    (width, height), (rows, columns) = geometry.size, geometry.crop.resized
    if (squeezed := width * rows / (height * columns)) <= _MOST_SQUEEZED:
        return []
    return [
        f"the line was made {squeezed:.1f} times narrower to fit the model's input, so characters may be lost"
    ]
