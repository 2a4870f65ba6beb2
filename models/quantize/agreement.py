"""Measures how closely two models' results agree, with a metric for each task. 1 is full agreement."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import sqrt
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, cast

import numpy as np

from convserve.engine.ops import Array
from convserve.models.checkpoint import Checkpoint
from convserve.models.formats.settings.endings import final_function
from convserve.models.quantize.overlaps import box_ious, shape_overlap
from convserve.models.tasks.classification import Classified
from convserve.models.tasks.detection import Detected, Detection
from convserve.models.tasks.embedding import Embedded
from convserve.models.tasks.image import OutputImage
from convserve.models.tasks.segmentation import UNSEEN, Segmented
from convserve.models.tasks.task import Task

R = TypeVar("R")


class Score(NamedTuple):
    value: float
    samples: int
    """How many photos, boxes or pixels it was measured on."""
    photos: int
    """How many photos those samples came from."""


class Agreement(ABC, Generic[R]):
    """Compares the float model's results, which are `expected`, with the int8 model's for the same photos."""

    measure: ClassVar[str]
    unit: ClassVar[str] = "photos"
    is_share_of_photos: ClassVar[bool] = False
    """Whether each photo either agrees or does not, so that the score has a binomial confidence interval."""

    def __init__(self, task: Task[Any, Any]) -> None:
        self.options = task.options(top_k=task.classes)
        """What to ask of both models."""

    def keep(self, result: Any) -> R:
        """The part of a photo's result that is compared."""
        return cast(R, result)

    @abstractmethod
    def score(self, expected: Sequence[R], actual: Sequence[R]) -> Score:
        """The agreement on these photos."""

    def estimate(self, expected: Sequence[R], actual: Sequence[R]) -> float:
        """The agreement to expect on other photos. It must change smoothly, since it steers the search."""
        return self.score(expected, actual).value


class TopClasses(Agreement[Classified]):
    measure = "same top class"
    is_share_of_photos = True

    def __init__(self, task: Task[Any, Any]) -> None:
        self.options = task.options(top_k=10)

    def score(self, expected: Sequence[Classified], actual: Sequence[Classified]) -> Score:
        same = [
            a.predictions[0].index == b.predictions[0].index for a, b in zip(expected, actual, strict=True)
        ]
        return Score(float(np.mean(same)), len(same), len(same))

    def estimate(self, expected: Sequence[Classified], actual: Sequence[Classified]) -> float:
        """Few photos change their class, so their count is noisy. This uses how far every photo moves instead.

        If margins are spread evenly around zero, the mean change in the top class's probability against its closest
        rival equals the share of photos that change their class.
        """
        changes = [
            abs(_lead(a, a.predictions[0].index) - _lead(b, a.predictions[0].index))
            for a, b in zip(expected, actual, strict=True)
        ]
        return 1 - float(np.mean(changes))


def _lead(result: Classified, index: int) -> float:
    """The probability of a class, if only it and the best of the others were possible."""
    scores = {each.index: each.score for each in result.predictions}
    own, rival = scores.pop(index, 0), max(scores.values(), default=0)
    return own / (own + rival) if own > 0 and rival >= 0 else float(own > rival)


class _AllScores(Agreement[Array]):
    def keep(self, result: Classified) -> Array:
        """Every class's score, in the model's order."""
        by_index = sorted(result.predictions, key=lambda each: each.index)
        return np.array([each.score for each in by_index], np.float32)


class Labels(_AllScores):
    """For a classifier that scores each label alone, or has only one. Its top class says too little, or nothing."""

    measure = "same labels over 0.5"
    is_share_of_photos = True

    def score(self, expected: Sequence[Array], actual: Sequence[Array]) -> Score:
        a, b = np.array(expected), np.array(actual)
        same = ((a > 0.5) == (b > 0.5)).all(axis=1) & (a.argmax(axis=1) == b.argmax(axis=1))
        return Score(float(same.mean()), len(same), len(same))

    def estimate(self, expected: Sequence[Array], actual: Sequence[Array]) -> float:
        """As for top classes, the mean change of a probability stands for the share that cross 0.5."""
        return 1 - float(np.abs(np.subtract(expected, actual)).max(axis=1).mean())


class Values(_AllScores):
    """Each value's error counts against its spread over the photos, so that neither units nor offsets matter."""

    measure = "R² of the worst value"

    def score(self, expected: Sequence[Array], actual: Sequence[Array]) -> Score:
        a, b = np.array(expected, np.float64), np.array(actual, np.float64)
        error, variance = np.square(a - b).mean(axis=0), a.var(axis=0)
        return Score(1 - float((error / variance.clip(min=1e-60)).max()), len(a), len(a))


class Cosine(Agreement[Embedded]):
    measure = "mean cosine"

    def score(self, expected: Sequence[Embedded], actual: Sequence[Embedded]) -> Score:
        a, b = (np.array([each.embedding for each in side], np.float64) for side in (expected, actual))
        lengths = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
        return Score(float(((a * b).sum(axis=1) / lengths.clip(min=1e-300)).mean()), len(a), len(a))


class ImagePixels(Agreement[OutputImage]):
    """Each photo's error counts against its own image's variance, so that neither units nor offsets matter."""

    measure = "mean R² of the pixels"

    def score(self, expected: Sequence[OutputImage], actual: Sequence[OutputImage]) -> Score:
        shares = []
        for first, second in zip(expected, actual, strict=True):
            a, b = first.values, second.values
            shares.append(float(np.square(a - b).mean()) / max(float(a.var()), 1e-30))
        return Score(1 - float(np.minimum(shares, 1).mean()), len(shares), len(shares))


class MaskPixels(Agreement[Segmented]):
    """Class 0 is left out, since on most photos a mask of nothing but background would agree almost wholly."""

    measure = "same class outside the background"
    unit = "mask pixels"

    def score(self, expected: Sequence[Segmented], actual: Sequence[Segmented]) -> Score:
        """Each photo counts the same, however many pixels it has."""
        counts = []
        for first, second in zip(expected, actual, strict=True):
            a, b = first.pixels, second.pixels
            in_a, in_b = ((mask != 0) & (mask != UNSEEN) for mask in (a, b))
            counts.append((2 * int((in_a & (a == b)).sum()), int(in_a.sum() + in_b.sum()), 1 / a.size))
        return _share(counts)


class MatchedBoxes(Agreement[Detected]):
    """Each box of either model needs one of its class in the other's answer, so lost and added boxes both count.

    The two boxes' masks, oriented boxes or keypoints must overlap as much as the boxes must.
    """

    measure = "matched boxes"
    unit = "boxes"
    _MIN_IOU = 0.5
    _SLACK = 0.8
    """A match may score as low as this share of the threshold. Otherwise any noise would fail the boxes near it."""

    def __init__(self, task: Task[Any, Any]) -> None:
        self._threshold = task.options().threshold
        self.options = task.options(threshold=self._threshold * self._SLACK)

    def score(self, expected: Sequence[Detected], actual: Sequence[Detected]) -> Score:
        counts = []
        for a, b in zip(expected, actual, strict=True):
            matched = total = 0
            for own, others in (a.detections, b.detections), (b.detections, a.detections):
                wanted = [each for each in own if each.score > self._threshold]
                matched += self._matches(wanted, others)
                total += len(wanted)
            counts.append((matched, total, 1.0))
        return _share(counts)

    def _matches(self, boxes: Sequence[Detection], others: Sequence[Detection]) -> int:
        """How many of the boxes find a match, if the best choose first and no match is used twice."""
        corners = np.array([each.box for each in others]).reshape(-1, 4)
        classes = np.array([each.index for each in others])
        free = np.ones(len(others), bool)
        for each in boxes:
            overlaps = box_ious(np.array(each.box), corners) * (free & (classes == each.index))
            for index in np.flatnonzero(overlaps >= self._MIN_IOU).tolist():
                overlaps[index] = min(overlaps[index], shape_overlap(each, others[index]))
            if overlaps.max(initial=0) >= self._MIN_IOU:
                free[overlaps.argmax()] = False
        return int((~free).sum())


def _share(counts: Sequence[tuple[int, int, float]]) -> Score:
    """Takes for each photo the boxes or pixels that agree, their total, and the weight of one.

    The counts are over both models, so a box or pixel that both have appears twice.
    """
    agreeing, totals, weights = np.array(counts).T
    value = float(agreeing @ weights / (totals @ weights)) if totals.any() else 1.0
    return Score(value, (int(totals.sum()) + 1) // 2, int(np.count_nonzero(totals)))


def lower_bound(share: float, count: int) -> float:
    """Wilson's lower confidence bound for a share that was measured on `count` samples.

    It fails about 2.5% of the time. So it keeps 95% confidence although two models may be tried on the same photos.
    """
    z = 1.96
    margin = z * sqrt(share * (1 - share) / count + (z / (2 * count)) ** 2)
    return (share + z**2 / (2 * count) - margin) / (1 + z**2 / count)


def agreement_for(checkpoint: Checkpoint, task: Task[Any, Any]) -> Agreement[Any]:
    match checkpoint.task:
        case "classification":
            return Labels(task) if task.classes == 1 or _has_sigmoid_scores(checkpoint) else TopClasses(task)
        case "regression":
            return Values(task)
        case "embedding":
            return Cosine(task)
        case "segmentation":
            return MaskPixels(task)
        case "image":
            return ImagePixels(task)
        case "detection":
            return MatchedBoxes(task)
        case "text":
            raise AssertionError("the quantiser refuses a recogniser before it measures anything")


def _has_sigmoid_scores(checkpoint: Checkpoint) -> bool:
    graph = checkpoint.graph
    return "sigmoid" in (checkpoint.scores, final_function(graph, graph.outputs[checkpoint.main_output]))
