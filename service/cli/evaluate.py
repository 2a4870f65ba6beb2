"""`convserve eval`: a classifier's accuracy on a folder that has a subfolder for each class."""

import json
import unicodedata
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from tqdm import tqdm

from convserve.engine.errors import InputError
from convserve.engine.reports.tables import table
from convserve.models.tasks.classification import ClassOptions
from convserve.service.cli.files import images_in
from convserve.service.cli.loading import loaded
from convserve.service.cli.terminal import notice, show

_SHOWN = 10


@dataclass(frozen=True)
class ClassAccuracy:
    index: int
    label: str
    images: int
    top_1: float


@dataclass(frozen=True)
class Confusion:
    actual: str
    predicted: str
    images: int


@dataclass(frozen=True)
class Accuracy:
    images: int
    skipped: int
    """Files that gave no answer. They count in no share."""
    top_1: float
    top_5: float
    classes: list[ClassAccuracy]
    """Worst first."""
    confusions: list[Confusion]
    """Commonest first."""

    def __str__(self) -> str:
        parts = [f"Top-1 {self.top_1:.2%}, top-5 {self.top_5:.2%}, on {self.images:,} images"]
        if self.confusions:
            worst = [
                {"Worst classes": each.label, "Images": f"{each.images:,}", "Top-1": f"{each.top_1:.1%}"}
                for each in self.classes[:_SHOWN]
                if each.top_1 < 1
            ]
            confused = [
                {"Actual": each.actual, "Taken for": each.predicted, "Images": f"{each.images:,}"}
                for each in self.confusions[:_SHOWN]
            ]
            parts += (table(rows, numbers=("Images", "Top-1")) for rows in (worst, confused))
        return "\n\n".join(parts)


def evaluate(args: Namespace) -> int:
    """Goes on past a bad file, and then returns 1."""
    folders = sorted(path for path in Path(args.folder).iterdir() if path.is_dir() and path.name[0] != ".")
    files = {folder.name: found for folder in folders if (found := images_in(folder))}
    if not files:
        raise InputError(f"{args.folder} has no subfolder with images: it needs one for each class")
    with loaded(args, min(args.max_batch_size, sum(map(len, files.values())))) as model:
        if model.task.name != "classification":
            raise InputError(f"eval takes a classifier, and the task of {model.name} is {model.task.name}")
        options = model.task.check(ClassOptions())
        labels = model.checkpoint.labels or tuple(map(str, range(model.classes)))
        classes = _classes_of(list(files), labels)
        truth = {file: classes[name] for name, found in files.items() for file in found}
        answers = []
        results = model.answer_all(truth, options)
        for file, result in zip(tqdm(truth, unit="image", leave=False, disable=None), results, strict=True):
            if isinstance(result, Exception):
                notice(f"skipped {file}: {result}")
            else:
                answers.append((truth[file], [prediction.index for prediction in result.predictions]))
    if not answers:
        raise InputError(f"no image in {args.folder} could be classified")
    accuracy = _accuracy(answers, labels, skipped=len(truth) - len(answers))
    show(json.dumps(asdict(accuracy)) if args.json else accuracy)
    return 1 if accuracy.skipped else 0


def _classes_of(folders: Sequence[str], labels: Sequence[str]) -> dict[str, int]:
    """Each folder's class: by its label, one of that label's synonyms, or its index."""
    exact, loose = defaultdict(set), defaultdict(set)
    for index, label in enumerate(labels):
        exact[label].add(index)
        for name in (label, *label.split(","), str(index)):
            loose[_plain(name)].add(index)
    matches = {folder: exact.get(folder) or loose.get(_plain(folder), set()) for folder in folders}
    if len(folders) == len(labels) and not any(matches.values()):
        notice("no subfolder is named for a label, so they are taken in sorted order, as ImageFolder does")
        return {folder: index for index, folder in enumerate(folders)}
    for folder, indices in matches.items():
        if len(indices) != 1:
            fault = (
                f"could be any of the classes {sorted(indices)}" if indices else "is not a class of the model"
            )
            raise InputError(
                f"the subfolder {folder!r} {fault}: name it by a label, such as {labels[0]!r}, or by an index"
            )
    return {folder: index for folder, (index,) in matches.items()}


def _plain(name: str) -> str:
    """A name without what file systems and habit change: case, underscores, and how accents are encoded."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())


def _accuracy(answers: Sequence[tuple[int, list[int]]], labels: Sequence[str], skipped: int) -> Accuracy:
    """`answers` has each image's true class, and its five best."""
    images = Counter(actual for actual, _ in answers)
    pairs = Counter((actual, best[0]) for actual, best in answers)
    classes = [ClassAccuracy(i, labels[i], count, pairs[i, i] / count) for i, count in images.items()]
    return Accuracy(
        len(answers),
        skipped,
        sum(pairs[index, index] for index in images) / len(answers),
        sum(actual in best for actual, best in answers) / len(answers),
        sorted(classes, key=lambda each: (each.top_1, -each.images)),
        [Confusion(labels[a], labels[b], count) for (a, b), count in pairs.most_common() if a != b],
    )
