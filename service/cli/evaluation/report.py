"""What the measures of all tasks share: running the model on the photos, and the head of a report."""

from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from convserve.engine.errors import InputError
from convserve.models.runner import Runner
from convserve.service.cli.terminal import notice

SHOWN = 10
"""How many of the worst classes and photos are printed. JSON has them all."""


@dataclass(frozen=True)
class Report:
    images: int
    skipped: int
    """The photos that could not be measured. They are left out of every figure."""


Measure = Callable[[Runner, Namespace], Report]


def results_for(model: Runner, files: Sequence[str], options: object) -> Iterator[tuple[str, Any]]:
    """Each file with its result. A file that fails is skipped with a notice. Raises InputError if all fail."""
    results, has_any = model.predict_each(files, options), False
    for file, result in zip(tqdm(files, unit="image", leave=False, disable=None), results, strict=True):
        if isinstance(result, Exception):
            notice(f"skipped {file}: {result}")
        else:
            has_any = True
            yield file, result
    if not has_any:
        raise InputError("no image could be read")


def size_mismatch(labelled: tuple[int, int], upright: tuple[int, int]) -> str:
    """Why labels that were made for a photo of another width and height cannot be used."""
    cause = "They ignore its EXIF orientation" if labelled == upright[::-1] else "It has been resized"
    return "its labels are for {}×{} pixels, but upright it has {}×{}. {}".format(*labelled, *upright, cause)
