"""A segmenter's mean intersection over union, with every class's pixels summed over all the photos."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convserve.engine.errors import InputError
from convserve.engine.reports.tables import table
from convserve.models.runner import Runner
from convserve.models.tasks.segmentation import UNSEEN
from convserve.service.cli.evaluation.mask_folder import paired_masks, read_mask
from convserve.service.cli.evaluation.report import SHOWN, Report, results_for, size_mismatch
from convserve.service.cli.terminal import notice

IGNORED = 255
"""In a true mask, a pixel that does not count."""
_VALUES = 256

Integers = NDArray[np.int64]


class _PixelCounts(NamedTuple):
    """A sparse confusion matrix: how many pixels have each pair of a true mask's value and a predicted class."""

    true: Integers
    predicted: Integers
    pixels: Integers


@dataclass(frozen=True)
class ClassOverlap:
    index: int
    label: str
    pixels: int
    iou: float


@dataclass(frozen=True)
class PhotoOverlap:
    file: str
    mean_iou: float


@dataclass(frozen=True)
class Overlap(Report):
    mean_iou: float
    """The mean over the classes that the true or the predicted masks have."""
    pixel_accuracy: float
    classes: list[ClassOverlap]
    photos: list[PhotoOverlap]
    """Both worst first."""

    def __str__(self) -> str:
        classes = [
            {"Worst classes": each.label, "Pixels": f"{each.pixels:,}", "IoU": f"{each.iou:.3f}"}
            for each in self.classes[:SHOWN]
        ]
        photos = [
            {"Worst photos": each.file, "Mean IoU": f"{each.mean_iou:.3f}"} for each in self.photos[:SHOWN]
        ]
        head = f"Mean IoU {self.mean_iou:.3f}, pixel accuracy {self.pixel_accuracy:.2%}, on {self.images:,} images"
        return "\n\n".join(
            [head, *(table(rows, ("Pixels", "IoU", "Mean IoU")) for rows in (classes, photos))]
        )


def measure(model: Runner, args: Namespace) -> Overlap:
    masks, counted = paired_masks(args.data, args.photos), {}
    for file, result in results_for(model, list(masks), model.task.options()):
        true = read_mask(masks[file])
        if (size := (true.shape[1], true.shape[0])) != result.size:
            notice(f"skipped {file}: {size_mismatch(size, result.size)}")
            continue
        counted[file] = _count(true, result.pixels)
        _require_classes(counted[file].true, masks[file], model.classes, args.reduce_labels)
    if not counted:
        raise InputError("no photo could be measured")
    everything = _PixelCounts(*map(np.concatenate, zip(*counted.values(), strict=True)))
    class_of = _classes_of_values(everything, model.classes, args.reduce_labels)
    shared, true_pixels, ious = _overlaps(everything, class_of)
    if not ious:
        raise InputError(f"every pixel of the masks is {IGNORED}, which stands for no class")
    classes = [ClassOverlap(i, model.task.labels[i], int(true_pixels[i]), iou) for i, iou in ious.items()]
    by_photo = {file: _overlaps(counts, class_of)[2] for file, counts in counted.items()}
    photos = [PhotoOverlap(file, _mean(list(each.values()))) for file, each in by_photo.items() if each]
    return Overlap(
        len(counted),
        len(masks) - len(counted),
        _mean(list(ious.values())),
        float(shared.sum() / true_pixels.sum()),
        sorted(classes, key=lambda each: (each.iou, -each.pixels)),
        sorted(photos, key=lambda each: each.mean_iou),
    )


def _count(true: NDArray[np.uint8], predicted: NDArray[np.uint8]) -> _PixelCounts:
    pixels = np.bincount((true.astype(np.uint16) * _VALUES + predicted).reshape(-1))
    pairs = np.flatnonzero(pixels)
    return _PixelCounts(pairs // _VALUES, pairs % _VALUES, pixels[pairs])


def _require_classes(values: Integers, file: str, classes: int, reduce_labels: bool) -> None:
    highest = int(values[values != IGNORED].max(initial=0))
    if highest >= classes + reduce_labels:
        advice = ": if 0 stands for no class, as in ADE20K, add --reduce-labels" if highest == classes else ""
        raise InputError(
            f"the mask {file} has the value {highest}, but the model has {classes} classes{advice}"
        )


def _classes_of_values(counts: _PixelCounts, classes: int, reduce_labels: bool) -> Integers:
    """The class for which each value of a true mask stands."""
    class_of = np.arange(_VALUES)
    if reduce_labels:
        class_of[:IGNORED] = IGNORED, *range(IGNORED - 1)
    elif classes == 2 and IGNORED in counts.true and 1 not in counts.true:  # black and white
        class_of[IGNORED] = 1
    elif _counts_from_one(counts):
        raise InputError("the masks number the classes from 1: if 0 stands for no class, add --reduce-labels")
    return class_of


def _counts_from_one(counts: _PixelCounts) -> bool:
    """Whether, for several classes, nearly all pixels have a value one above the class that the model gives them."""
    is_labelled = (counts.true != 0) & (counts.true != IGNORED)
    is_one_above = is_labelled & (counts.true - 1 == counts.predicted)
    above, same = (
        counts.pixels[is_one_above].sum(),
        counts.pixels[is_labelled & (counts.true == counts.predicted)].sum(),
    )
    is_most = 2 * above > counts.pixels[is_labelled].sum() and above > 10 * same
    return bool(is_most and len(np.unique(counts.true[is_one_above])) > 2)


def _overlaps(counts: _PixelCounts, class_of: Integers) -> tuple[Integers, Integers, dict[int, float]]:
    """Each class's correct pixels and true pixels, and the IoU of each that occurs. What the crop left out is wrong."""
    is_counted = class_of[counts.true] != IGNORED
    true, predicted, pixels = (
        class_of[counts.true][is_counted],
        counts.predicted[is_counted],
        counts.pixels[is_counted],
    )
    shared, in_true, in_predicted = (
        np.bincount(classes, weights, _VALUES).astype(np.int64)
        for classes, weights in ((true, pixels * (true == predicted)), (true, pixels), (predicted, pixels))
    )
    union = (in_true + in_predicted - shared)[:UNSEEN]
    return (
        shared,
        in_true,
        {int(index): float(shared[index] / union[index]) for index in np.flatnonzero(union)},
    )


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)
