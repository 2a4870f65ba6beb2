"""The commands that look inside a model: `summary`, `plan`, `check` and `trace`."""

import json
from argparse import Namespace
from dataclasses import asdict
from typing import Any

from convserve.engine import devices
from convserve.engine.graph import Graph
from convserve.engine.pictures import Normalization
from convserve.engine.summary import summarize
from convserve.models.head import with_head_extras
from convserve.models.images import ImageError, open_image
from convserve.models.sources import read_checkpoint
from convserve.service.cli.loading import loaded
from convserve.service.cli.terminal import show


def summary(args: Namespace) -> int:
    return _report(summarize(read_checkpoint(args.model, args.input_size).graph, args.batch_size), args.json)


def plan(args: Namespace) -> int:
    return _report(devices.plan(*_as_served(args), args.batch_size, args.arch), args.json)


def check(args: Namespace) -> int:
    options = devices.Options(args.device, args.batch_size, tune=not args.no_tune, buckets="on demand")
    report = devices.check(*_as_served(args), options)
    show(report)
    return 0 if report.passed else 1


def trace(args: Namespace) -> int:
    try:
        image = open_image(args.image)
        with loaded(args, max_batch_size=1) as model:
            steps = model.trace(model.prepare(image))
    except ImageError as error:
        raise ImageError(f"{args.image}: {error}") from None
    if args.chrome:
        print(json.dumps(steps.chrome()))
        return 0
    return _report(steps, args.json)


def _as_served(args: Namespace) -> tuple[Graph, Normalization | None]:
    checkpoint = read_checkpoint(args.model, args.input_size)
    preprocessing = checkpoint.preprocessing
    return with_head_extras(checkpoint.graph), preprocessing.normalization if preprocessing else None


def _report(report: Any, as_json: bool) -> int:
    show(json.dumps(asdict(report)) if as_json else report)
    return 0
