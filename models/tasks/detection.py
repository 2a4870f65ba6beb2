"""Object detection: boxes, with keypoints, oriented corners or instance masks if the model gives them.

The device ranks the candidate boxes (`candidates.py`), and the host suppresses overlaps among the best and maps the
survivors to the photo.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, cast

import numpy as np

from convserve.engine.errors import InputError
from convserve.engine.graph import Graph
from convserve.engine.held import HeldResult
from convserve.engine.ocr_extra import require_ocr_extra
from convserve.engine.ops import Array
from convserve.engine.regions import Rectangle, Region, WholePhoto
from convserve.models.checkpoint import Checkpoint
from convserve.models.detector import MAX_TILED_BOXES, MAX_TILES, MIN_TILE, Detector
from convserve.models.images.decoding import ImageError, ImageTooLarge
from convserve.models.images.preprocessing import Geometry
from convserve.models.tasks import tiles
from convserve.models.tasks.candidates import CANDIDATES, EXTRA, CandidateReader, with_candidates
from convserve.models.tasks.detected import SKELETONS, table_columns
from convserve.models.tasks.detected import Detected as Detected
from convserve.models.tasks.detected import Detection as Detection
from convserve.models.tasks.instance_masks import Floats, encode_masks, logit_windows
from convserve.models.tasks.layouts import CLASS, SCORE
from convserve.models.tasks.task import (
    NUMBER_BYTES,
    Cutoff,
    Outputs,
    RegionRun,
    RegionSteps,
    RunAgain,
    Task,
    fraction,
)

_CORNER_SIGNS = np.array([(1, 1), (1, -1), (-1, -1), (-1, 1)])
"""The order of an oriented box's corners, along its width and its height. It is Ultralytics'."""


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
    tile: int | None = field(
        default=None,
        metadata={
            "ge": 0,
            "description": "Also look at overlapping tiles of this many pixels, to find small objects. 0 is off.",
        },
    )


class DetectionTask(Task[DetectionOptions, Detected]):
    """What the detectors of objects and of text share: their options, and the form of their results."""

    name = "detection"
    produces = "boxes"
    options_type = DetectionOptions
    result_type = Detected

    def __init__(self, model_name: str, checkpoint: Checkpoint, detector: Detector) -> None:
        super().__init__(model_name, checkpoint)
        self.detector = detector
        self.labels = checkpoint.labels or tuple(map(str, range(detector.classes)))
        self._keypoints = detector.keypoints[0] if detector.keypoints else 0
        self._columns = table_columns(self._keypoints, detector.oriented, bool(detector.prototypes))

    @property
    def columns(self) -> tuple[str, ...]:
        return self._columns

    def check_options(self, options: DetectionOptions) -> DetectionOptions:
        self.require_preprocessing()
        detector = self.detector
        tile = detector.tile if options.tile is None else options.tile
        if tile and tile < MIN_TILE:
            raise InputError(f"tile must be at least {MIN_TILE} pixels, or 0 for none, not {tile}")
        if tile and detector.oriented:
            require_ocr_extra(f"merging the rotated boxes of {self.model_name} across tiles", InputError)
        limit = self._default_limit(tile) if options.max_detections is None else options.max_detections
        if limit < 1:
            raise InputError(f"max_detections must be at least 1, not {limit}")
        iou = fraction("iou", options.iou, detector.iou or 0)
        threshold = fraction("threshold", options.threshold, detector.threshold)
        return DetectionOptions(threshold, None if detector.iou is None else iou, limit, tile)

    def result_bytes(self, options: DetectionOptions) -> int:
        most = 0 if options.tile else self._most_detections(options)  # tiles are counted as regions
        return self.region_bytes(options) + most * self._detection_bytes

    def region_bytes(self, options: DetectionOptions) -> int:
        """Boxes are counted once they are found, since most tiles have far fewer than they might."""
        return super().result_bytes(options)

    def extra_region_bytes(self, result: object) -> int:
        boxes = len(result.detections) if isinstance(result, Detected) else 0
        return boxes * self._detection_bytes + self.extra_result_bytes(result)

    def uses_regions(self, options: DetectionOptions) -> bool:
        return bool(options.tile)

    def by_regions(self, areas: Sequence[Region], options: DetectionOptions, network: int = 0) -> RegionSteps:
        """With `tile`, each area is seen whole and in tiles."""
        if not (side := options.tile):
            return (yield RegionRun(network, options, areas))
        if (count := sum(tiles.count_tiles(area.size, side) for area in areas)) > MAX_TILES:
            raise ImageTooLarge(
                f"the image has {count:,} tiles of {side} pixels, over the limit of {MAX_TILES:,}: use larger tiles"
            )
        views = [[WholePhoto.of(*area.size), *tiles.tiles_of(area.size, side)] for area in areas]
        regions = [area.part(view) for area, own in zip(areas, views, strict=True) for view in own]
        found = iter((yield RegionRun(network, replace(options, tile=0), regions)))
        return [self._merged(own, list(islice(found, len(own))), options) for own in views]

    def describe(self) -> dict[str, object]:
        detector = self.detector
        return super().describe() | {
            "layout": detector.layout,
            "threshold": detector.threshold,
            "iou": detector.iou,
            "max_detections": self._default_limit(detector.tile),
            "tile": detector.tile or None,
            "keypoints": self._keypoints or None,
            "skeleton": SKELETONS.get(self._keypoints),
        }

    def in_order(self, detections: Sequence[Detection], size: tuple[int, int]) -> list[Detection]:
        """The detections of a photo of this width and height, in the result's order. Objects stay best first."""
        return list(detections)

    def _default_limit(self, tile: int) -> int:
        return self.detector.max_tiled_detections if tile else self.detector.max_detections

    def _merged(
        self, areas: Sequence[Rectangle], found: Sequence[Any], options: DetectionOptions
    ) -> Detected | ImageError:
        """One result from those of the whole image, which comes first, and of its tiles."""
        if error := next((each for each in found if isinstance(each, ImageError)), None):
            return error
        whole: Detected = found[0]
        if (count := sum(len(each.detections) for each in found)) > MAX_TILED_BOXES:
            return ImageTooLarge(
                f"the image's tiles have {count:,} boxes, over the limit of {MAX_TILED_BOXES:,}: raise the threshold"
            )
        views = [
            tiles.View(area, [each.moved(area.left, area.top) for each in own.detections])
            for area, own in zip(areas, found, strict=True)
        ]
        objects = sorted(tiles.merge(views, areas[0].size), key=lambda each: -each.score)
        warnings = [warning for each in found for warning in each.warnings or ()]
        if len(objects) > (limit := options.max_detections or 0):
            warnings.append(f"max_detections left out {len(objects) - limit:,} of the {len(objects):,} boxes")
        detections = self.in_order(objects[:limit], whole.size)
        return replace(whole, detections=detections, warnings=tuple(dict.fromkeys(warnings)) or None)

    @property
    def _detection_bytes(self) -> int:
        numbers = 4 + 3 * self._keypoints + 8 * self.detector.oriented
        return self._entry_bytes + 2 * numbers * NUMBER_BYTES

    def _most_detections(self, options: DetectionOptions) -> int:
        return options.max_detections or 0


class ObjectDetection(DetectionTask):
    def __init__(self, model_name: str, checkpoint: Checkpoint) -> None:
        self._reader = reader = CandidateReader(checkpoint)
        super().__init__(model_name, checkpoint, reader.layout.detector)
        self.held_outputs, self.max_output_bytes = reader.held_outputs, reader.max_output_bytes

    @staticmethod
    def graph_for(checkpoint: Checkpoint) -> Graph:
        return with_candidates(checkpoint)

    def needed_outputs(self, options: DetectionOptions) -> tuple[str, ...]:
        return self._reader.needed_outputs

    def cutoff(self, options: DetectionOptions) -> Cutoff | None:
        return _cutoff(options) if self._reader.is_ranked else None

    def fetch_held(
        self, graph: Graph, outputs: Outputs, held: Mapping[str, HeldResult], cutoffs: Sequence[Cutoff | None]
    ) -> Outputs:
        height, width = graph.inputs[0].shape[2:]
        return self._reader.fetch_held(
            outputs[CANDIDATES], held, cast(list[Cutoff], cutoffs), (height, width)
        )

    def complete_candidates(
        self, outputs: Outputs, cutoffs: Sequence[Cutoff | None], run_again: RunAgain
    ) -> Outputs:
        return self._reader.complete(outputs, cast(list[Cutoff], cutoffs), run_again)

    def extra_result_bytes(self, result: object) -> int:
        """A mask's size depends on its box and on how well it compresses. It is copied twice on its way out."""
        if not (self.detector.prototypes and isinstance(result, Detected)):
            return 0
        return 3 * sum(len(each.mask or "") for each in result.detections)

    def _results(
        self, outputs: Outputs, geometries: Sequence[Geometry], options: Sequence[DetectionOptions]
    ) -> list[Detected | ImageTooLarge]:
        results: list[Detected | ImageTooLarge] = []
        for row, (geometry, asked) in enumerate(zip(geometries, options, strict=True)):
            try:
                results.append(self._detect({name: x[row] for name, x in outputs.items()}, geometry, asked))
            except ImageTooLarge as error:
                results.append(error)
        return results

    def _detect(self, outputs: Outputs, geometry: Geometry, options: DetectionOptions) -> Detected:
        """One photo's result, from its own row of each output."""
        reader, detector, cutoff, size = self._reader, self.detector, _cutoff(options), geometry.crop.size
        found = reader.candidates(outputs, cutoff)
        found = found[reader.suppress(found, cutoff, size)]
        corners = reader.layout.corners(found, size)
        boxes = geometry.clip(geometry.to_photo(corners))
        parts: dict[str, Sequence[Any]] = {}
        if detector.oriented:
            polygons = _polygons(found, geometry)
            boxes = geometry.clip(np.concatenate([polygons.min(1), polygons.max(1)], 1))
            parts["polygon"] = _tuples(polygons.round(2))
        if detector.keypoints:
            parts["keypoints"] = _tuples(
                _keypoints(found[:, EXTRA:].reshape(-1, *detector.keypoints), geometry)
            )
        if detector.prototypes:
            windows = logit_windows(corners, size, reader.prototype_stride)
            logits = reader.mask_logits(outputs, found, windows)
            parts["mask"] = encode_masks(logits, windows, boxes, geometry, reader.prototype_stride)
            # Outwards, so that rounding a box again, to whole pixels, gives the edges of its mask.
            boxes = np.concatenate([np.floor(boxes[:, :2] * 100), np.ceil(boxes[:, 2:] * 100)], 1) / 100

        indices, scores = found[:, CLASS].astype(int).tolist(), found[:, SCORE].tolist()
        detections = [
            Detection(index, self._label(index), score, tuple(box), **dict(zip(parts, own, strict=True)))
            for index, score, box, *own in zip(
                indices, scores, boxes.round(2).tolist(), *parts.values(), strict=True
            )
            if None not in own  # as in Ultralytics, a box whose mask is empty is dropped
        ]
        return Detected(detections, self._columns, **self.common_fields(geometry))

    def _most_detections(self, options: DetectionOptions) -> int:
        return self._reader.most_detections(_cutoff(options))

    def _label(self, index: int) -> str:
        return self.labels[index] if 0 <= index < self.classes else str(index)


def _cutoff(options: DetectionOptions) -> Cutoff:
    return Cutoff(options.threshold or 0, options.iou, options.max_detections or 0)


def _keypoints(points: Array, geometry: Geometry) -> Floats:
    """[boxes, keypoints, 3] in the photo, and clipped to it. Keypoints that come without scores get 1."""
    places = geometry.clip(geometry.to_photo(points[..., :2])).round(2)
    scores = (
        points[..., 2:].astype(np.float64).round(4) if points.shape[2] > 2 else np.ones_like(places[..., :1])
    )
    return np.concatenate([places, scores], 2)


def _polygons(found: Array, geometry: Geometry) -> Floats:
    """[boxes, 4, 2]: the corners in the photo, from candidates of centre, width and height, with an angle."""
    centres, sides, angles = found[:, None, :2], found[:, None, 2:4], found[:, EXTRA].astype(np.float64)
    cos, sin = np.cos(angles), np.sin(angles)
    rotations = np.stack([cos, sin, -sin, cos], 1).reshape(-1, 2, 2)
    offsets, gains = _CORNER_SIGNS * sides / 2, np.divide(geometry.crop.resized[::-1], geometry.size)
    # If only rounding to whole pixels makes the axes' gains differ, a rectangle stays one, as in Ultralytics.
    if abs(gains[0] - gains[1]) <= sum(1 / side for side in geometry.size):
        return np.asarray(geometry.to_photo(centres) + offsets / gains @ rotations)
    return geometry.to_photo(centres + offsets @ rotations)


def _tuples(points: Floats) -> list[tuple[tuple[float, ...], ...]]:
    return [tuple(map(tuple, own)) for own in points.tolist()]
