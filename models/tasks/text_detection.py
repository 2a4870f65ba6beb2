"""Text detection: a quadrilateral around each line, from a DB network's map of probabilities."""

from collections.abc import Sequence
from math import prod

import numpy as np
from numpy.typing import NDArray

from convserve.engine.cut import ragged
from convserve.engine.graph import Graph
from convserve.engine.ocr_extra import require_ocr_extra
from convserve.engine.ops import Array, Reshape, Shape
from convserve.engine.tracer import Tracer
from convserve.models.checkpoint import Checkpoint
from convserve.models.images.preprocessing import Geometry
from convserve.models.tasks.detected import Detected, Detection
from convserve.models.tasks.detection import DetectionOptions, DetectionTask
from convserve.models.tasks.reading_order import reading_order
from convserve.models.tasks.scores import probabilities
from convserve.models.tasks.task import Outputs
from convserve.models.tasks.text_map import MAX_LINES, Lines, find_lines

LINES = "text:lines"
"""On the device, the map, flattened because a GPU would pad its one channel to eight. After `reduce`, its lines."""
IS_COMPLETE = "text:is_complete"
"""From `reduce`: whether all of each photo's map was searched."""
_SHORTEST_SIDE = 4
"""Of a line, in the photo's pixels."""


class TextDetection(DetectionTask):
    def __init__(self, model_name: str, checkpoint: Checkpoint) -> None:
        assert checkpoint.detector, "a reader that names the task detection also says how to read the output"
        require_ocr_extra(f"{model_name}, a text detector,")
        super().__init__(model_name, checkpoint, checkpoint.detector)
        self.max_output_bytes = 4 * 9 * MAX_LINES
        self._gives_logits = checkpoint.scores == "sigmoid"

    @staticmethod
    def graph_for(checkpoint: Checkpoint) -> Graph:
        graph, tracer = checkpoint.graph, Tracer.after(checkpoint.graph)
        output = graph.outputs[checkpoint.main_output]
        return tracer.graph(
            graph.outputs, {LINES: tracer.apply(LINES, Reshape((1, prod(output.shape))), output)}
        )

    def needed_outputs(self, options: DetectionOptions) -> tuple[str, ...]:
        return (LINES,)

    def in_order(self, detections: Sequence[Detection], size: tuple[int, int]) -> list[Detection]:
        return reading_order(detections, size)

    def reduce(self, graph: Graph, outputs: Outputs) -> Outputs:
        """Replaces each map, which is megabytes, with its lines."""
        if LINES not in outputs:
            return outputs
        sides, size = graph.outputs[self.output].shape[-2:], graph.inputs[0].shape[2:]
        found = [self._lines(values.reshape(sides), size) for values in outputs[LINES]]
        return {
            **outputs,
            LINES: ragged([each.rows for each in found]),
            IS_COMPLETE: np.array([each.is_complete for each in found], np.float32),
        }

    def _lines(self, values: Array, size: Shape) -> Lines:
        """A map's lines, in the pixels of an input of this size. A value that isn't finite is passed on instead."""
        if not (finite := np.isfinite(values)).all():
            return Lines(np.full((1, 9), values[~finite][0]), is_complete=False)
        if self._gives_logits:
            values = probabilities(values, "sigmoid")
        lines = find_lines(values, self.detector)
        lines.rows[:, :8] *= np.tile(np.divide(size, values.shape)[::-1], 4)
        return lines

    def _results(
        self, outputs: Outputs, geometries: Sequence[Geometry], options: Sequence[DetectionOptions]
    ) -> list[Detected]:
        found = map(Lines, outputs[LINES], outputs[IS_COMPLETE])
        return list(map(self._detect, found, geometries, options))

    def _detect(self, lines: Lines, geometry: Geometry, options: DetectionOptions) -> Detected:
        corners, scores = _in_photo(lines.rows[:, :8].reshape(-1, 4, 2), geometry), lines.rows[:, 8]
        sides = np.linalg.norm(corners[:, [1, 3]] - corners[:, :1], axis=2)
        kept = np.flatnonzero((scores >= (options.threshold or 0)) & (sides.min(1) >= _SHORTEST_SIDE))
        warnings = []
        if (scores > 1.01).any():
            warnings.append('its map holds no probabilities: if it holds logits, set "scores": "sigmoid"')
        if not lines.is_complete:
            warnings.append(
                "the photo has too many marks that look like text, so its lower part was left out"
            )
        if len(kept) > (limit := options.max_detections or 0):
            warnings.append(
                f"{len(kept):,} lines were found, and max_detections keeps only the best {limit:,}"
            )
            kept = kept[np.argsort(-scores[kept], kind="stable")[:limit]]
        corners = corners[kept]
        boxes = np.concatenate([corners.min(1), corners.max(1)], 1)
        detections = [
            Detection(0, self.labels[0], score, tuple(box), polygon=tuple(map(tuple, polygon)))
            for score, box, polygon in zip(
                scores[kept].tolist(), boxes.tolist(), corners.tolist(), strict=True
            )
        ]
        ordered = self.in_order(detections, geometry.size)
        return Detected(ordered, self._columns, **self.common_fields(geometry, *warnings))

    def _most_detections(self, options: DetectionOptions) -> int:
        return min(options.max_detections or 0, MAX_LINES)


def _in_photo(corners: Array, geometry: Geometry) -> NDArray[np.float64]:
    """[lines, 4, 2] as whole pixels inside the photo: top left, top right, bottom right and bottom left."""
    # In float32 and in this order, a corner that falls halfway between two pixels is rounded as in RapidOCR.
    corner, resized, size = np.array(
        [geometry.crop.corner[::-1], geometry.crop.resized[::-1], geometry.size], np.float32
    )
    points = np.rint((corners + corner) / resized * size).clip(0, size).astype(np.float64)

    def sorted_by(axis: int, points: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.take_along_axis(points, points[..., axis, None].argsort(-2, kind="stable"), -2)

    left_and_right = sorted_by(1, sorted_by(0, sorted_by(1, points)).reshape(-1, 2, 2, 2))
    return np.asarray(np.minimum(left_and_right.reshape(-1, 4, 2)[:, [0, 2, 3, 1]], size - 1) + 0.0)  # no -0
