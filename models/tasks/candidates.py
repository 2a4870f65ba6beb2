"""Gets a detector's candidate boxes off the device, with their keypoints, angles or mask logits.

The device ranks the candidates, and only the best are downloaded. If the anchors have extra columns, those and any
mask prototypes stay on the device while the candidates are suppressed, and only what the survivors need is fetched.

A "crowded" photo has more candidates above the threshold than the device ranks. It runs a second time to fetch the
detector's whole output, which the host then ranks.
"""

from collections.abc import Iterable, Mapping, Sequence
from math import ceil, prod

import numpy as np

from convserve.engine.cut import ragged
from convserve.engine.graph import Graph
from convserve.engine.held import EXTRA_COLUMNS, HeldResult, Indices, Windows, areas, weighted_sum
from convserve.engine.ops import Array
from convserve.engine.selections import MAX_COUNT, Candidates
from convserve.engine.window import Pair
from convserve.models.checkpoint import Checkpoint
from convserve.models.detector import Detector
from convserve.models.tasks.instance_masks import logit_windows
from convserve.models.tasks.layouts import (
    ANCHOR,
    CLASS,
    SCORE,
    ChosenBoxes,
    GraphSlicer,
    ScoresByClass,
    reader_for,
)
from convserve.models.tasks.suppression import suppress, suppress_oriented
from convserve.models.tasks.task import Cutoff, Outputs, RunAgain

CANDIDATES = "detection:candidates"
"""Each photo's best candidates. After `fetch_held` it is ragged, and each row has its anchor's extra columns."""
ALL_CANDIDATES = "detection:all candidates"
"""A ragged output, only after a second run: all the candidates of each photo that had one, and none for the others."""
MASK_LOGITS = "detection:mask logits"
"""A ragged output: the `logit_windows` of each of a photo's candidates, flattened and joined."""
_NEEDS_ALL = "detection:needs all"
"""From `fetch_held`, for `complete`: whether each photo must run a second time."""
MAX_BEFORE_SUPPRESSION = 30_000
"""The most candidates that enter non-maximum suppression, as in Ultralytics and the original YOLOv5 and YOLOv7."""
EXTRA = ANCHOR + 1
"""Where a candidate's extra columns start."""
_NOTHING = np.zeros(0, np.float32)


def with_candidates(checkpoint: Checkpoint) -> Graph:
    """The checkpoint's graph, with the ranking of its candidates and the extra columns of its anchors as extras."""
    graph, layout = checkpoint.graph, reader_for(checkpoint)
    if isinstance(layout, ChosenBoxes):
        return graph
    slicer, detector = GraphSlicer(graph), layout.detector
    ranking = Candidates(min(layout.anchors(graph), _ranked_on_device(detector)), detector.every_class)
    extras = {CANDIDATES: slicer.tracer.apply(CANDIDATES, ranking, *layout.candidate_inputs(slicer))}
    if _has_extra_columns(detector) and (rows := layout.extra_rows(slicer)):
        extras[EXTRA_COLUMNS] = rows
    return slicer.tracer.graph(graph.outputs, extras)


class CandidateReader:
    """`fetch_held` and `complete` run beside the backend. The other methods read what those two have given."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.layout = layout = reader_for(checkpoint)
        self._detector = detector = layout.detector
        graph, recipe = checkpoint.graph, checkpoint.preprocessing
        growth = recipe.max_input_pixels / prod(recipe.size) if recipe else 1
        self._most_anchors = ceil(layout.anchors(graph) * growth)
        self._candidates_per_anchor = detector.classes if detector.every_class else 1
        self._prototypes = (detector.prototypes,) if detector.prototypes else ()
        self.is_ranked = isinstance(layout, ScoresByClass)
        """Whether the device ranks the candidates. If not, the network has chosen its boxes itself."""
        self.held_outputs = (EXTRA_COLUMNS, *self._prototypes) * (
            self.is_ranked and _has_extra_columns(detector)
        )
        self.needed_outputs = (
            (CANDIDATES, ALL_CANDIDATES, MASK_LOGITS, *self.held_outputs)
            if self.is_ranked
            else (*layout.output_names, *self._prototypes)
        )
        candidates = min(layout.anchors(graph) * self._candidates_per_anchor, MAX_BEFORE_SUPPRESSION)
        extra_columns, prototype_floats = prod(detector.keypoints or [int(detector.oriented)]), 0
        self.prototype_stride = 0
        """How many of the input's pixels one of the prototypes' is wide."""
        if detector.prototypes:
            _, extra_columns, _, width = shape = graph.outputs[detector.prototypes].shape
            self.prototype_stride, prototype_floats = graph.inputs[0].shape[3] // width, prod(shape)
        self.max_output_bytes = 4 * (
            MAX_COUNT * EXTRA + candidates * (EXTRA + extra_columns) + prototype_floats
        )

    def most_detections(self, cutoff: Cutoff) -> int:
        candidates = self._most_anchors * self._candidates_per_anchor
        return min(cutoff.max_detections, candidates, _most_candidates(cutoff))

    def fetch_held(
        self, ranked: Array, held: Mapping[str, HeldResult], cutoffs: Sequence[Cutoff], input_size: Pair
    ) -> Outputs:
        """Each photo's surviving candidates with their extra columns, and the logits of their masks.

        A photo gets none, and is left to the second run, if it is crowded, if it has overflowed (that run can recover
        in fp32), or if its masks' windows are larger than the prototypes themselves.
        """
        prototypes, stride = held.get(self._detector.prototypes), self.prototype_stride
        needs_all = self._crowded(ranked, cutoffs) | ~np.isfinite(ranked).all((1, 2))
        survivors, windows = [], []
        for row, cutoff in enumerate(cutoffs):
            found = (
                ranked[row, :0] if needs_all[row] else ranked[row, ranked[row, :, SCORE] > cutoff.threshold]
            )
            if not self._detector.oriented:  # suppressing those takes the angles that are about to be fetched
                found = found[self.suppress(found, cutoff, input_size)]
            if prototypes:
                own = logit_windows(self.layout.corners(found, input_size), input_size, stride)
                if areas(own).sum() > prod(prototypes.shape):
                    needs_all[row], found, own = True, found[:0], own[:0]
                windows.append(own)
            survivors.append(found)

        counts, joined = list(map(len, survivors)), np.concatenate(survivors)
        samples = np.repeat(np.arange(len(ranked)), counts)
        columns = held[EXTRA_COLUMNS].columns(samples, joined[:, ANCHOR].astype(np.intp))
        parts = {CANDIDATES: _split(np.concatenate([joined, columns], 1), counts)}
        if prototypes:
            logits = prototypes.weighted_sums(samples, columns, np.concatenate(windows))
            parts[MASK_LOGITS] = _split(logits, [areas(own).sum() for own in windows])
        for row in range(len(ranked)):
            if not all(np.isfinite(each[row]).all() for each in parts.values()):
                needs_all[row] = True
                for each in parts.values():
                    each[row] = each[row][:0]
        return {_NEEDS_ALL: needs_all, **{name: ragged(each) for name, each in parts.items()}}

    def complete(self, outputs: Outputs, cutoffs: Sequence[Cutoff], run_again: RunAgain) -> Outputs:
        """Adds all the candidates, and any prototypes, of each photo for which the first run has not given enough."""
        layout, outputs = self.layout, dict(outputs)
        assert isinstance(layout, ScoresByClass), "no other layout has a cutoff"
        needs_all = (
            outputs.pop(_NEEDS_ALL) if self.held_outputs else self._crowded(outputs[CANDIDATES], cutoffs)
        )
        if not (rows := np.flatnonzero(needs_all).tolist()):
            return outputs
        whole = run_again(rows, (*layout.output_names, *self._prototypes))
        added = {name: [_NOTHING] * len(cutoffs) for name in (ALL_CANDIDATES, *self._prototypes)}
        for index, row in enumerate(rows):
            own = {name: array[index] for name, array in whole.items()}
            found = _rank(*layout.boxes_and_scores(own), self._detector.every_class, cutoffs[row])
            added[ALL_CANDIDATES][row] = self._with_extra_columns(found, own)
            for name in self._prototypes:
                added[name][row] = own[name]
        return outputs | {name: ragged(each) for name, each in added.items()}

    def candidates(self, outputs: Outputs, cutoff: Cutoff) -> Array:
        """From one photo's outputs, its candidates above the threshold, best first and with their extra columns."""
        if isinstance(self.layout, ChosenBoxes):
            found = self._with_extra_columns(self.layout.candidates(outputs), outputs)
            found = found[np.argsort(-found[:, SCORE], kind="stable")]
        else:
            found = outputs[ALL_CANDIDATES if len(outputs.get(ALL_CANDIDATES, ())) else CANDIDATES]
        return found[found[:, SCORE] > cutoff.threshold]

    def suppress(self, found: Array, cutoff: Cutoff, input_size: Pair) -> Indices:
        """Which of a photo's `candidates` survive. Of candidates that have survived it once, all do."""
        groups = found[:, CLASS] * (not self._detector.across_classes)
        if cutoff.iou is None:
            return np.arange(min(len(found), cutoff.max_detections))
        if self._detector.oriented:
            return suppress_oriented(found[:, :4], found[:, EXTRA], groups, cutoff.iou, cutoff.max_detections)
        return suppress(self.layout.corners(found, input_size), groups, cutoff.iou, cutoff.max_detections)

    def mask_logits(self, outputs: Outputs, survivors: Array, windows: Windows) -> Iterable[Array]:
        """From one photo's outputs, the logits in each survivor's window."""
        if len(prototypes := outputs.get(self._detector.prototypes, _NOTHING)):
            weights = survivors[:, EXTRA:]
            return (
                weighted_sum(prototypes, own, window) for own, window in zip(weights, windows, strict=True)
            )
        parts = _split(outputs[MASK_LOGITS], areas(windows).tolist())
        return (
            part.reshape(-1, right - left) for part, (left, _, right, _) in zip(parts, windows, strict=True)
        )

    def _crowded(self, ranked: Array, cutoffs: Sequence[Cutoff]) -> np.ndarray:
        """Whether each photo's result may depend on candidates that the device has not ranked."""
        count, last_scores = ranked.shape[1], ranked[:, -1, SCORE]
        every_anchor_is_ranked = count < _ranked_on_device(self._detector)
        if every_anchor_is_ranked and self._candidates_per_anchor == 1:
            return np.zeros(len(ranked), bool)
        pairs = zip(last_scores, cutoffs, strict=True)
        return np.array([score > each.threshold and count < _most_candidates(each) for score, each in pairs])

    def _with_extra_columns(self, found: Array, outputs: Outputs) -> Array:
        if not _has_extra_columns(self._detector):
            return found
        return np.concatenate(
            [found, self.layout.extra_columns(outputs)[found[:, ANCHOR].astype(np.intp)]], 1
        )


def _has_extra_columns(detector: Detector) -> bool:
    return bool(detector.oriented or detector.keypoints or detector.prototypes)


def _ranked_on_device(detector: Detector) -> int:
    """How many candidates the device ranks. Without suppression, the default `max_detections` is enough."""
    return MAX_COUNT if detector.iou is not None else min(detector.max_detections, MAX_COUNT)


def _most_candidates(cutoff: Cutoff) -> int:
    """How many of the best candidates a result can depend on. Without suppression, that is `max_detections`."""
    return cutoff.max_detections if cutoff.iou is None else MAX_BEFORE_SUPPRESSION


def _rank(boxes: Array, scores: Array, every_class: bool, cutoff: Cutoff) -> Array:
    """The host's version of `Candidates`, for any count. It keeps only the rows that exceed the threshold."""
    if not np.isfinite(scores).all():
        return np.array([[np.nan] * ANCHOR + [0]], np.float32)
    if every_class:
        anchors, classes = np.nonzero(scores > cutoff.threshold)
    else:
        anchors = np.flatnonzero(scores.max(1) > cutoff.threshold)
        classes = scores[anchors].argmax(1)
    best = np.argsort(-scores[anchors, classes], kind="stable")[: _most_candidates(cutoff)]
    anchors, classes = anchors[best], classes[best]
    return np.column_stack([boxes[anchors], scores[anchors, classes], classes, anchors]).astype(np.float32)


def _split(array: Array, lengths: Sequence[int]) -> list[Array]:
    return np.split(array, np.cumsum(lengths))[:-1] if lengths else []
