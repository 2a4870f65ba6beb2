"""Object detection. The device ranks the candidate boxes, and the host suppresses overlaps among the best.

A "crowded" photo has more candidates above the threshold than the device ranks. It runs a second time to fetch the
detector's whole output, which the host then ranks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from convserve.engine.errors import InputError
from convserve.engine.graph import Graph, Value
from convserve.engine.ops import Activation, Array, Concat, Reshape, Slice, Softmax, Transpose
from convserve.engine.selections import MAX_COUNT, Candidates
from convserve.engine.tracer import Tracer
from convserve.engine.window import Pair
from convserve.models.checkpoint import Checkpoint, Detector
from convserve.models.images.boxes import BoxPainter
from convserve.models.images.preprocessing import Geometry
from convserve.models.tasks.classification import Prediction
from convserve.models.tasks.scores import probabilities
from convserve.models.tasks.suppression import suppress, suppress_oriented
from convserve.models.tasks.task import (
    NUMBER_BYTES,
    Cutoff,
    Outputs,
    Result,
    RunAgain,
    Table,
    Task,
    fraction,
    ragged,
)

CANDIDATES = "detection:candidates"
ALL_CANDIDATES = "detection:all candidates"
"""A ragged output, only in a batch with a crowded photo: all of that photo's candidates, and none for the others."""
ANGLES = "detection:angles"
MAX_BEFORE_SUPPRESSION = 30_000
"""The most candidates that enter non-maximum suppression, as in Ultralytics and the original YOLOv5 and YOLOv7."""
_SCORE, _CLASS, _ANCHOR = 4, 5, 6
"""The columns of a candidate's row, after the four of its box."""
_CANDIDATE_BYTES = 7 * 4
_SWAP = Transpose((0, 2, 1))


@dataclass(frozen=True)
class DetectionOptions:
    threshold: float | None = field(
        default=None,
        metadata={
            "ge": 0,
            "le": 1,
            "description": "The score that a box, or a pixel of a mask, must exceed.",
        },
    )
    iou: float | None = field(
        default=None,
        metadata={
            "ge": 0,
            "le": 1,
            "description": "If two boxes of one class have a higher IoU, the lower-scoring one is dropped.",
        },
    )
    max_detections: int | None = field(
        default=None, metadata={"ge": 1, "description": "The most boxes to return."}
    )


@dataclass(frozen=True)
class Detection(Prediction):
    box: tuple[float, float, float, float]
    """Left, top, right and bottom, in the upright photo's pixels."""


@dataclass(frozen=True)
class Detected(Result):
    can_draw = True

    detections: list[Detection]
    """Best first."""

    def to_python(self) -> list[Detection]:
        return self.detections

    def to_table(self) -> Table:
        rows = [(each.index, each.label, each.score, *each.box) for each in self.detections]
        return Table(("index", "label", "score", "left", "top", "right", "bottom"), rows)

    def to_text(self) -> list[str]:
        return [f"{each.score:8.2%}  {each.label}  {[*map(round, each.box)]}" for each in self.detections]

    def draw(self, photo: Image.Image) -> Image.Image:
        painter = BoxPainter(drawing := photo.copy())
        for each in reversed(self.detections):  # so that the best box is on top
            painter.draw(each.box, each.index, each.label, each.score)
        return drawing


class ObjectDetection(Task[DetectionOptions, Detected]):
    name = "detection"
    produces = "boxes"
    options_type = DetectionOptions
    result_type = Detected

    def __init__(self, model_name: str, checkpoint: Checkpoint) -> None:
        super().__init__(model_name, checkpoint)
        self._detector = detector = _detector_of(checkpoint)
        self.labels = checkpoint.labels or tuple(map(str, range(detector.classes)))
        self._source = self.output if detector.layout == "yolov10" else CANDIDATES
        self._scores = checkpoint.scores
        anchor_axis = 2 if detector.layout == "yolov8" else 1
        graphs = checkpoint.graph, *checkpoint.other_sizes
        self._most_anchors = max(graph.outputs[self.output].shape[anchor_axis] for graph in graphs)
        self._candidates_per_anchor = detector.classes if detector.every_class else 1
        candidates = min(self._most_anchors * self._candidates_per_anchor, MAX_BEFORE_SUPPRESSION)
        self.max_output_bytes = (MAX_COUNT + candidates) * _CANDIDATE_BYTES

    @staticmethod
    def graph_for(checkpoint: Checkpoint) -> Graph:
        graph, detector = checkpoint.graph, _detector_of(checkpoint)
        if detector.layout == "yolov10":  # it gives its best candidates itself
            return graph
        tracer, head, classes = Tracer.after(graph), graph.outputs[checkpoint.main_output], detector.classes

        def rows(value: Value, start: int, stop: int) -> Value:
            """Slices axis 1. If the slice lies in one input of a concatenation, it reads that input, to save a copy."""
            if (start, stop) == (0, value.shape[1]):
                return value
            if (node := graph.producers.get(value)) and node.op == Concat(1):
                offset = 0
                for part in node.inputs:
                    if offset <= start and stop <= offset + part.shape[1]:
                        return rows(part, start - offset, stop - offset)
                    offset += part.shape[1]
            return tracer.apply(
                "detection:slice", Slice((range(1), range(start, stop), range(value.shape[2]))), value
            )

        def by_anchor(value: Value) -> Value:
            """Swaps axes 1 and 2. If the network has just swapped them, it returns the value from before that."""
            node = graph.producers.get(value)
            return (
                node.inputs[0] if node and node.op == _SWAP else tracer.apply("detection:swap", _SWAP, value)
            )

        if detector.layout == "yolov8":
            parts = [rows(head, 0, 4), rows(head, 4, 4 + classes)]
        elif detector.layout == "detr":
            if checkpoint.scores != "none":
                function = Softmax(2) if checkpoint.scores == "softmax" else Activation("Sigmoid")
                head = tracer.apply("detection:scores", function, head)
            parts = [by_anchor(graph.outputs[detector.boxes]), rows(by_anchor(head), 0, classes)]
        else:
            head = by_anchor(head)
            scores = [] if detector.objectness_alone else [rows(head, 5, 5 + classes)]
            parts = [rows(head, 0, 4), *scores, rows(head, 4, 5)]
        anchors = parts[0].shape[2]
        count = min(anchors, _ranked_on_device(detector))
        extras = {CANDIDATES: tracer.apply(CANDIDATES, Candidates(count, detector.every_class), *parts)}
        if detector.oriented:
            extras[ANGLES] = tracer.apply(ANGLES, Reshape((1, anchors)), rows(head, 4 + classes, 5 + classes))
        return tracer.graph(graph.outputs, extras)

    def check_options(self, options: DetectionOptions) -> DetectionOptions:
        self.require_preprocessing()
        detector = self._detector
        limit = detector.max_detections if options.max_detections is None else options.max_detections
        if limit < 1:
            raise InputError(f"max_detections must be at least 1, not {limit}")
        iou = fraction("iou", options.iou, detector.iou or 0)
        threshold = fraction("threshold", options.threshold, detector.threshold)
        return DetectionOptions(threshold, None if detector.iou is None else iou, limit)

    def needed_outputs(self, options: DetectionOptions) -> tuple[str, ...]:
        return (self._source, ALL_CANDIDATES) + (ANGLES,) * self._detector.oriented

    def cutoff(self, options: DetectionOptions) -> Cutoff | None:
        return (
            (options.threshold or 0, self._most_candidates(options)) if self._source == CANDIDATES else None
        )

    def complete_candidates(
        self, outputs: Outputs, cutoffs: Sequence[Cutoff | None], run_again: RunAgain
    ) -> Outputs:
        ranked = outputs[CANDIDATES]
        count, last_scores = ranked.shape[1], ranked[:, -1, _SCORE]
        every_anchor_is_ranked = count < _ranked_on_device(self._detector) or count == self._most_anchors
        if every_anchor_is_ranked and self._candidates_per_anchor == 1:
            return outputs
        crowded = {
            row: cutoff
            for row, cutoff in enumerate(cutoffs)
            if cutoff and last_scores[row] > cutoff[0] and count < cutoff[1]
        }
        if not crowded:
            return outputs
        heads = run_again(list(crowded), (self.output, self._detector.boxes))
        candidates = [ranked[0, :0]] * len(ranked)
        for index, (row, cutoff) in enumerate(crowded.items()):
            boxes, scores = self._boxes_and_scores({name: x[index] for name, x in heads.items()})
            candidates[row] = _rank(boxes, scores, self._detector.every_class, *cutoff)
        return {**outputs, ALL_CANDIDATES: ragged(candidates)}

    def _most_candidates(self, options: DetectionOptions) -> int:
        """How many of the best candidates a result can depend on. Without suppression, that is `max_detections`."""
        return (options.max_detections or 0) if options.iou is None else MAX_BEFORE_SUPPRESSION

    def _boxes_and_scores(self, outputs: Outputs) -> tuple[Array, Array]:
        """One photo's boxes [anchors, 4] and scores [anchors, classes]: the host's version of `graph_for`."""
        detector, head = self._detector, outputs[self.output]
        if detector.layout == "yolov8":
            return head[:4].T, head[4 : 4 + detector.classes].T
        if detector.layout == "detr":
            return outputs[detector.boxes], probabilities(head, self._scores)[:, : detector.classes]
        objectness, scores = head[:, 4:5], head[:, 5 : 5 + detector.classes]
        return head[:, :4], objectness if detector.objectness_alone else objectness * scores

    def result_bytes(self, options: DetectionOptions) -> int:
        candidates = min(self._most_anchors * self._candidates_per_anchor, self._most_candidates(options))
        boxes = min(options.max_detections or 0, candidates)
        return super().result_bytes(options) + boxes * (self._entry_bytes + 4 * 2 * NUMBER_BYTES)

    def describe(self) -> dict[str, object]:
        defaults = {key: getattr(self._detector, key) for key in ("threshold", "iou", "max_detections")}
        return super().describe() | defaults

    def _results(
        self, outputs: Outputs, geometries: Sequence[Geometry], options: Sequence[DetectionOptions]
    ) -> list[Detected]:
        angles = outputs[ANGLES] if self._detector.oriented else [None] * len(options)
        candidates = list(outputs[self._source])
        for row, complete in enumerate(outputs.get(ALL_CANDIDATES, ())):
            if len(complete):
                candidates[row] = complete
        return list(map(self._detect, candidates, angles, geometries, options))

    def _detect(
        self, candidates: Array, angles: Array | None, geometry: Geometry, options: DetectionOptions
    ) -> Detected:
        found, limit = (
            candidates[candidates[:, _SCORE] > (options.threshold or 0)],
            options.max_detections or 0,
        )
        if self._source != CANDIDATES:
            found = found[np.argsort(-found[:, _SCORE], kind="stable")]
        if angles is not None:
            angles = angles[found[:, _ANCHOR].astype(np.intp)]
        corners = self._corners(found, angles, geometry.crop.size)
        groups = found[:, _CLASS] * (not self._detector.across_classes)
        if options.iou is None:
            kept = np.arange(min(len(found), limit))
        elif angles is None:
            kept = suppress(corners, groups, options.iou, limit)
        else:
            kept = suppress_oriented(found[:, :4], angles, groups, options.iou, limit)

        boxes = geometry.clip(geometry.to_photo(corners[kept])).round(2).tolist()
        scores, indices = found[kept, _SCORE].tolist(), found[kept, _CLASS].astype(int).tolist()
        detections = [
            Detection(
                index, self.labels[index] if 0 <= index < self.classes else str(index), score, tuple(box)
            )
            for index, score, box in zip(indices, scores, boxes, strict=True)
        ]
        return Detected(detections, **self.common_fields(geometry))

    def _corners(self, found: Array, angles: Array | None, size: Pair) -> Array:
        """Each candidate's left, top, right and bottom, in the input's pixels."""
        detector, centres, sides = self._detector, found[:, :2], found[:, 2:4]
        if detector.corners:
            return found[:, :4]
        if detector.layout == "yolox":
            cells, strides = _cells(found[:, _ANCHOR].astype(np.intp), detector.strides, size)
            centres, sides = (centres + cells) * strides, np.exp(np.minimum(sides, 20)) * strides
        elif detector.layout == "detr":
            centres, sides = centres * size[::-1], sides * size[::-1]
        elif angles is not None:  # the axis-aligned box around the rotated one
            sides = sides * np.abs(np.cos(angles))[:, None] + sides[:, ::-1] * np.abs(np.sin(angles))[:, None]
        return np.concatenate([centres - sides / 2, centres + sides / 2], axis=1, dtype=np.float32)


def _detector_of(checkpoint: Checkpoint) -> Detector:
    assert checkpoint.detector, "a reader that names the task detection also says how to read the output"
    return checkpoint.detector


def _ranked_on_device(detector: Detector) -> int:
    """How many candidates the device ranks. Without suppression, the default `max_detections` is enough."""
    return MAX_COUNT if detector.iou is not None else min(detector.max_detections, MAX_COUNT)


def _rank(boxes: Array, scores: Array, every_class: bool, threshold: float, count: int) -> Array:
    """The host's version of `Candidates`, for any count. It keeps only the rows that exceed the threshold."""
    if every_class:
        anchors, classes = np.nonzero(scores > threshold)
    else:
        anchors = np.flatnonzero(scores.max(1) > threshold)
        classes = scores[anchors].argmax(1)
    best = np.argsort(-scores[anchors, classes], kind="stable")[:count]
    anchors, classes = anchors[best], classes[best]
    return np.column_stack([boxes[anchors], scores[anchors, classes], classes, anchors]).astype(np.float32)


def _cells(anchors: np.ndarray, strides: Sequence[int], size: Pair) -> tuple[Array, Array]:
    """Each anchor's column and row in its grid, and that grid's stride. Anchors are numbered grid by grid."""
    steps = np.array(strides)
    heights, widths = -(-size[0] // steps), -(-size[1] // steps)
    ends = np.cumsum(heights * widths)
    grid = np.searchsorted(ends, anchors, side="right")
    rows, columns = np.divmod(anchors - (ends - heights * widths)[grid], widths[grid])
    return np.stack([columns, rows], 1).astype(np.float32), steps[grid, None].astype(np.float32)
