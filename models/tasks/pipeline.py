"""A pipeline's task: a detector finds regions, and a second model gives a result for each."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from math import atan2
from typing import Any

from convserve.engine.ocr_extra import require_ocr_extra
from convserve.engine.regions import Point, Quadrilateral, Rectangle, Region
from convserve.models.detector import MAX_REGIONS
from convserve.models.images.decoding import ImageError, ImageTooLarge
from convserve.models.images.preprocessing import Geometry
from convserve.models.tasks.classification import ClassOptions
from convserve.models.tasks.detected import Detected, Detection
from convserve.models.tasks.detection import DetectionOptions, DetectionTask
from convserve.models.tasks.reading_order import reading_order
from convserve.models.tasks.task import Outputs, RegionSteps, Task
from convserve.models.tasks.text import TextRecognition

_VERTICAL_TEXT = 1.5
"""A line that is this many times as tall as wide runs down the page."""


@dataclass(frozen=True)
class PipelineOptions(DetectionOptions, ClassOptions):
    """The detector's options, and those of the second model that a detector does not have."""


class PipelineTask(Task[PipelineOptions, Detected]):
    """Its own network is the detector's. `then` may be a pipeline too, so the networks form a chain."""

    name = "detection"
    produces = "boxes"
    options_type = PipelineOptions
    result_type = Detected

    def __init__(
        self,
        model_name: str,
        detector: DetectionTask,
        then: Task[Any, Any],
        classes: frozenset[int] | None = None,
        tile: int | None = None,
    ) -> None:
        """Only boxes of `classes` go on, if that is given. `tile` replaces the detector's own default."""
        self.model_name, self.labels, self.warnings = model_name, detector.labels, detector.warnings
        self.output, self.layer_sizes = detector.output, {}
        self._preprocessing = detector.require_preprocessing()
        self._detector, self.then, self._classes, self._tile = detector, then, classes, tile
        self._finds_text = detector.detector.finds_text
        if detector.detector.oriented:
            require_ocr_extra(f"straightening the rotated boxes of {detector.model_name}")

    @property
    def columns(self) -> tuple[str, ...]:
        return (*self._detector.columns, *(f"then_{column}" for column in self.then.columns))

    @property
    def settings(self) -> list[object]:
        """The `labels` and `tile` of this pipeline and of any within it, which go into the model's fingerprint."""
        later = self.then.settings if isinstance(self.then, PipelineTask) else []
        return [self._classes and sorted(self._classes), self._tile, *later]

    def options(self, top_k: int | None = None, **asked: object) -> PipelineOptions:
        """`top_k` is left for the second model to limit to its own number of classes."""
        return replace(super().options(None, **asked), top_k=top_k)

    def check_options(self, options: PipelineOptions) -> PipelineOptions:
        own = self._detector.check_options(self._detector_options(options))
        self._then_options(options)
        return replace(options, **vars(own))

    def needed_outputs(self, options: PipelineOptions) -> tuple[str, ...]:
        return self._detector.needed_outputs(options)

    def describe(self) -> dict[str, object]:
        usual = self.options()
        own = {
            "max_detections": usual.max_detections,
            "tile": usual.tile or None,
            "then": self.then.describe(),
        }
        return self._detector.describe() | own

    def uses_regions(self, options: PipelineOptions) -> bool:
        return True

    def by_regions(self, areas: Sequence[Region], options: PipelineOptions, network: int = 0) -> RegionSteps:
        found = yield from self._detector.by_regions(areas, self._detector_options(options), network)
        regions = [
            area.part(self._region(each))
            for area, result in zip(areas, found, strict=True)
            if isinstance(result, Detected)
            for each in result.detections
            if self._goes_on(each)
        ]
        if len(regions) > MAX_REGIONS:
            raise ImageTooLarge(
                f"the image has {len(regions):,} regions, over the limit of {MAX_REGIONS:,}: "
                "raise the threshold, or lower max_detections"
            )
        results = iter((yield from self.then.by_regions(regions, self._then_options(options), network + 1)))
        return [
            self._joined(each, [next(results) if self._goes_on(x) else None for x in each.detections])
            if isinstance(each, Detected)
            else each
            for each in found
        ]

    def _results(
        self, outputs: Outputs, geometries: Sequence[Geometry], options: Sequence[PipelineOptions]
    ) -> Sequence[Detected | ImageError]:
        return self._detector._results(outputs, geometries, options)

    def _detector_options(self, options: PipelineOptions) -> DetectionOptions:
        own = DetectionOptions(
            **{each.name: getattr(options, each.name) for each in fields(DetectionOptions)}
        )
        return replace(own, tile=self._tile) if own.tile is None else own

    def _then_options(self, options: PipelineOptions) -> object:
        """`threshold` and the like are the detector's alone, so a second detector keeps its defaults."""
        return self.then.options(options.top_k, embedding=options.embedding, heatmap=options.heatmap)

    def _goes_on(self, detection: Detection) -> bool:
        return self._classes is None or detection.index in self._classes

    def _region(self, detection: Detection) -> Region:
        if not detection.polygon:
            return Rectangle.around(detection.box)
        if not self._finds_text:
            return Quadrilateral(_least_turned(detection.polygon))
        height, width = Quadrilateral(detection.polygon).size
        return Quadrilateral(detection.polygon, turned=height >= _VERTICAL_TEXT * width)

    def _joined(self, found: Detected, results: Sequence[Any]) -> Detected:
        """A region that the second model cannot take, such as an empty one, keeps its box and gets a warning."""
        detections = [
            each if result is None or isinstance(result, ImageError) else replace(each, then=result)
            for each, result in zip(found.detections, results, strict=True)
        ]
        if isinstance(self.then, TextRecognition):
            if self._finds_text:  # what cannot be read was no line, but a plate or a sign is one all the same
                least = self.then.threshold
                detections = [
                    x for x in detections if not x.then or (x.then.text.strip() and x.then.score >= least)
                ]
            else:
                detections = reading_order(detections, found.size)
        errors = [each for each in results if isinstance(each, ImageError)]
        warnings = found.warnings or ()
        if errors:
            warnings += (f"{len(errors):,} of the boxes have no `then`, the first because {errors[0]}",)
        return replace(found, detections=detections, columns=self.columns, warnings=warnings or None)


def _least_turned(polygon: Sequence[Point]) -> tuple[Point, ...]:
    """An oriented box's corners clockwise, from the one that makes straightening turn it the least."""
    a, b, c, d = polygon
    is_clockwise = (b[0] - a[0]) * (d[1] - a[1]) >= (b[1] - a[1]) * (d[0] - a[0])  # y points down
    corners = (a, b, c, d) if is_clockwise else (a, d, c, b)
    orders = (corners[start:] + corners[:start] for start in range(4))
    return min(orders, key=lambda each: abs(atan2(each[1][1] - each[0][1], each[1][0] - each[0][0])))
