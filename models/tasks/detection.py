"""Object detection. The device ranks the candidate boxes, and the host suppresses overlaps among the best.

A "crowded" photo has more candidates above the threshold than the device ranks. It runs a second time to fetch the
detector's whole output, which the host then ranks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from convserve.engine.errors import InputError
from convserve.engine.graph import Graph
from convserve.engine.ops import Array, Reshape
from convserve.engine.selections import MAX_COUNT, Candidates
from convserve.engine.window import Pair
from convserve.models.checkpoint import Checkpoint
from convserve.models.detector import Detector
from convserve.models.images.boxes import BoxPainter
from convserve.models.images.preprocessing import Geometry
from convserve.models.tasks.classification import Prediction
from convserve.models.tasks.layouts import (
    ANCHOR,
    CLASS,
    SCORE,
    ChosenBoxes,
    GraphSlicer,
    ScoresByClass,
    reader_for,
    to_corners,
)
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
_CANDIDATE_BYTES = 7 * 4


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
        self._layout = reader_for(checkpoint)
        self._detector = detector = self._layout.detector
        self.labels = checkpoint.labels or tuple(map(str, range(detector.classes)))
        graphs = checkpoint.graph, *checkpoint.other_sizes
        self._most_anchors = max(self._layout.anchors(graph) for graph in graphs)
        self._candidates_per_anchor = detector.classes if detector.every_class else 1
        candidates = min(self._most_anchors * self._candidates_per_anchor, MAX_BEFORE_SUPPRESSION)
        self.max_output_bytes = (MAX_COUNT + candidates) * _CANDIDATE_BYTES

    @staticmethod
    def graph_for(checkpoint: Checkpoint) -> Graph:
        graph, layout = checkpoint.graph, reader_for(checkpoint)
        if isinstance(layout, ChosenBoxes):
            return graph
        slicer, detector, anchors = GraphSlicer(graph), layout.detector, layout.anchors(graph)
        ranking = Candidates(min(anchors, _ranked_on_device(detector)), detector.every_class)
        extras = {CANDIDATES: slicer.tracer.apply(CANDIDATES, ranking, *layout.candidate_inputs(slicer))}
        if detector.oriented and (rows := layout.extra_rows(slicer)):
            extras[ANGLES] = slicer.tracer.apply(ANGLES, Reshape((1, anchors)), slicer.rows(rows, 0, 1))
        return slicer.tracer.graph(graph.outputs, extras)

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
        if isinstance(self._layout, ChosenBoxes):
            return self._layout.output_names
        return (CANDIDATES, ALL_CANDIDATES) + (ANGLES,) * self._detector.oriented

    def cutoff(self, options: DetectionOptions) -> Cutoff | None:
        if isinstance(self._layout, ChosenBoxes):
            return None
        return Cutoff(options.threshold or 0, options.iou, options.max_detections or 0)

    def complete_candidates(
        self, outputs: Outputs, cutoffs: Sequence[Cutoff | None], run_again: RunAgain
    ) -> Outputs:
        assert isinstance(self._layout, ScoresByClass), "no other layout has a cutoff"
        ranked = outputs[CANDIDATES]
        count, last_scores = ranked.shape[1], ranked[:, -1, SCORE]
        every_anchor_is_ranked = count < _ranked_on_device(self._detector) or count == self._most_anchors
        if every_anchor_is_ranked and self._candidates_per_anchor == 1:
            return outputs
        crowded = {
            row: cutoff
            for row, cutoff in enumerate(cutoffs)
            if cutoff and last_scores[row] > cutoff[0] and count < self._most_candidates(cutoff)
        }
        if not crowded:
            return outputs
        heads = run_again(list(crowded), self._layout.output_names)
        candidates = [ranked[0, :0]] * len(ranked)
        for index, (row, cutoff) in enumerate(crowded.items()):
            boxes, scores = self._layout.boxes_and_scores({name: x[index] for name, x in heads.items()})
            candidates[row] = _rank(
                boxes, scores, self._detector.every_class, cutoff.threshold, self._most_candidates(cutoff)
            )
        return {**outputs, ALL_CANDIDATES: ragged(candidates)}

    def _most_candidates(self, options: DetectionOptions | Cutoff) -> int:
        """How many of the best candidates a result can depend on. Without suppression, that is `max_detections`."""
        return (options.max_detections or 0) if options.iou is None else MAX_BEFORE_SUPPRESSION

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
        candidates = [self._candidates(outputs, row) for row in range(len(options))]
        return list(map(self._detect, candidates, angles, geometries, options))

    def _candidates(self, outputs: Outputs, row: int) -> Array:
        """One photo's candidates, best first."""
        if isinstance(self._layout, ChosenBoxes):
            found = self._layout.candidates({name: outputs[name][row] for name in self._layout.output_names})
            return found[np.argsort(-found[:, SCORE], kind="stable")]
        is_crowded = ALL_CANDIDATES in outputs and len(outputs[ALL_CANDIDATES][row])
        candidates: Array = outputs[ALL_CANDIDATES if is_crowded else CANDIDATES][row]
        return candidates

    def _detect(
        self, candidates: Array, angles: Array | None, geometry: Geometry, options: DetectionOptions
    ) -> Detected:
        found, limit = (
            candidates[candidates[:, SCORE] > (options.threshold or 0)],
            options.max_detections or 0,
        )
        if angles is not None:
            angles = angles[found[:, ANCHOR].astype(np.intp)]
        corners = self._corners(found, angles, geometry.crop.size)
        groups = found[:, CLASS] * (not self._detector.across_classes)
        if options.iou is None:
            kept = np.arange(min(len(found), limit))
        elif angles is None:
            kept = suppress(corners, groups, options.iou, limit)
        else:
            kept = suppress_oriented(found[:, :4], angles, groups, options.iou, limit)

        boxes = geometry.clip(geometry.to_photo(corners[kept])).round(2).tolist()
        scores, indices = found[kept, SCORE].tolist(), found[kept, CLASS].astype(int).tolist()
        detections = [
            Detection(
                index, self.labels[index] if 0 <= index < self.classes else str(index), score, tuple(box)
            )
            for index, score, box in zip(indices, scores, boxes, strict=True)
        ]
        return Detected(detections, **self.common_fields(geometry))

    def _corners(self, found: Array, angles: Array | None, size: Pair) -> Array:
        """Each candidate's left, top, right and bottom, in the input's pixels."""
        if angles is None:
            return self._layout.corners(found, size)
        sides = found[:, 2:4]  # the result is the axis-aligned box around the rotated one
        sides = sides * np.abs(np.cos(angles))[:, None] + sides[:, ::-1] * np.abs(np.sin(angles))[:, None]
        return to_corners(found[:, :2], sides)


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
