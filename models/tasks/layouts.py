"""Reads a detector's output. There is one small class for each layout, so the detection task knows of none.

An "anchor" is one place in the output where a box may be: a cell of a grid, a query, or a row of final detections.
A "candidate" is a row of a box's four numbers, its score, its class and its anchor.
An anchor's "extra columns" follow its scores: keypoints, mask coefficients or an angle.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import prod

import numpy as np

from convserve.engine.cut import OPEN
from convserve.engine.graph import Graph, Value
from convserve.engine.ops import Activation, Array, Concat, Slice, Softmax, Transpose
from convserve.engine.tracer import Tracer
from convserve.engine.window import Pair
from convserve.models.checkpoint import Checkpoint
from convserve.models.detector import Layout
from convserve.models.tasks.scores import probabilities
from convserve.models.tasks.task import Outputs

SCORE, CLASS, ANCHOR = 4, 5, 6
"""The columns of a candidate's row, after the four of its box."""
_SWAP = Transpose((0, 2, 1))
_MOST_ROWS = 30_000


class GraphSlicer:
    """Appends slices and transposes to a network, but none that would only undo the network's own last steps."""

    def __init__(self, graph: Graph) -> None:
        self.outputs, self.tracer = graph.outputs, Tracer.after(graph)
        self._producers = graph.producers

    def rows(self, value: Value, start: int, stop: int) -> Value:
        """Slices axis 1. If the slice lies in one input of a concatenation, it reads that input, to save a copy."""
        if (start, stop) == (0, value.shape[1]):
            return value
        if (node := self._producers.get(value)) and node.op == Concat(1):
            offset = 0
            for part in node.inputs:
                if offset <= start and stop <= offset + part.shape[1]:
                    return self.rows(part, start - offset, stop - offset)
                offset += part.shape[1]
        ranges = range(1), range(start, stop), range(value.shape[2])
        return self.tracer.apply("detection:slice", Slice(ranges), value)

    def swapped(self, value: Value) -> Value:
        """Swaps axes 1 and 2. If the network has just swapped them, it returns the value from before that."""
        if (node := self._producers.get(value)) and node.op == _SWAP:
            return node.inputs[0]
        return self.tracer.apply("detection:swap", _SWAP, value)


class LayoutReader:
    """Reads one layout. A method that takes `outputs` takes one photo's, without the batch axis."""

    anchor_axis = 1
    in_fractions = False
    """Whether boxes are in fractions of the input's sides, and not in its pixels."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        assert checkpoint.detector, "a reader that names the task detection also says how to read the output"
        self.detector, self._main, self._scores = (
            checkpoint.detector,
            checkpoint.main_output,
            checkpoint.scores,
        )

    @property
    def output_names(self) -> tuple[str, ...]:
        """The network's outputs that the methods which take `outputs` read."""
        detector = self.detector
        return self._main, *filter(None, (detector.boxes, detector.class_indices, detector.keypoints_output))

    def anchors(self, graph: Graph) -> int:
        """How many anchors there are, or at most, if that depends on the photo."""
        count = graph.outputs[self._main].shape[self.anchor_axis]
        return _MOST_ROWS if count == OPEN else count

    def extra_columns(self, outputs: Outputs) -> Array:
        """[anchors, extra columns], of which most layouts have none."""
        return outputs[self._main][:, :0]

    def corners(self, candidates: Array, size: Pair) -> Array:
        """Each candidate's left, top, right and bottom, in the pixels of an input of this height and width."""
        boxes = candidates[:, :4]
        if self.in_fractions:
            boxes = boxes * np.array(size[::-1] * 2, np.float32)
        return boxes if self.detector.corners else to_corners(boxes[:, :2], boxes[:, 2:])


class ScoresByClass(LayoutReader, ABC):
    """A layout in which each anchor has a score for each class, so that the candidates have yet to be ranked."""

    @abstractmethod
    def candidate_inputs(self, graph: GraphSlicer) -> list[Value]:
        """The inputs of `Candidates`: the boxes, the scores and any objectness, each as [1, rows, anchors]."""

    @abstractmethod
    def boxes_and_scores(self, outputs: Outputs) -> tuple[Array, Array]:
        """The host's version of `candidate_inputs`: boxes [anchors, 4] and scores [anchors, classes]."""

    def extra_rows(self, graph: GraphSlicer) -> Value | None:
        """The graph's version of `extra_columns`, as [1, extra columns, anchors], if there are any."""
        return None


class ChosenBoxes(LayoutReader, ABC):
    """A layout in which the network has chosen its best boxes, and each one's class."""

    @abstractmethod
    def candidates(self, outputs: Outputs) -> Array:
        """All of the candidates, in any order."""


class YoloV8(ScoresByClass):
    """[4 + classes + extra columns, anchors]."""

    anchor_axis = 2

    def candidate_inputs(self, graph: GraphSlicer) -> list[Value]:
        head = graph.outputs[self._main]
        return [graph.rows(head, 0, 4), graph.rows(head, 4, 4 + self.detector.classes)]

    def boxes_and_scores(self, outputs: Outputs) -> tuple[Array, Array]:
        head = outputs[self._main]
        return head[:4].T, head[4 : 4 + self.detector.classes].T

    def extra_rows(self, graph: GraphSlicer) -> Value | None:
        head, start = graph.outputs[self._main], 4 + self.detector.classes
        return graph.rows(head, start, head.shape[1]) if start < head.shape[1] else None

    def extra_columns(self, outputs: Outputs) -> Array:
        return outputs[self._main][4 + self.detector.classes :].T


class YoloV5(ScoresByClass):
    """[anchors, 4 + objectness + classes + extra columns]. A score is the objectness times the class's score."""

    def candidate_inputs(self, graph: GraphSlicer) -> list[Value]:
        head = graph.swapped(graph.outputs[self._main])
        scores = [] if self.detector.objectness_alone else [graph.rows(head, 5, 5 + self.detector.classes)]
        return [graph.rows(head, 0, 4), *scores, graph.rows(head, 4, 5)]

    def boxes_and_scores(self, outputs: Outputs) -> tuple[Array, Array]:
        head = outputs[self._main]
        objectness, scores = head[:, 4:5], head[:, 5 : 5 + self.detector.classes]
        return head[:, :4], objectness if self.detector.objectness_alone else objectness * scores

    def extra_rows(self, graph: GraphSlicer) -> Value | None:
        head, start = graph.outputs[self._main], 5 + self.detector.classes
        return graph.rows(graph.swapped(head), start, head.shape[2]) if start < head.shape[2] else None

    def extra_columns(self, outputs: Outputs) -> Array:
        return outputs[self._main][:, 5 + self.detector.classes :]


class YoloX(YoloV5):
    """As YOLOv5, but a box's centre is an offset from its cell, and its sides are logarithms, both in strides."""

    def corners(self, candidates: Array, size: Pair) -> Array:
        cells, strides = _cells(candidates[:, ANCHOR].astype(np.intp), self.detector.strides, size)
        centres, sides = candidates[:, :2] + cells, np.exp(np.minimum(candidates[:, 2:4], 20))
        return to_corners(centres * strides, sides * strides)


class YoloNas(ScoresByClass):
    """[anchors, classes], beside [anchors, 4]."""

    def candidate_inputs(self, graph: GraphSlicer) -> list[Value]:
        head = graph.outputs[self._main]
        if self._scores != "none":
            function = Softmax(2) if self._scores == "softmax" else Activation("Sigmoid")
            head = graph.tracer.apply("detection:scores", function, head)
        boxes = graph.swapped(graph.outputs[self.detector.boxes])
        return [boxes, graph.rows(graph.swapped(head), 0, self.detector.classes)]

    def boxes_and_scores(self, outputs: Outputs) -> tuple[Array, Array]:
        scores = probabilities(outputs[self._main], self._scores)
        return outputs[self.detector.boxes], scores[:, : self.detector.classes]


class Detr(YoloNas):
    """As YOLO-NAS, but the scores may be logits, and a last class may mean no object."""

    in_fractions = True


class RtDetrByClass(ScoresByClass):
    """[queries, 4 + classes], as Ultralytics exported RT-DETR before it chose the best classes in the graph."""

    in_fractions = True

    def candidate_inputs(self, graph: GraphSlicer) -> list[Value]:
        head = graph.swapped(graph.outputs[self._main])
        return [graph.rows(head, 0, 4), graph.rows(head, 4, head.shape[1])]

    def boxes_and_scores(self, outputs: Outputs) -> tuple[Array, Array]:
        return outputs[self._main][:, :4], outputs[self._main][:, 4:]


class YoloV10(ChosenBoxes):
    """[boxes, 4 + score + class + extra columns]."""

    def candidates(self, outputs: Outputs) -> Array:
        rows = outputs[self._main]
        return _numbered(rows[:, :4], rows[:, 4], rows[:, 5])

    def extra_columns(self, outputs: Outputs) -> Array:
        return outputs[self._main][:, 6:]


class RtDetr(YoloV10):
    in_fractions = True


class YoloV7Table(ChosenBoxes):
    """[boxes, photo + 4 + class + score]."""

    def candidates(self, outputs: Outputs) -> Array:
        rows = outputs[self._main]
        return _numbered(rows[:, 1:5], rows[:, 6], rows[:, 5])


class YoloNasTable(ChosenBoxes):
    """[boxes, photo + 4 + score + class]."""

    def candidates(self, outputs: Outputs) -> Array:
        rows = outputs[self._main]
        return _numbered(rows[:, 1:5], rows[:, 5], rows[:, 6])


class Torchvision(ChosenBoxes):
    """Separate outputs of [boxes, 4], scores, classes and perhaps keypoints."""

    def candidates(self, outputs: Outputs) -> Array:
        detector = self.detector
        return _numbered(outputs[detector.boxes], outputs[self._main], outputs[detector.class_indices])

    def extra_columns(self, outputs: Outputs) -> Array:
        if not self.detector.keypoints_output:
            return outputs[self.detector.boxes][:, :0]
        keypoints = outputs[self.detector.keypoints_output]
        return keypoints.reshape(len(keypoints), prod(keypoints.shape[1:]))


_READERS: dict[Layout, type[ScoresByClass | ChosenBoxes]] = {
    "yolov5": YoloV5,
    "yolov7": YoloV5,
    "yolov7 table": YoloV7Table,
    "yolov8": YoloV8,
    "yolov10": YoloV10,
    "yolox": YoloX,
    "yolo-nas": YoloNas,
    "yolo-nas table": YoloNasTable,
    "detr": Detr,
    "rtdetr": RtDetr,
    "rtdetr by class": RtDetrByClass,
    "torchvision": Torchvision,
}


def reader_for(checkpoint: Checkpoint) -> ScoresByClass | ChosenBoxes:
    assert checkpoint.detector
    return _READERS[checkpoint.detector.layout](checkpoint)


def to_corners(centres: Array, sides: Array) -> Array:
    return np.concatenate([centres - sides / 2, centres + sides / 2], axis=1, dtype=np.float32)


def _numbered(boxes: Array, scores: Array, classes: Array) -> Array:
    """Candidates whose anchors are their row numbers."""
    return np.column_stack([boxes, scores, classes, np.arange(len(boxes))]).astype(np.float32)


def _cells(anchors: np.ndarray, strides: Sequence[int], size: Pair) -> tuple[Array, Array]:
    """Each anchor's column and row in its grid, and that grid's stride. Anchors are numbered grid by grid."""
    steps = np.array(strides)
    heights, widths = -(-size[0] // steps), -(-size[1] // steps)
    ends = np.cumsum(heights * widths)
    grid = np.searchsorted(ends, anchors, side="right")
    rows, columns = np.divmod(anchors - (ends - heights * widths)[grid], widths[grid])
    return np.stack([columns, rows], 1).astype(np.float32), steps[grid, None].astype(np.float32)
