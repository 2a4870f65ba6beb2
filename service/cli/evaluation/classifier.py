"""A classifier's accuracy on a folder that has a subfolder for each class."""

from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from convserve.engine.errors import InputError
from convserve.engine.reports.tables import table
from convserve.models.runner import Runner
from convserve.models.tasks.classification import ClassOptions
from convserve.service.cli.evaluation.class_folders import candidate_mappings, choose_mapping, subfolders
from convserve.service.cli.evaluation.class_names import ClassNames
from convserve.service.cli.evaluation.report import SHOWN, Report, results_for
from convserve.service.cli.files import images_in
from convserve.service.cli.terminal import notice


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
class Accuracy(Report):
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
                for each in self.classes[:SHOWN]
                if each.top_1 < 1
            ]
            confused = [
                {"Actual": each.actual, "Taken for": each.predicted, "Images": f"{each.images:,}"}
                for each in self.confusions[:SHOWN]
            ]
            parts += (table(rows, numbers=("Images", "Top-1")) for rows in (worst, confused))
        return "\n\n".join(parts)


def measure(model: Runner, args: Namespace) -> Accuracy:
    files = {folder: found for folder in subfolders(args.data) if (found := images_in(folder))}
    if not files:
        raise InputError(f"{args.data} has no subfolder with images: it needs one for each class")
    folder_of = {file: folder.name for folder, found in files.items() for file in found}
    names = ClassNames(model.classes, model.checkpoint.labels, model.checkpoint.class_ids)
    mappings = candidate_mappings(list(files), names)
    rankings = defaultdict(list)
    for file, result in results_for(model, list(folder_of), ClassOptions()):
        rankings[folder_of[file]].append([prediction.index for prediction in result.predictions])
    top_classes = {folder: Counter(best[0] for best in found) for folder, found in rankings.items()}
    mapping = choose_mapping(mappings, top_classes)
    if mapping.how:
        notice(f"no subfolder is named for a label, so they are taken {mapping.how}")
    ranked = [(mapping.classes[folder], best) for folder, found in rankings.items() for best in found]
    return _accuracy(ranked, names.labels, skipped=len(folder_of) - len(ranked))


def _accuracy(ranked: Sequence[tuple[int, list[int]]], labels: Sequence[str], skipped: int) -> Accuracy:
    """`ranked` has each image's true class, and its five best predicted classes."""
    images = Counter(actual for actual, _ in ranked)
    pairs = Counter((actual, best[0]) for actual, best in ranked)
    classes = [ClassAccuracy(i, labels[i], count, pairs[i, i] / count) for i, count in images.items()]
    return Accuracy(
        len(ranked),
        skipped,
        sum(pairs[index, index] for index in images) / len(ranked),
        sum(actual in best for actual, best in ranked) / len(ranked),
        sorted(classes, key=lambda each: (each.top_1, -each.images)),
        [Confusion(labels[a], labels[b], count) for (a, b), count in pairs.most_common() if a != b],
    )
