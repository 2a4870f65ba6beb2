"""What every reader returns."""

from dataclasses import dataclass
from typing import Literal

from convserve.engine.graph import Graph
from convserve.models.preprocessing import Preprocessing
from convserve.models.scores import Scores

InputSize = tuple[int, int, int]
"""Channels, height, width."""


@dataclass(frozen=True)
class Checkpoint:
    graph: Graph
    format: Literal["timm", "transformers", "onnx", "paddle"]
    architecture: str | None = None
    preprocessing: Preprocessing | None = None
    """Without it the model takes tensors, but no images."""
    labels: tuple[str, ...] | None = None
    scores: Scores = "softmax"
    """What turns the first output into probabilities: none, if the graph has done so itself."""
    why_no_images: str = "it comes with no preprocessing"
    """For a model without preprocessing: what is missing, and where to put it."""
