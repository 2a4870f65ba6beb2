"""The tasks, one per file. Each turns a network's outputs into a result for each photo."""

from typing import Any

from convserve.engine.graph import Graph
from convserve.models.checkpoint import Checkpoint
from convserve.models.tasks.classification import Classification
from convserve.models.tasks.detection import ObjectDetection
from convserve.models.tasks.embedding import Embedding
from convserve.models.tasks.image import ImageToImage
from convserve.models.tasks.regression import Regression
from convserve.models.tasks.segmentation import Segmentation
from convserve.models.tasks.task import Task
from convserve.models.tasks.text import TextRecognition
from convserve.models.tasks.text_detection import TextDetection

TASKS: list[type[Task[Any, Any]]] = [
    Classification,
    Regression,
    ObjectDetection,
    Segmentation,
    Embedding,
    ImageToImage,
    TextRecognition,
]


def choose_task(model_name: str, checkpoint: Checkpoint) -> tuple[Task[Any, Any], Graph]:
    """A checkpoint's task, and the graph that a backend runs for it."""
    graph = graph_for(checkpoint)
    return _task_type(checkpoint)(model_name, checkpoint), graph


def graph_for(checkpoint: Checkpoint) -> Graph:
    """The checkpoint's graph, with its task's extras if it takes photos."""
    return _task_type(checkpoint).graph_for(checkpoint) if checkpoint.preprocessing else checkpoint.graph


def _task_type(checkpoint: Checkpoint) -> type[Task[Any, Any]]:
    if checkpoint.detector and checkpoint.detector.finds_text:
        return TextDetection
    return next(task for task in TASKS if task.name == checkpoint.task)
