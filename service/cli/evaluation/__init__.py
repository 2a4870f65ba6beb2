"""`convserve eval`: measures a classifier, a detector or a segmenter on labelled photos."""

import json
from argparse import Namespace
from dataclasses import asdict

from convserve.engine.errors import InputError
from convserve.service.cli.evaluation import classifier, detector, segmenter
from convserve.service.cli.evaluation.report import Measure
from convserve.service.cli.loading import loaded
from convserve.service.cli.terminal import show

_MEASURES: dict[str, Measure] = {
    "classification": classifier.measure,
    "detection": detector.measure,
    "segmentation": segmenter.measure,
}


def evaluate(args: Namespace) -> int:
    """Skips photos that cannot be read, and returns 1 if there were any."""
    args.data.stat()  # before the model is loaded, which may take a while
    with loaded(args, args.max_batch_size) as model:
        if model.task.name not in _MEASURES:
            raise InputError(
                f"eval takes a classifier, a detector or a segmenter, and the task of {model.name} is {model.task.name}"
            )
        report = _MEASURES[model.task.name](model, args)
    show(json.dumps(asdict(report)) if args.json else report)
    return 1 if report.skipped else 0
